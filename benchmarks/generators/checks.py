"""What an exit's check costs: within one graph, as the CPU serves it, and between two engines."""

from dataclasses import replace
from pathlib import Path

import click
import figures
from generators.measures import BASE, times
from generators.scratch import workbench

from offramp.data.rows import read_rows
from offramp.runtime.encoder.exit_loop import NEVER

EXITS = {
    "classifier, never taken": (NEVER, "classifier"),
    "classifier above 0.7": (0.7, "classifier"),
    "softmax above 0.35": (0.35, "softmax"),
}


@click.command(help=__doc__)
@click.argument("bundle", type=Path)
@click.option("--heldout", type=Path, required=True, help="The rows that are timed.")
@click.option("--rows", default=150)
@click.option("--threads", default=2)
def main(bundle: Path, heldout: Path, rows: int, threads: int) -> None:
    with workbench(bundle, threads=threads) as bench:
        tokens = bench.encode(list(read_rows(heldout, {}))[:rows])
        for precision in ("int8", "int8-rows"):
            base = replace(BASE, precision=precision)
            policies = {"no exits": bench.policy(base)}
            for name, (threshold, measure) in EXITS.items():
                plan = base.with_exits({3: threshold}, measure)
                policies[f"{name}, one graph"] = bench.policy(plan)
                policies[f"{name}, in stages"] = bench.policy(plan, [measure])
            ms = times(bench, policies, tokens)
            lines = [[name, token, ms["no exits"][0] / token] for name, (token, _) in ms.items()]
            columns = {"ms a token": "{:.2f}", "gain": "{:.2f}x"}
            figures.table(f"An exit after layer 3, in {precision}", columns, lines)


if __name__ == "__main__":
    main()
