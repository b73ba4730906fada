"""What an exit's check costs: within one graph, as the CPU serves it, and between two engines."""

from pathlib import Path

import click
import figures
from generators.measures import BASE, times
from generators.scratch import workbench

from offramp.data.rows import read_rows
from offramp.runtime.encoder.exit_loop import NEVER

PLANS = {
    "classifier, never taken": BASE.with_exits({3: NEVER}, "classifier"),
    "classifier above 0.7": BASE.with_exits({3: 0.7}, "classifier"),
    "softmax above 0.35": BASE.with_exits({3: 0.35}, "softmax"),
}


@click.command(help=__doc__)
@click.argument("bundle", type=Path)
@click.option("--heldout", type=Path, required=True, help="The rows that are timed.")
@click.option("--rows", default=150)
@click.option("--threads", default=2)
def main(bundle: Path, heldout: Path, rows: int, threads: int) -> None:
    with workbench(bundle, threads=threads) as bench:
        policies = {"no exits": bench.policy(BASE)}
        for name, plan in PLANS.items():
            policies[f"{name}, one graph"] = bench.policy(plan)
            policies[f"{name}, in stages"] = bench.policy(plan, [plan.measure])
        ms = times(bench, policies, bench.encode(list(read_rows(heldout, {}))[:rows]))
    lines = [[name, token, ms["no exits"][0] / token] for name, (token, _) in ms.items()]
    figures.table("An exit after layer 3", {"ms a token": "{:.2f}", "gain": "{:.2f}x"}, lines)


if __name__ == "__main__":
    main()
