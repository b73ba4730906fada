"""The `finetune` command: it checks what it can before torch is imported, and gives a report."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offramp.data.rows import Source, kind_of, read_rows
from offramp.export.finetune.report import FineTuning
from offramp.export.job import pin_and_start_torch
from offramp.export.options import ModelOptions
from offramp.runtime.backends.hardware import thread_count
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.errors import OfframpError

OPTIONS = {
    *("minutes", "threads", "prefix", "max_length", "max_new_tokens"),
    *("no_chat_template", "system", "template_args"),
}


def finetune(
    source: str, target: Path, data: Source, columns: Mapping[str, str], **options: Any
) -> FineTuning:
    threads, asked = thread_count(options.pop("threads", None)), ModelOptions(**options)
    if target.is_file() or (target.is_dir() and any(target.iterdir())):
        raise OfframpError(f"{target} is not an empty folder; write the checkpoint to a new one")
    rows = list(read_rows(data, columns))
    if kind_of(rows) not in (Kind.TEXTS, Kind.PAIRS):
        raise OfframpError("finetune needs rows of text, or of a question and its context")
    source = pin_and_start_torch(source, threads)

    from offramp.export.finetune.tuning import tune

    return tune(source, target.resolve(), rows, asked)
