"""Figures as JSON, and the tables that are made from them: python benchmarks/figures.py FILE..."""

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from offramp.runtime.backends.hardware import cpu_name, instructions

FOLDER_VARIABLE = "BENCHMARK_FIGURES"  # `run.py` sets it, also for the scripts that it starts


def table(title: str, columns: Mapping[str, str], rows: Iterable[Sequence[Any]]) -> None:
    """Records and prints a table. A row begins with its name, and `columns` has the rest's formats.

    A cell is a number, a tuple of them, a text, or None.
    """
    figures = {
        "title": title,
        "cpu": f"{cpu_name()} ({instructions()})",
        "onnxruntime": version("onnxruntime"),
        "columns": columns,
        "rows": list(rows),
    }
    content = json.dumps(figures, indent=1, default=lambda number: number.item())
    if folder := os.environ.get(FOLDER_VARIABLE):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, re.sub(r"\W+", "-", title.lower()).strip("-") + ".json").write_text(content)
    print(markdown(json.loads(content)), flush=True)


def markdown(figures: Mapping[str, Any]) -> str:
    columns = figures["columns"]
    lines = [[figures["title"], *columns], ["---", *["--:"] * len(columns)]]
    for name, *cells in figures["rows"]:
        lines.append([name, *(_cell(*each) for each in zip(columns.values(), cells, strict=True))])
    return "".join(f"\n| {' | '.join(line)} |" for line in lines)


def _cell(form: str, value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return form.format(*value) if isinstance(value, list) else form.format(value)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        print(markdown(json.loads(Path(path).read_text())))
