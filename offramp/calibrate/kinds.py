"""The two kinds of model, each with its levers and its trials. Calibration chooses here, once."""

from typing import Any, NamedTuple

from offramp.calibrate.encoder import levers as encoder_levers
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.generation import levers as generator_levers
from offramp.calibrate.generation.trials import GeneratorTrials
from offramp.calibrate.lever import Lever
from offramp.calibrate.plan import Plan
from offramp.calibrate.settings import Settings
from offramp.runtime.bundle.files import AnyBundle
from offramp.runtime.bundle.schema import GENERATION
from offramp.runtime.errors import OfframpError


class ModelKind(NamedTuple):
    levers: tuple[Lever, ...]
    trials: Any  # the class


def kind_for(task: str) -> ModelKind:
    if task == GENERATION:
        return ModelKind(generator_levers.LEVERS, GeneratorTrials)
    return ModelKind(encoder_levers.LEVERS, EncoderTrials)


def levers_for(settings: Settings) -> list[Lever]:
    """Gives the levers that may be used, and refuses a `--without` that names no such lever."""
    own = [lever for lever in kind_for(settings.task).levers if lever.fits(settings.task)]
    optional = [lever.name for lever in own if lever.optional]
    # Any model's layers could be pruned, and a stored generator's may be, so that is no mistake.
    if strays := [name for name in settings.without if name not in (*optional, "pruning")]:
        raise OfframpError(
            f"a model for {settings.task} has no lever {strays[0]!r} to leave out; "
            f"--without takes {', '.join(optional)}"
        )
    return [lever for lever in own if lever.name not in settings.without]


def plan_of(bundle: AnyBundle, policy: Any) -> Plan:
    """Reads a policy back as a plan, without an encoder's guard or leaders."""
    classes = (lever.setting for lever in kind_for(bundle.info.task).levers if lever.setting)
    settings = filter(None, (each.of(policy, bundle.reference) for each in classes))
    exits = {
        x.depth: x.threshold for x in policy.stages if policy.measure and x.threshold is not None
    }
    return (
        Plan(policy.precision)
        .using(*settings)
        .with_exits(exits, policy.measure, vars(policy).get("decay"))
    )
