"""The commands. Each imports what it needs, so that `--help` is quick and the extras optional."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from offramp.cli import options
from offramp.cli.doctor import doctor
from offramp.cli.serve import on_mismatch, serve
from offramp.runtime.version import __version__

ALARM = 3  # an exit code of its own, so that a script can tell it from an error


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__)
def cli() -> None:
    """Make a transformer faster, with a certificate that it answers as the original does."""


@cli.command()
@click.argument("model")
@options.bundle
@click.option(
    "--task",
    metavar="NAME",
    help="classification, multi-label, regression, reranking, zero-shot, choice, embedding, "
    "token-classification, question-answering, image-classification or generation.  "
    "[default: the checkpoint's]",
)
@click.option(
    "--long",
    metavar="truncate|windows|error",
    help="What becomes of a text past that limit.  [default: truncate]",
)
@click.option("--prompt", metavar="TEXT", help="Choice: the question, with {} for the text.")
@click.option(
    "--aggregation", metavar="simple|first|max|average", help="Of entities.  [default: simple]"
)
@click.option(
    "--minutes",
    type=float,
    help="Encoders: about how long to work; more buys a faster bundle.  [default: what pays most]",
)
@options.reading
@click.option(
    "--beams",
    type=options.COUNT,
    help="Generation: the original is a search with so many beams; 1 is greedy.  "
    "[default: the checkpoint's]",
)
@click.option(
    "--fresh",
    is_flag=True,
    help="The rows are new to a `finetune` checkpoint, so no key is needed.",
)
@options.calibration("0.02", "0.95", "0.25; for a regression, a tenth of the scores' range")
def export(
    model: str,
    bundle: Path,
    data: Path,
    calibration_data: Path | None,
    columns: dict[str, str],
    **settings: Any,
) -> None:
    """Export MODEL (a folder, a hub name or NAME@REVISION) to BUNDLE, and certify it."""
    from offramp.export import job

    job.export(model, bundle, data, calibration_data, columns, **options.given(settings))
    _summarize(bundle, settings["backend"])


@cli.command()
@click.argument("model")
@click.argument("checkpoint", type=options.PATH)
@options.data()
@options.columns
@click.option("--minutes", type=float, help="How long to train, at most.  [default: 60]")
@options.reading
@options.threads
def finetune(
    model: str, checkpoint: Path, data: Path, columns: dict[str, str], **settings: Any
) -> None:
    """Train the generator MODEL for early exits, and write it to the folder CHECKPOINT.

    If that is cut short, the same command goes on from there.
    """
    from offramp.cli.reports.layout import table
    from offramp.export.finetune import job

    found = job.finetune(model, checkpoint, data, columns, **options.given(settings))
    click.echo(f"\n{table(found.lines())}\n\nWrote {checkpoint}", err=True)


@cli.command()
@options.bundle
@options.calibration(*["as last certified"] * 3)
@click.option(
    "--fresh",
    is_flag=True,
    help="The rows are new draws: keep any that were fitted on, and need no key.",
)
def calibrate(
    bundle: Path,
    data: Path,
    calibration_data: Path | None,
    columns: dict[str, str],
    **settings: Any,
) -> None:
    """Certify BUNDLE again: at another tolerance, on new rows or on this machine."""
    from offramp.calibrate import job

    job.calibrate(bundle, data, calibration_data, columns, **options.given(settings))
    _summarize(bundle, settings["backend"])


@cli.command()
@options.folder_or_repository
@click.argument("texts", metavar="[TEXT]...", nargs=-1)
@click.option(
    "--text-pair", "text_pairs", multiple=True, help="The second text; one for each TEXT."
)
@options.data(required=False)
@options.columns
@options.full
@on_mismatch
@click.option("--all-scores", is_flag=True, help="Classifiers: also print every label's score.")
@click.option("--top-k", type=options.COUNT, help="Reranking: places to rank.  [default: all]")
@click.option("--prompt-name", metavar="NAME", help="Embeddings: one of the model's saved prompts.")
@click.option("--max-new-tokens", type=options.COUNT, help="Generation.  [default: as certified]")
@click.option("--color", is_flag=True, help="Generation: print text, coloured by exit layer.")
@options.batch_size
@options.backend
@options.threads
def run(
    bundle: str,
    texts: tuple[str, ...],
    text_pairs: tuple[str, ...],
    data: Path | None,
    columns: dict[str, str],
    batch_size: int,
    max_new_tokens: int | None,
    color: bool,
    all_scores: bool,
    top_k: int | None,
    prompt_name: str | None,
    **settings: Any,
) -> None:
    """Answer each TEXT or each row of --data, as JSON Lines in input order."""
    from offramp.cli.run import print_answers, prompted, rows_of
    from offramp.runtime.bundle.schema import Kind
    from offramp.runtime.model import info_of, load, require_scores

    if bool(texts) == (data is not None):
        raise click.UsageError("give either TEXT arguments or --data FILE")
    if text_pairs and len(texts) not in (1, len(text_pairs)):
        raise click.UsageError("give --text-pair once for each TEXT, or one TEXT for them all")
    with load(bundle, **options.given(settings)) as model:
        if info_of(model).max_new_tokens is None and (color or max_new_tokens):
            raise click.UsageError(
                "--color and --max-new-tokens are for bundles that generate text"
            )
        if prompt_name is not None and info_of(model).task != "embedding":
            raise click.UsageError("--prompt-name is for embeddings")
        if top_k is not None and info_of(model).kind is not Kind.QUERIES:
            raise click.UsageError("--top-k is for reranking")
        if all_scores:
            require_scores(model, "--all-scores")
        rows = rows_of(info_of(model).kind, texts, text_pairs, data, columns)
        rows = rows if prompt_name is None else prompted(rows, prompt_name)
        print_answers(model, rows, batch_size, max_new_tokens, color, all_scores, top_k)


@cli.command()
@options.bundle
@options.data()
@options.columns
@options.as_json
@click.option("--check", is_flag=True, help=f"Exit with {ALARM} if the promise is shown broken.")
@click.option("--prove", is_flag=True, help=f"Exit with {ALARM} unless it is shown kept.")
@click.option(
    "--differing", type=options.PATH, metavar="FILE.jsonl", help="Also write the rows that differ."
)
@options.distance
@options.batch_size
@options.backend
@options.threads
def evaluate(
    bundle: Path, data: Path, columns: dict[str, str], as_json: bool, **settings: Any
) -> None:
    """Compare BUNDLE with the original model on a file."""
    from offramp.cli.reports.bundle import describe_evaluation
    from offramp.evaluate import job as evaluate

    found = evaluate.evaluate(bundle, data, columns, **options.given(settings))
    click.echo(_json(found) if as_json else describe_evaluation(found))
    if (found.check and found.check.alarmed) or (found.proof and not found.proof.proven):
        sys.exit(ALARM)


@cli.command()
@options.bundle
@options.data()
@options.columns
@options.as_json
@click.option("--report", type=options.PATH, metavar="FILE.html", help="Also write a page.")
@click.option(
    "--trace", type=options.PATH, metavar="FILE.json", help="Also write a Perfetto trace."
)
@click.option(
    "--batch-size",
    "batch_sizes",
    type=options.COUNT,
    multiple=True,
    help="May be repeated.  [default: 1, 8 and 32]",
)
@click.option(
    "--threads",
    type=options.COUNT,
    multiple=True,
    help="May be repeated.  [default: the CPUs this process may use]",
)
@click.option("--rows", type=options.COUNT, help="To time.  [default: 256; for generation, 32]")
@click.option("--repeats", type=options.COUNT, help="[default: 3]")
@options.distance
@options.backend
def profile(
    bundle: Path, data: Path, columns: dict[str, str], as_json: bool, **settings: Any
) -> None:
    """Time BUNDLE on real rows, beside the same model with no exits."""
    from offramp.cli.reports.profile import describe_profile
    from offramp.profile import job

    found = job.profile(bundle, data, columns, **options.given(settings))
    click.echo(_json(found) if as_json else describe_profile(found))


@cli.command()
@options.bundle
@click.option("--backend", metavar="tensorrt", help="[default: tensorrt]")
@click.option(
    "--cache-dir",
    type=options.PATH,
    metavar="DIR",
    help="Where the plans go.  [default: $OFFRAMP_CACHE_DIR, or the user's cache folder]",
)
@click.option(
    "--precision",
    metavar="auto|fp32|fp16|bf16|int8",
    help="[default: as certified, or all but bf16]",
)
def build(bundle: Path, **settings: Any) -> None:
    """Build BUNDLE's TensorRT plans ahead of time, and print their paths."""
    from offramp.runtime.cache import CACHE_VARIABLE, cache_folder
    from offramp.ship import build

    for plan in build.build(bundle, **options.given(settings)):
        click.echo(plan)
    if (folder := settings["cache_dir"]) and folder.resolve() != cache_folder().resolve():
        click.echo(f"To use these plans, set {CACHE_VARIABLE}={folder.resolve()}", err=True)


