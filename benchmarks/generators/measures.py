"""CALM's table for one bundle: each confidence measure, a static exit and the oracle.

Thresholds are tested from the highest down, as in the paper. See docs/benchmarks.md.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice, product, takewhile
from pathlib import Path

import click
import figures
import numpy as np
from generators.scratch import workbench

from offramp.calibrate.generation import replay
from offramp.calibrate.generation.levers.precision import in_precisions
from offramp.calibrate.generation.levers.screen import Screened
from offramp.calibrate.generation.losses import TextJudge
from offramp.calibrate.generation.timing import Stopwatch
from offramp.calibrate.generation.workbench import GeneratorWorkbench
from offramp.calibrate.guarantee.pvalues import p_value, passes
from offramp.calibrate.plan import ORIGINAL, Plan
from offramp.calibrate.settings import Settings
from offramp.data.labels import references_of
from offramp.data.rows import Row, read_rows
from offramp.evaluate.generation import quality
from offramp.runtime.backends.engine import Array
from offramp.runtime.encoder.exit_loop import NEVER
from offramp.runtime.generation.schema import MEASURES
from offramp.runtime.inputs.tokenizer import Tokens
from offramp.runtime.losses.distances import DISTANCES

GRID = (0.99, 0.97, 0.95, *(step / 10 for step in range(9, 0, -1)))
ALWAYS = -1.0  # below every classifier's confidence
SWEPT = (0.9, 0.7, 0.5)  # thresholds that are shown whether they pass or not
TIMED_TOKENS = 800

Paths = dict[str, list[Plan]]  # by name, the safest plan first


@click.command(help=__doc__)
@click.argument("bundle", type=Path)
@click.option("--heldout", type=Path, required=True, help="Shuffled: tune, calibration and test.")
@click.option("--rows", "counts", default=(40, 150, 100), type=(int, int, int), help="Of each.")
@click.option("--tolerance", "tolerances", default=(0.05, 0.1, 0.25), multiple=True)
@click.option("--precision", default="int8-rows")
@click.option("--threads", default=2)
def main(
    bundle: Path,
    heldout: Path,
    counts: tuple[int, int, int],
    tolerances: tuple[float, ...],
    precision: str,
    threads: int,
) -> None:
    rows = read_rows(heldout, {})
    tune, calibration, test = (list(islice(rows, count)) for count in counts)
    with workbench(bundle, threads=threads) as bench:
        of_encoder = precision if bench.specs["fp32"].encoder else "fp32"
        base = in_precisions(ORIGINAL, precision, of_encoder).using(Screened())
        paths, losses = paths_from(base, bench, tune), judge(bench, calibration)
        # A fine-tuned decoder drifts from the original, even where no token leaves.
        whole = base.with_exits({max(bench.heads["fp32"]): NEVER}, "classifier")
        chosen = {"the original": ORIGINAL, "no exits": base, "no exit taken": whole}
        for tolerance in tolerances:
            for name, path in paths.items():
                chosen[f"{tolerance}, {name}"] = last_to_pass(path, losses, tolerance)
        for name, threshold in product(("softmax, few exits", "classifier, few exits"), SWEPT):
            chosen[f"not tested: {name}, {threshold}"] = paths[name][GRID.index(threshold)]
        print_table(bench, chosen, base, test)


def paths_from(base: Plan, bench: GeneratorWorkbench, rows: Sequence[Row]) -> Paths:
    """With all exits live, as in the paper, and with those that save most on these rows."""
    depths, tokens = tuple(bench.heads["fp32"]), encoded(bench, rows)
    paths = {m: [base.with_exits(dict.fromkeys(depths, x), m) for x in GRID] for m in MEASURES}
    paths["static"] = [base.with_exits({d: ALWAYS}, "classifier") for d in reversed(depths)]
    costs = Stopwatch(bench, tokens, bench.original(tokens, "The original")).costs(base, depths)
    trace = replay.record(bench, base, depths, tokens)
    for measure in ("softmax", "classifier"):
        fastest = {}
        for option in sorted(
            replay.options(trace, base, measure, [None], costs, bench.info), key=lambda x: -x.time
        ):
            fastest[option.plan.exits[0][1]] = option.plan
        paths[f"{measure}, few exits"] = [fastest[threshold] for threshold in GRID]
    return paths


def encoded(bench: GeneratorWorkbench, rows: Sequence[Row]) -> list[Tokens]:
    return [bench.prompter.encode(row.input) for row in rows]


def judge(bench: GeneratorWorkbench, rows: Sequence[Row]) -> Callable[[Plan], Array]:
    tokens = encoded(bench, rows)
    against = TextJudge(DISTANCES["rouge-l"], bench.texts(bench.original(tokens, "The original")))
    return cache(lambda plan: against.losses(bench.texts(bench.decode(plan, tokens, "Testing"))))


def last_to_pass(
    path: list[Plan], losses: Callable[[Plan], Array], tolerance: float
) -> Plan | None:
    test = Settings(tolerance=tolerance)

    def passed(plan: Plan) -> bool:
        return passes(p_value("betting", losses(plan), test.epsilon, test.delta), test.delta)

    return [None, *takewhile(passed, path)][-1]


def print_table(
    bench: GeneratorWorkbench, chosen: dict[str, Plan | None], base: Plan, rows: Sequence[Row]
) -> None:
    tokens, references = encoded(bench, rows), list(map(references_of, rows))
    plans = list(dict.fromkeys(filter(None, chosen.values())))
    decoded = {plan: bench.decode(plan, tokens, "Judging") for plan in plans}
    against = TextJudge(DISTANCES["rouge-l"], bench.texts(decoded[ORIGINAL]))
    ms = Stopwatch(bench, tokens, decoded[ORIGINAL], TIMED_TOKENS).times(plans, "Timing")
    lines = []
    for name, plan in chosen.items():
        if plan is None:
            lines.append([name, "none passes", *[None] * 7])
            continue
        texts, threshold = bench.texts(decoded[plan]), plan.exits and plan.exits[0][1]
        scores, layers = (
            quality(texts, references),
            np.concatenate([x.depths for x in decoded[plan]]),
        )
        line = [name, ", ".join(map(str, plan.depths)), threshold if threshold in GRID else None]
        line += [layers.mean(), ms[plan], ms[base] / ms[plan], against.losses(texts).mean()]
        lines.append([*line, scores["rouge-l"], scores["bleu"]])
    depths = tuple(bench.heads["fp32"])
    wrong = replay.record(bench, base, depths, tokens).wrong
    first_right = np.where(wrong, bench.info.num_layers, depths).min(1)
    lines.append(["oracle", None, None, first_right.mean(), *[None] * 5])
    columns = {"exits": "{}", "threshold": "{}", "layers": "{:.2f}", "ms a token": "{:.2f}"}
    columns |= {"gain": "{:.2f}x", "distance": "{:.3f}", "ROUGE-L": "{:.1f}", "BLEU": "{:.1f}"}
    figures.table(f"Exits of {bench.info.source}", columns, lines)


if __name__ == "__main__":
    main()
