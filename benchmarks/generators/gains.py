"""Splits a generator's gain by lever. See docs/benchmarks-generation.md."""

from itertools import islice
from pathlib import Path

import click
from generators.scratch import workbench

from offramp.calibrate.generation.timing import Stopwatch
from offramp.calibrate.kinds import plan_of
from offramp.calibrate.plan import ORIGINAL
from offramp.data.rows import read_rows
from offramp.runtime.bundle.files import open_bundle


@click.command(help=__doc__)
@click.argument("bundle", type=Path)
@click.option("--heldout", type=Path, required=True)
@click.option("--rows", "count", default=32)
@click.option("--threads", default=2)
def main(bundle: Path, heldout: Path, count: int, threads: int) -> None:
    opened = open_bundle(bundle)
    served = plan_of(opened, opened.target("cpu")[0])
    with workbench(bundle, threads=threads) as bench:
        rows = [bench.prompter.encode(row.input) for row in islice(read_rows(heldout, {}), count)]
        watch = Stopwatch(bench, rows, bench.decode(served, rows, "Decoding"), tokens=10**9)
        for plan, ms in watch.times([ORIGINAL, *served.by_step.values()], "Timing").items():
            print(f"{plan}: {ms:.2f} ms a token")


if __name__ == "__main__":
    main()
