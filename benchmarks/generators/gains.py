"""Splits a generator's gain by lever. See docs/benchmarks.md."""

from itertools import islice
from pathlib import Path

import click
from generators.scratch import workbench

from offramp.calibrate.calibration import by_lever
from offramp.calibrate.generation.timing import Stopwatch
from offramp.calibrate.generation.workbench import plan_of
from offramp.calibrate.plan import ORIGINAL
from offramp.data.rows import read_rows
from offramp.runtime.bundle import open_bundle


@click.command(help=__doc__)
@click.argument("bundle", type=Path)
@click.option("--heldout", type=Path, required=True)
@click.option("--rows", "count", default=32)
@click.option("--threads", default=2)
def main(bundle: Path, heldout: Path, count: int, threads: int) -> None:
    opened = open_bundle(bundle)
    served = plan_of(opened.target("cpu")[0], opened.info)
    with workbench(bundle, threads=threads) as bench:
        rows = [bench.prompter.encode(row.input) for row in islice(read_rows(heldout, {}), count)]
        watch = Stopwatch(bench, rows, bench.decode(served, rows, "Decoding"), tokens=10**9)
        for plan, ms in watch.times([ORIGINAL, *by_lever(served).values()], "Timing").items():
            print(f"{plan}: {ms:.2f} ms a token")


if __name__ == "__main__":
    main()
