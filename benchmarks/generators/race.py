"""Times transformers, CTranslate2 and encoder-decoder bundles together. See docs/benchmarks.md."""

import sys
from contextlib import ExitStack
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import click
import figures
import numpy as np
from harness import HERE, Results, race, run, start

from offramp.data.rows import read_rows
from offramp.runtime.bundle import open_bundle
from offramp.runtime.generation.distances import DISTANCES
from offramp.runtime.hardware import cpu_name

PEER = "CTranslate2 int8"


@click.command(help=__doc__)
@click.argument("bundles", type=Path, nargs=-1, required=True)
@click.option("--heldout", type=Path, required=True, help="Shuffled rows that no bundle has seen.")
@click.option(
    "--race",
    "races",
    type=(int, int, int),
    multiple=True,
    default=[(1, 48, 4), (16, 256, 128)],
    help="A batch size, the rows to time, and the rows in a turn.",
)
@click.option("--rounds", default=3)
@click.option("--threads", default=2)
@click.option("--work", type=Path, default=HERE / "work", help="The peer is converted here once.")
def main(
    bundles: tuple[Path, ...],
    heldout: Path,
    races: tuple[tuple[int, int, int], ...],
    rounds: int,
    threads: int,
    work: Path,
) -> None:
    info = open_bundle(bundles[0]).info
    converted = work / Path(info.source).name / "ctranslate2"
    if not (converted / "model.bin").exists():
        converter = [sys.executable, "-m", "ctranslate2.converters.transformers", "--force"]
        run(*converter, "--model", info.source, "--output_dir", converted)
    task = [info.source, info.prompt.prefix, info.max_new_tokens]
    systems = {
        "transformers": ["transformers-generator", *task],
        "CTranslate2 fp32": ["ctranslate2", *task, converted, "float32"],
        PEER: ["ctranslate2", *task, converted, "int8"],
        **{f"offramp, {bundle.name}": ["offramp-generator", bundle] for bundle in bundles},
    }
    libraries = ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "ctranslate2"))
    print(f"{info.source}, {threads} threads\n{cpu_name()}, {libraries}")
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(start(threads, sys.executable, *how))
            for name, how in systems.items()
        }
        for batch_size, count, turn in races:
            rows = [row.input.text for row in islice(read_rows(heldout, {}), count)]
            entrants = {name: (worker, batch_size) for name, worker in workers.items()}
            print_table(batch_size, *race(entrants, rows, rounds, turn))


def print_table(batch_size: int, ms: dict[str, float], results: dict[str, Results]) -> None:
    originals = [result["text"] for result in results["transformers"]]
    rows = []
    for name, found in results.items():
        pairs = [(r["text"], original) for r, original in zip(found, originals, strict=True)]
        tokens = np.mean([r.get("tokens") or len(r["exit_layers"]) for r in found])
        times = ms[name], ms[name] / tokens, ms["transformers"] / ms[name], ms[PEER] / ms[name]
        distance = np.mean([DISTANCES["rouge-l"](*pair) for pair in pairs])
        rows.append([name, *times, distance, np.mean([a == b for a, b in pairs])])
    columns = {"ms a row": "{:.1f}", "ms a token": "{:.2f}", "vs transformers": "{:.2f}x"}
    columns |= {f"vs {PEER}": "{:.2f}x", "distance": "{:.3f}", "identical": "{:.0%}"}
    figures.table(f"batch {batch_size}, {len(originals)} rows", columns, rows)


if __name__ == "__main__":
    main()
