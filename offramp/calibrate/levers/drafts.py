"""Drafts: guessed tokens, which one pass checks. They cost no budget, so the clock chooses."""

from dataclasses import replace

from offramp.calibrate.generation import drafting
from offramp.calibrate.generation.timing import TIMED_TOKENS, Stopwatch
from offramp.calibrate.generation.trials import GeneratorTrials
from offramp.calibrate.levers.token_exits import greedy_base
from offramp.calibrate.plan import ORIGINAL, Estimate, Plan
from offramp.calibrate.power import Power


def propose(found: list[Estimate], tune: GeneratorTrials, power: Power) -> list[Estimate]:
    """They are chosen on one plan, and then replace every greedy plan that they make faster."""
    bench, base = tune.bench, greedy_base(found, tune, power)
    if base is None or not bench.backend.on_host:
        return found
    texts = zip(tune.items, tune.originals(), strict=True)
    runs = [drafting.copy_runs(row.ids, decoded.tokens) for row, decoded in texts]
    lengths = drafting.copy_lengths(runs, tune.least_gain)
    best = _fastest(base, [replace(base.plan, copied=each) for each in lengths], tune)
    # A fine-tuned decoder's heads come with that decoder, which `--without exits` declines.
    if bench.heads["fp32"] and not (bench.info.finetuned and "exits" in tune.settings.without):
        head = drafting.best_head(*tune.heads(base.plan), bench.info.num_layers, tune.least_gain)
        from_head = _fastest(best, [replace(best.plan, drafter=head)] if head else [], tune)
        if not bench.info.finetuned:
            best = from_head
        elif from_head != best:  # it serves the fine-tuned decoder, which has its own loss
            found = [*found, from_head._replace(loss=tune.loss(from_head.plan))]
    if best == base:
        return found
    kept = [_drafted(each, best, base, tune) for each in found]
    return kept + [each for each in found if each.plan == ORIGINAL and each not in kept]


def _fastest(rival: Estimate, plans: list[Plan], tune: GeneratorTrials) -> Estimate:
    """On more rows than other timings take, since drafts do better on some texts than on others."""
    if not plans:
        return rival
    stopwatch = Stopwatch(tune.bench, tune.items, tune.originals(), 2 * TIMED_TOKENS)
    ms = stopwatch.times([rival.plan, *plans], "Timing drafts")
    plan = min(plans, key=ms.__getitem__)
    if ms[plan] * tune.least_gain > ms[rival.plan]:
        return rival
    return Estimate(plan, rival.loss, rival.time * ms[plan] / ms[rival.plan])


def _drafted(each: Estimate, best: Estimate, base: Estimate, tune: GeneratorTrials) -> Estimate:
    own = each.plan
    if (
        own.exits
        or own.drafter
        or not tune.bench.is_greedy(own)
        or each.loss > tune.settings.tolerance
    ):
        return each
    plan = replace(own, copied=best.plan.copied, drafter=best.plan.drafter)
    if (own.precision, own.screen) == (base.plan.precision, base.plan.screen):
        time = each.time - (base.time - best.time)  # they differ in the encoder alone
    else:
        time = tune.time(plan, each)
    return Estimate(plan, each.loss, time) if 0 < time < each.time else each
