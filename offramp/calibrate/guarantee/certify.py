"""Learn-then-Test (Angelopoulos et al., 2021): the test that is the guarantee.

Each path is tested in its order at its own level, and ends at its first failure. The chance that
it passes any plan whose loss exceeds the tolerance is then at most that level. The levels add up
to δ, so all plans that pass keep the promise at once, and any of them may be served.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from offramp.calibrate.guarantee.pvalues import fixed_sequence, passes
from offramp.calibrate.guarantee.sample import Sample
from offramp.calibrate.paths import Path
from offramp.calibrate.plan import Estimate, Plan
from offramp.calibrate.settings import Settings
from offramp.runtime.backends.engine import Array

Losses = Callable[[Plan], Iterable[Array]]  # as `Trials.losses`


class Verdict(NamedTuple):
    step: Estimate
    losses: Array  # of the rows that were read
    p_value: float


class Tested(NamedTuple):
    path: Path
    verdicts: list[Verdict]  # up to the first failure; none if the path was not needed
    passed: int


def certify(
    paths: Sequence[Path], losses: Losses, sample: Sample, settings: Settings
) -> list[Tested]:
    """The paths and their levels must have been fixed without the calibration rows' losses."""
    assert sum(path.level for path in paths) <= settings.delta
    found, fastest = [], math.inf
    for path in paths:
        hopeful = [step for step in path.steps if step.loss <= settings.tolerance]
        needed = (hopeful or path.steps[:1])[-1].time < fastest
        found.append(_test(path, losses, sample, settings) if needed else Tested(path, [], 0))
        fastest = min([fastest, *(step.time for step in path.steps[: found[-1].passed])])
    return found


def passed_plans(tested: Iterable[Tested]) -> dict[Plan, Fraction]:
    """Gives the plans that passed with their shares of δ, the fastest last."""
    steps = [(step, each.path.level) for each in tested for step in each.path.steps[: each.passed]]
    return {step.plan: level for step, level in sorted(steps, key=lambda x: -x[0].time)}


def _test(path: Path, losses: Losses, sample: Sample, settings: Settings) -> Tested:
    verdicts: list[Verdict] = []

    def p_values() -> Iterator[float]:
        for step in path.steps:
            for read in losses(step.plan):  # a plan that has passed needs no more rows
                if passes(p_value := sample.p_value(read, settings, path.level), path.level):
                    break
            verdicts.append(Verdict(step, read, p_value))
            yield p_value

    return Tested(path, verdicts, fixed_sequence(p_values(), path.level))
