"""Times transformers, Optimum and offramp on held-out rows, in one run. See docs/benchmarks.md."""

import json
import random
import shutil
import sys
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click
import numpy as np
from harness import HERE, Results, Worker, ask, race, run, start

from offramp.calibrate.pvalues import binomial_interval
from offramp.data.rows import read_rows
from offramp.runtime.hardware import cpu_name

TURN = 128  # rows that a system answers before the next takes over
OPTIMUM_GRAPHS = {
    "Optimum fp32, O2": "model_optimized.onnx",
    "Optimum fp32, plain": "model.onnx",
    "Optimum int8, O2": "model_optimized_int8.onnx",
    "Optimum int8, plain": "model_int8.onnx",
}


@click.command(help=__doc__)
@click.option("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
@click.option("--data", type=Path, required=True, help="Rows to fit and tune on.")
@click.option("--heldout", type=Path, required=True, help="Shuffled rows: calibration, then test.")
@click.option("--calibration-rows", default=1700)
@click.option("--tolerance", "tolerances", multiple=True, default=[0.01, 0.02, 0.05, 0.1])
@click.option("--margin", type=float, help="Needed for a regression.")
@click.option("--batch-size", "batch_sizes", multiple=True, default=[1, 32])
@click.option("--rounds", default=3)
@click.option("--threads", default=2)
@click.option("--work", type=Path, default=HERE / "work", help="Models are built here once.")
def main(
    model: str,
    data: Path,
    heldout: Path,
    calibration_rows: int,
    tolerances: tuple[float, ...],
    margin: float | None,
    batch_sizes: tuple[int, ...],
    rounds: int,
    threads: int,
    work: Path,
) -> None:
    folder = work / Path(model).name
    folder.mkdir(parents=True, exist_ok=True)
    inputs = [row.input for row in read_rows(heldout, {})]
    calibration = folder / "calibration.jsonl"
    calibration.write_text(
        "".join(json.dumps(x._asdict()) + "\n" for x in inputs[:calibration_rows])
    )
    rows = [x if x.text_pair is not None else x.text for x in inputs[calibration_rows:]]

    flags = ["--data", data, "--calibration-data", calibration, "--threads", threads]
    bundles = build_bundles(
        model, folder, tolerances, flags + (["--margin", margin] if margin else [])
    )
    optimum = build_optimum(model, work / "optimum-env", folder / "optimum")
    systems = {"transformers": [sys.executable, "transformers", model]}
    systems |= {n: [optimum, "optimum", folder / "optimum", g] for n, g in OPTIMUM_GRAPHS.items()}
    systems |= {name: [sys.executable, "offramp", bundle] for name, bundle in bundles.items()}

    print(f"{model}, {len(rows)} rows, {threads} threads")
    print(f"{cpu_name()}, onnxruntime {version('onnxruntime')}")
    with ExitStack() as stack:
        workers = {name: stack.enter_context(start(threads, *how)) for name, how in systems.items()}
        for batch_size in batch_sizes:
            print_table(batch_size, *race(workers, rows, batch_size, rounds, TURN), margin)
        print()
        for name in bundles:
            unstable = count_unstable(workers[name], rows)
            print(f"{name}: {unstable} rows change with batch size or order")


def build_bundles(
    model: str, folder: Path, tolerances: tuple[float, ...], flags: list[Any]
) -> dict[str, Path]:
    """One export, and a recalibrated copy for each further tolerance."""
    bundles = {f"offramp at {t * 100:g}%": folder / f"offramp-{t}" for t in tolerances}
    first = next(iter(bundles.values()))
    for tolerance, bundle in zip(tolerances, bundles.values(), strict=True):
        if bundle.exists():
            continue
        command = [sys.executable, "-m", "offramp"]
        if bundle == first:
            run(*command, "export", model, bundle, "--tolerance", tolerance, *flags)
        else:
            copy = bundle.with_name("unfinished")
            shutil.rmtree(copy, ignore_errors=True)
            shutil.copytree(first, copy)
            run(*command, "calibrate", copy, "--tolerance", tolerance, *flags)
            copy.rename(bundle)
    return bundles


def build_optimum(model: str, environment: Path, folder: Path) -> Path:
    python = environment / "bin" / "python"
    if not (environment / "bin" / "optimum-cli").exists():
        same = [f"{name}=={version(name).split('+')[0]}" for name in ("torch", "onnxruntime")]
        run(sys.executable, "-m", "venv", environment)
        run(python, "-m", "pip", "install", "-q", *same, "-r", HERE / "optimum-requirements.txt")
    if not all((folder / graph).exists() for graph in OPTIMUM_GRAPHS.values()):
        run(python, HERE / "optimum_export.py", model, folder)
    return python


def print_table(
    batch_size: int, ms: dict[str, float], results: dict[str, Results], margin: float | None
) -> None:
    fp32, int8 = (min(t for n, t in ms.items() if f"Optimum {p}" in n) for p in ("fp32", "int8"))
    print(f"\n| batch {batch_size} | ms | vs fp32 | vs int8 | differs (95% interval) | layers |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, found in results.items():
        changed = sum(
            a["label"] != b["label"] if "label" in a else abs(a["score"] - b["score"]) > margin
            for a, b in zip(found, results["transformers"], strict=True)
        )
        low, high = binomial_interval(changed, len(found), 0.95)
        depth = (
            f"{np.mean([r['exit_layer'] for r in found]):.2f}"
            if "exit_layer" in found[0]
            else "all"
        )
        print(
            f"| {name} | {ms[name]:.2f} | {fp32 / ms[name]:.2f}x | {int8 / ms[name]:.2f}x "
            f"| {changed / len(found):.2%} ({low:.1%} to {high:.1%}) | {depth} |",
            flush=True,
        )


def count_unstable(worker: Worker, rows: list[Any]) -> int:
    """Rows whose label or exit layer at batch 7, at batch 32 or shuffled differs from batch 1's."""

    def outcomes(order: list[int], batch_size: int) -> set[tuple[Any, ...]]:
        _, found = ask(worker, [rows[i] for i in order], batch_size)
        return {(i, r.get("label"), r["exit_layer"]) for i, r in zip(order, found, strict=True)}

    plain = list(range(len(rows)))
    shuffled = random.Random(0).sample(plain, len(plain))
    others = outcomes(plain, 7) | outcomes(plain, 32) | outcomes(shuffled, 32)
    return len({outcome[0] for outcome in others - outcomes(plain, 1)})


if __name__ == "__main__":
    main()
