"""A generator's exits, as in CALM: a token leaves the decoder once a head is confident."""

from collections.abc import Sequence

from offramp.calibrate.generation import replay
from offramp.calibrate.generation.trials import GeneratorTrials
from offramp.calibrate.lever import Lever
from offramp.calibrate.plan import Estimate
from offramp.calibrate.power import Power
from offramp.runtime.generation.schema import MEASURES

TRIES = 4  # decodings for each measure
LOSS_PER_HARM = {"textual": 0.2, "risk": 0.05}  # a first guess; each decoding corrects it
ROOMY = 0.6  # of the tolerance: a plan with less loss has room for exits
FIRST_AIM = 0.6  # of the room that is left


def propose(found: list[Estimate], tune: GeneratorTrials, power: Power) -> list[Estimate]:
    bench, settings = tune.bench, tune.settings
    base = with_room([each for each in found if bench.is_greedy(each.plan)], power)
    if base is None or not bench.heads["fp32"]:
        return found
    depths, with_exits = tuple(bench.heads["fp32"]), []
    trace = replay.record(bench, base.plan, depths, tune.items)
    costs = tune.stopwatch.costs(base.plan, depths)
    for measure in [settings.measure] if settings.measure else MEASURES:
        every = replay.options(trace, base.plan, measure, settings.decays, costs, bench.info)
        paying = [x for x in replay.frontier(every) if x.time * tune.least_gain <= costs.whole]
        with_exits += _close_in(paying, base, tune, power)
    return found + with_exits


def with_room(found: Sequence[Estimate], power: Power) -> Estimate | None:
    """Picks the plan to add exits to: the fastest that has room for them, or else the safest."""
    tolerance = power.tune.settings.tolerance
    if roomy := [each for each in found if each.loss <= min(ROOMY * tolerance, power.aim())]:
        return min(roomy, key=lambda each: each.time)
    return min((x for x in found if x.loss < tolerance), key=lambda x: x.loss, default=None)


def _close_in(
    options: Sequence[replay.Option], base: Estimate, tune: GeneratorTrials, power: Power
) -> list[Estimate]:
    """Decodes its way to the fastest option that should pass, from the safe side where possible.

    The safer ones on the way are kept, in case that one fails its test.
    """
    slope = LOSS_PER_HARM[tune.settings.consistency or "textual"]
    found, tried, harm = [], set(), FIRST_AIM * (power.aim() - base.loss) / slope
    for _ in range(TRIES):
        hopeful = [option for option in options if option.harm <= harm]
        hopeful = hopeful or [option for option in options[:1] if option.harm <= 5 * harm]
        if not hopeful or hopeful[-1].plan in tried:
            break
        _, harm, plan = hopeful[-1]
        tried.add(plan)
        if (loss := tune.loss(plan)) <= tune.settings.tolerance:
            found.append(Estimate(plan, loss, tune.time(plan, base)))
        ratio = max(power.aim() - base.loss, 0) / max(loss - base.loss, 1e-4)
        # The loss grows more slowly than the harm, since a text can go wrong only once.
        harm = max(harm, 0.01) * (min(ratio, 4) if ratio > 1 else ratio**2)
    return found


LEVER = Lever("exits", propose)
