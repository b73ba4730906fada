"""The table of levers. A lever is one way to buy time with the error budget.

It only proposes plans, from the tune rows. It needs no proof of its own, since the test covers
whatever is served.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from offramp.calibrate.levers import (
    beams,
    drafts,
    exits,
    fp32_layers,
    merging,
    precision,
    pruning,
    rerun,
    screen,
    token_exits,
)
from offramp.calibrate.plan import Estimate, Plan
from offramp.calibrate.power import Power
from offramp.calibrate.settings import Settings
from offramp.graphs.spec import EncoderSpec


class Lever(NamedTuple):
    name: str
    generation: bool  # it is for generators, and otherwise for encoders
    # From the plans so far and the trials on the tune rows, to the plans that are worth keeping.
    propose: Callable[[list[Estimate], Any, Power], list[Estimate]]
    # For a lever that names itself in `Plan.options`: from the spec, the layers that the option
    # gives and the bundle's specs by precision, to the spec that is lowered.
    apply: Callable[[EncoderSpec, tuple[int, ...], Mapping[str, EncoderSpec]], EncoderSpec] | None


LEVERS = (  # in the order in which they run
    Lever("screen", True, screen.propose, None),
    Lever("precision", True, precision.for_generator, None),
    Lever("precision", False, precision.for_encoder, None),
    Lever(fp32_layers.NAME, False, fp32_layers.propose, fp32_layers.apply),
    Lever("pruning", False, pruning.for_encoder, None),
    Lever("merging", False, merging.propose, None),
    Lever("beams", True, beams.propose, None),
    Lever("exits", True, token_exits.propose, None),
    Lever("pruning", True, pruning.for_generator, None),
    Lever("drafts", True, drafts.propose, None),
    Lever("exits", False, exits.propose, None),
    Lever("rerun", False, rerun.propose, None),
)


def levers_for(settings: Settings) -> list[Lever]:
    own = (lever for lever in LEVERS if lever.generation == settings.generation)
    return [lever for lever in own if lever.name not in settings.without]


def applied(spec: EncoderSpec, plan: Plan, specs: Mapping[str, EncoderSpec]) -> EncoderSpec:
    """The spec as the plan's options and its merging change it."""
    changes = {lever.name: lever.apply for lever in LEVERS if lever.apply}
    for name, layers in plan.options:
        spec = changes[name](spec, layers, specs)
    return merging.apply(spec, plan.merged) if plan.merged else spec
