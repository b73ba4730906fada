"""Drafts: guessed tokens, which one pass checks. They cost no budget, so the clock chooses."""

from collections import defaultdict
from dataclasses import replace

from offramp.calibrate.generation import drafting
from offramp.calibrate.generation.timing import TIMED_TOKENS, Stopwatch
from offramp.calibrate.generation.trials import GeneratorTrials
from offramp.calibrate.levers.token_exits import greedy_base
from offramp.calibrate.plan import ORIGINAL, Estimate, Plan
from offramp.calibrate.power import Power


def propose(found: list[Estimate], tune: GeneratorTrials, power: Power) -> list[Estimate]:
    """Each decoder chooses its own, since an extra token costs more in some than in others.

    They then replace every greedy plan with that decoder.
    """
    bench, base = tune.bench, greedy_base(found, tune, power)
    if base is None or not bench.backend.on_host:
        return found
    texts = zip(tune.items, tune.originals(), strict=True)
    runs = [drafting.copy_runs(row.ids, decoded.tokens) for row, decoded in texts]
    lengths, head = drafting.copy_lengths(runs, tune.least_gain), None
    # A fine-tuned decoder's heads come with that decoder, which `--without exits` declines.
    if bench.heads["fp32"] and not (bench.info.finetuned and "exits" in tune.settings.without):
        head = drafting.best_head(*tune.heads(base.plan), bench.info.num_layers, tune.least_gain)

    drafted, added = dict[Estimate, Estimate](), []
    for first, *others in _by_decoder(found, tune):
        if drafted and first.plan.precision == "fp32":  # a fallback, and slow to time
            lengths = [x.plan.copied for x in drafted.values() if x.plan.copied][-1:]
        best = _fastest(first, [replace(first.plan, copied=each) for each in lengths], tune)
        from_head = _fastest(best, [replace(best.plan, drafter=head)] if head else [], tune)
        if not bench.info.finetuned:
            best = from_head
        elif from_head != best:  # it serves the fine-tuned decoder, which has its own loss
            added.append(from_head._replace(loss=tune.loss(from_head.plan)))
        for each in (first, *others) if best != first else ():
            plan = replace(each.plan, copied=best.plan.copied, drafter=best.plan.drafter)
            drafted[each] = Estimate(plan, each.loss, each.time - (first.time - best.time))
    original = [each for each in drafted if each.plan == ORIGINAL]
    return [drafted.get(each, each) for each in found] + added + original


def _by_decoder(found: list[Estimate], tune: GeneratorTrials) -> list[list[Estimate]]:
    """The plans that could draft, the fastest first. In a list they differ in the encoder alone."""
    groups = defaultdict(list)
    for each in sorted(found, key=lambda each: each.time):
        plan = each.plan
        if not plan.exits and tune.bench.is_greedy(plan) and each.loss <= tune.settings.tolerance:
            groups[plan.precision, plan.screen].append(each)
    return list(groups.values())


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