@cli.command()
@options.bundle
@options.as_json
def inspect(bundle: Path, as_json: bool) -> None:
    """Check BUNDLE's files, and show its model and certificates."""
    from offramp.cli.reports.targets import all_as_json, describe_all
    from offramp.runtime.bundle.files import reading

    found = reading(bundle, all_as_json if as_json else describe_all)
    click.echo(json.dumps(found, indent=2) if as_json else found)


@cli.command()
@options.bundle
@click.argument("target", type=options.PATH)
def slim(bundle: Path, target: Path) -> None:
    """Copy only what BUNDLE serves to TARGET, which is smaller and quicker to load."""
    from offramp.ship.slim import GIVEN_UP, slim

    whole, kept = slim(bundle, target)
    click.echo(f"Wrote {target}: {kept / 1e6:,.0f} of {whole / 1e6:,.0f} MB\n{GIVEN_UP}", err=True)


@cli.command()
@options.bundle
@click.argument("folder", type=options.PATH)
@options.data()
@options.columns
def pack(bundle: Path, folder: Path, data: Path, columns: dict[str, str]) -> None:
    """Write BUNDLE to FOLDER as one model.onnx, if that answers as BUNDLE does on --data."""
    from offramp.ship.pack import GIVEN_UP, pack

    rows = pack(bundle, folder, data, columns)
    click.echo(
        f"Wrote {folder}, which answers {rows:,} rows as the bundle does\n{GIVEN_UP}", err=True
    )


cli.add_command(doctor)
cli.add_command(serve)


def _json(found: Any) -> str:
    """Writes JSON in ASCII, since it leaves some control characters as they are otherwise."""
    return str(found.model_dump_json(indent=2, ensure_ascii=True))


def _summarize(root: Path, backend: str | None) -> None:
    from offramp.cli.reports.targets import describe_calibrated
    from offramp.runtime.bundle.files import bundle_of, read_manifest

    summary = describe_calibrated(bundle_of(root, read_manifest(root)), backend or "cpu")
    click.echo(f"\n{summary}\n\nWrote {root}", err=True)
