"""A generator's certificate in words."""

from collections.abc import Sequence

from offramp.calibrate.certificate.words import covered_inputs, percent
from offramp.calibrate.generation.workbench import GeneratorWorkbench
from offramp.calibrate.plan import ORIGINAL
from offramp.calibrate.settings import Settings
from offramp.calibrate.trials import NO_HEADS, Served
from offramp.data.splits import Splits
from offramp.runtime.generation.rules import is_unfinished
from offramp.runtime.generation.schema import GeneratorInfo
from offramp.runtime.generation.sequence import Decoded
from offramp.runtime.losses.distances import Distance

WARN_UNFINISHED = 0.05


def promise(info: GeneratorInfo, settings: Settings, distance: Distance, splits: Splits) -> str:
    claim = "this bundle's text is at most {} away from the original model's {} text"
    if settings.consistency == "risk":
        claim = (
            "this bundle's text is at most {} further from the references than the original "
            "model's {} text, with no credit where it is nearer"
        )
    claim = claim.format(f"{settings.tolerance:g}", info.decoding)
    return (
        f"With {percent(settings.confidence)} confidence, {claim} "
        f"({distance.words}), on average over {covered_inputs(settings, splits)}."
    )


def notes(
    bench: GeneratorWorkbench, served: Served, originals: Sequence[Decoded]
) -> tuple[str, ...]:
    found, info, plan = [], bench.info, served.plan
    could_exit = bench.is_greedy(plan) and "exits" not in bench.settings.without
    if plan != ORIGINAL and not (plan.exits or plan.value("layers", 0)) and could_exit:
        why = "none saves time at a loss that the calibration rows could certify"
        why = "none that saves time passed the test" if served.exits_tried else why
        why = why if bench.heads["fp32"] else NO_HEADS
        found.append(f"exits are off, since {why}; every token runs all layers")
    if info.ignored:
        ignored = ", ".join(info.ignored)
        found.append(f"the reference is the checkpoint's {info.decoding} output, without {ignored}")
    if served.run.batch_dependent:
        found.append(
            "on this machine a text can change with its batch, so only batch size 1 is covered; "
            "the one batching that was tried passed too"
        )
    cut = (is_unfinished(info.rules, row.tokens, info.max_new_tokens) for row in originals)
    unfinished = sum(cut) / len(originals)
    if unfinished > WARN_UNFINISHED:
        found.append(
            f"{unfinished:.0%} of the original's texts were cut at {info.max_new_tokens} tokens; "
            "the promise is about the cut text"
        )
    return tuple(found)
