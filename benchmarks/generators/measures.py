"""CALM's comparison on one bundle: each confidence measure, a static exit and the oracle.

Every exit is live, as in the paper. See docs/benchmarks.md.
"""

import shutil
import tempfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import click
import figures
import numpy as np

from offramp.calibrate.generation import replay
from offramp.calibrate.generation.evaluate import quality
from offramp.calibrate.generation.losses import Judge
from offramp.calibrate.generation.timing import Stopwatch
from offramp.calibrate.generation.workbench import Workbench
from offramp.calibrate.plan import ORIGINAL, Plan
from offramp.calibrate.pvalues import p_value, passes
from offramp.calibrate.settings import Settings
from offramp.data.labels import references_of
from offramp.data.rows import read_rows
from offramp.runtime.bundle import open_bundle
from offramp.runtime.generation.distances import DISTANCES
from offramp.runtime.generation.schema import MEASURES

GRID = (0.99, *(step / 20 for step in range(19, 0, -1)))
ALWAYS = -1.0  # below every classifier's confidence


@click.command(help=__doc__)
@click.argument("bundle", type=Path)
@click.option("--heldout", type=Path, required=True, help="Shuffled rows: calibration, then test.")
@click.option("--rows", "count", default=200, help="For each of the two.")
@click.option("--tolerance", default=0.25)
@click.option("--threads", default=2)
def main(bundle: Path, heldout: Path, count: int, tolerance: float, threads: int) -> None:
    with tempfile.TemporaryDirectory() as folder:  # trial graphs are written into the bundle
        copy = open_bundle(shutil.copytree(bundle, Path(folder) / "bundle"))
        compare(Workbench(copy, Settings(tolerance=tolerance, threads=threads)), heldout, count)


def compare(bench: Workbench, heldout: Path, count: int) -> None:
    settings, depths = bench.settings, tuple(bench.heads["fp32"])
    rows = list(islice(read_rows(heldout, {}), 2 * count))
    tokens = [bench.prompter.encode(row.input) for row in rows]
    calibration, test = tokens[:count], tokens[count:]
    originals = [bench.decode(ORIGINAL, part, "The original") for part in (calibration, test)]
    judges = [Judge(DISTANCES["rouge-l"], bench.texts(decoded)) for decoded in originals]

    def last_to_pass(path: Iterable[Plan]) -> Plan | None:
        passed = None
        for plan in path:
            losses = judges[0].losses(bench.texts(bench.decode(plan, calibration, "Testing")))
            if not passes(
                p_value("betting", losses, settings.epsilon, settings.delta), settings.delta
            ):
                break
            passed = plan
        return passed

    base = Plan(
        "int8", encoder_precision="int8" if bench.specs["fp32"].encoder else "fp32", screen=True
    )
    chosen = {"no exits": base}
    for measure in MEASURES:
        path = (base.with_exits(dict.fromkeys(depths, x), measure) for x in GRID)
        chosen[measure] = last_to_pass(path)
    chosen["static"] = last_to_pass(
        base.with_exits({d: ALWAYS}, "classifier") for d in reversed(depths)
    )

    ms = Stopwatch(bench, test, originals[1], 1000).times(
        [c for c in chosen.values() if c], "Timing"
    )
    references = [references_of(row) for row in rows[count:]]
    print(f"The original's BLEU: {quality(bench.texts(originals[1]), references)['bleu']:.1f}\n")
    lines = []
    for name, plan in chosen.items():
        if plan is None:
            lines.append([name, "none passes", *[None] * 4])
            continue
        decoded = bench.decode(plan, test, "Judging")
        texts, layers = bench.texts(decoded), np.concatenate([d.depths for d in decoded]).mean()
        threshold = plan.exits[0][1] if name in MEASURES else None
        scores = judges[1].losses(texts).mean(), quality(texts, references)["bleu"]
        lines.append([name, threshold, layers, ms[plan], *scores])
    wrong = replay.record(bench, base, depths, test).wrong
    first_right = np.where(wrong, bench.info.num_layers, depths).min(1)
    columns = {"threshold": "{}", "layers": "{:.2f}", "ms a token": "{:.2f}"}
    columns |= {"distance": "{:.3f}", "BLEU": "{:.1f}"}
    figures.table("Measure", columns, [*lines, ["oracle", None, first_right.mean(), *[None] * 3]])


if __name__ == "__main__":
    main()
