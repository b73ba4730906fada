"""Times generators' bundles against their peers. See docs/benchmarks-generation.md."""

import sys
from contextlib import ExitStack
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import click
import figures
import numpy as np
from harness import HERE, Results, ask, race, run, start

from offramp.data.rows import read_rows
from offramp.runtime.backends.hardware import cpu_name
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.losses.distances import DISTANCES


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
    folder, gguf = converted(info.source, work, info.family == "llama")
    peers = {"CTranslate2 int8": ["ctranslate2", bundles[0], folder, "int8"]}
    if gguf.exists():
        peers["llama.cpp Q8_0"] = ["llama.cpp", bundles[0], gguf]
    systems = peers | {f"offramp, {path.name}": ["offramp-generator", path] for path in bundles}
    libraries = ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "ctranslate2"))
    print(f"{info.source}, {threads} threads\n{cpu_name()}, {libraries}")
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(start(threads, sys.executable, *how))
            for name, how in systems.items()
        }
        original = stack.enter_context(
            start(threads, sys.executable, "transformers-generator", bundles[0])
        )
        most = max(count for _, count, _ in races)
        rows = [row.input.text for row in islice(read_rows(heldout, {}), most)]
        originals = [result["text"] for result in ask(original, rows, 16)[1]]
        for batch_size, count, turn in races:
            entrants = {name: (worker, batch_size) for name, worker in workers.items()}
            ms, results = race(entrants, rows[:count], rounds, turn)
            title = f"{bundles[0].name}, batch {batch_size}, {count} rows"
            print_table(title, ms, min(ms[name] for name in peers), results, originals[:count])


def converted(source: str, work: Path, for_llama_cpp: bool) -> tuple[Path, Path]:
    """Converts the model for CTranslate2 and for llama.cpp, each once."""
    folder = work / Path(source).name / "ctranslate2"
    if not (folder / "model.bin").exists():
        converter = [sys.executable, "-m", "ctranslate2.converters.transformers", "--force"]
        run(*converter, "--model", source, "--output_dir", folder)
    if not (gguf := folder.with_name("q8_0.gguf")).exists() and for_llama_cpp:
        run(sys.executable, HERE / "peers/to_gguf.py", source, gguf)
    return folder, gguf


def print_table(
    title: str, ms: dict[str, float], peer: float, results: dict[str, Results], originals: list[str]
) -> None:
    rows = []
    for name, found in results.items():
        pairs = [(r["text"], original) for r, original in zip(found, originals, strict=True)]
        tokens = np.mean([r.get("tokens") or len(r["exit_layers"]) for r in found])
        distance = np.mean([DISTANCES["rouge-l"](*pair) for pair in pairs])
        same = np.mean([a == b for a, b in pairs])
        rows.append([name, ms[name], ms[name] / tokens, peer / ms[name], distance, same])
    columns = {"ms a row": "{:.1f}", "ms a token": "{:.2f}", "vs the fastest peer": "{:.2f}x"}
    figures.table(title, columns | {"distance": "{:.3f}", "identical": "{:.0%}"}, rows)


if __name__ == "__main__":
    main()
