"""Options that several commands share. One that is left out is not passed on."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

Command = Callable[..., None]
PATH = click.Path(path_type=Path)
COUNT = click.IntRange(min=1)


def _parse_columns(_: click.Context, __: click.Parameter, value: tuple[str, ...]) -> dict[str, str]:
    from offramp.data.rows import parse_columns

    return parse_columns(value)


def _parse_thresholds(
    _: click.Context, __: click.Parameter, value: tuple[str, ...]
) -> dict[str, float] | None:
    found = {}
    for assignment in value:
        label, equals, score = assignment.rpartition("=")
        if not equals or label in found:
            raise click.BadParameter(f"give LABEL=SCORE once for each label, got {assignment!r}")
        found[label] = click.FLOAT(score)
    return found or None


def _parse_template_args(
    _: click.Context, __: click.Parameter, value: tuple[str, ...]
) -> dict[str, Any] | None:
    """A value is JSON, with true and false in any letter case, or else a text."""
    found: dict[str, Any] = {}
    for assignment in value:
        key, equals, text = assignment.partition("=")
        if not (key and equals) or key in found:
            raise click.BadParameter(f"give KEY=VALUE once for each key, got {assignment!r}")
        found[key] = text
        with suppress(ValueError):
            found[key] = json.loads(text.lower() if text.lower() in ("true", "false") else text)
    return found or None


bundle = click.argument("bundle", type=PATH)
folder_or_repository = click.argument("bundle")
full = click.option("--full", is_flag=True, help="Serve the fp32 reference, with no exits.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
backend = click.option(
    "--backend", metavar="cpu|openvino|cuda|tensorrt", help="Where the engines run.  [default: cpu]"
)
threads = click.option("--threads", type=COUNT, help="[default: the CPUs this process may use]")
batch_size = click.option("--batch-size", type=COUNT, default=32, show_default=True)
columns = click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="FIELD=COLUMN",
    callback=_parse_columns,
    help="Read a field, such as text, label or references, from another column.",
)
distance = click.option(
    "--distance",
    "--loss",
    "distance",
    metavar="rouge-l|f1|chrf|exact|FILE.py:FUNCTION",
    help="How generated texts or extracted answers are compared; for any task, your own "
    "function.  [default: as last certified, or the task's]",
)


def data(required: bool = True) -> Callable[[Command], Command]:
    formats = "JSON, CSV, TSV, TXT or Parquet, also gzipped; a folder of images; or - for stdin."
    return click.option("--data", type=PATH, metavar="FILE", required=required, help=formats)


def reading(command: Command) -> Command:
    """Adds the options of `export` and `finetune` that say what a model reads and writes."""
    add = _together(
        click.option("--max-length", type=COUNT, help="Tokens kept.  [default: the model's limit]"),
        click.option("--prefix", metavar="TEXT", help="Generation: put before every input."),
        click.option(
            "--max-new-tokens", type=COUNT, help="Generation.  [default: the checkpoint's, or 256]"
        ),
        click.option("--system", metavar="TEXT", help="Chat models: the system message."),
        click.option(
            "--template-arg",
            "template_args",
            multiple=True,
            metavar="KEY=VALUE",
            callback=_parse_template_args,
            help="Chat models: a variable of the template, such as enable_thinking=false.",
        ),
        click.option(
            "--no-chat-template", is_flag=True, help="Chat models: give it the bare text."
        ),
    )
    return add(command)


def calibration(tolerance: str, confidence: str, margin: str) -> Callable[[Command], Command]:
    """The options of `export` and `calibrate`, which word these three defaults differently."""
    return _together(
        data(),
        click.option(
            "--calibration-data",
            type=PATH,
            metavar="FILE",
            help="Calibrate on these rows, and on none of --data.",
        ),
        columns,
        click.option(
            "--tolerance",
            type=float,
            help=f"Share of answers that differ, or texts' mean distance.  [default: {tolerance}]",
        ),
        click.option(
            "--label-tolerance",
            type=float,
            help="Share of a label's inputs that may lose it; 1 waives this.  [default: as last "
            "asked, or 0.1, or the tolerance if that is more]",
        ),
        click.option(
            "--confidence",
            type=float,
            help=f"Chance that the promise holds.  [default: {confidence}]",
        ),
        click.option(
            "--margin",
            type=float,
            help=f"How far a score may move; 1 waives this.  [default: {margin}]",
        ),
        click.option(
            "--threshold",
            "thresholds",
            multiple=True,
            metavar="LABEL=SCORE",
            callback=_parse_thresholds,
            help="Classifiers: promise which labels score above theirs. It may be repeated.",
        ),
        click.option(
            "--label",
            "labels",
            multiple=True,
            metavar="TEXT",
            callback=lambda _, __, value: value or None,
            help="Zero-shot and choice: a label to choose among. Give it once for each.",
        ),
        click.option(
            "--hypothesis", metavar="TEXT", help="Zero-shot.  [default: This example is {}.]"
        ),
        click.option(
            "--min-cosine",
            type=float,
            help="Embeddings: the least to the original's vector.  [default: 0.99]",
        ),
        click.option(
            "--precision",
            metavar="auto|fp32|int8|fp16|bf16",
            help="int8 is for the CPU and TensorRT, and 16 bits for a GPU.  [default: auto]",
        ),
        click.option("--method", metavar="ltt|shared|independent", help="[default: ltt]"),
        click.option(
            "--measure",
            metavar="NAME",
            help="A head's confidence: meta or softmax [default: meta]; for generation, softmax, "
            "saturation or classifier [default: the fastest].",
        ),
        distance,
        click.option(
            "--top-k",
            type=COUNT,
            help="Reranking: how many are promised.  [default: as last certified, or all]",
        ),
        click.option(
            "--consistency",
            metavar="textual|risk",
            help="Generation: bound the distance from the original's text, or the added distance "
            "from the references.  [default: as last certified, or textual]",
        ),
        click.option(
            "--bound", metavar="betting|hoeffding", help="Generation: the test.  [default: betting]"
        ),
        click.option(
            "--decay",
            metavar="auto|none|TEMPERATURE",
            help="Generation: lower the threshold as a text grows.  [default: auto]",
        ),
        click.option(
            "--without",
            multiple=True,
            metavar="LEVER",
            help="Leave a lever unused, such as student, gate or exits. It may be repeated.",
        ),
        click.option(
            "--conditional/--no-conditional",
            default=None,
            help="Promise a floor on accuracy instead. Needs labels.",
        ),
        click.option(
            "--per-class/--no-per-class",
            default=None,
            help="Promise the tolerance within each of the original's labels.",
        ),
        click.option(
            "--group-loss",
            metavar="mean|worst",
            help="How a group's rows count as one.  [default: as last certified, or mean]",
        ),
        click.option(
            "--distinct/--no-distinct",
            default=None,
            help="Count each input once, or take all repeats for real traffic.",
        ),
        backend,
        threads,
        click.option("--batch-size", type=COUNT, help="The one to optimize for.  [default: 1]"),
    )


def _together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
