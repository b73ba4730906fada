"""A bundle under the profiler: its served policy, and the policies that it is set against."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from offramp.calibrate.encoder import workbench
from offramp.calibrate.encoder.backbones import plan_of
from offramp.calibrate.generation import workbench as decoding
from offramp.calibrate.plan import Plan
from offramp.calibrate.settings import Settings
from offramp.profile.schema import ORIGINAL, SERVED, WITHOUT_RERUN
from offramp.runtime.backends import BACKENDS
from offramp.runtime.bundle import AnyBundle, Bundle, GeneratorBundle
from offramp.runtime.certificate import Certificate
from offramp.runtime.inputs import Text
from offramp.runtime.loop import NEVER
from offramp.runtime.pipelines import open_pipeline
from offramp.runtime.schema import UNPRUNED


def unsplit(precision: str) -> str:
    return f"{precision}, unsplit"


class Systems(ABC):
    """The policies that a profile compares. It writes their graphs, so give it a bundle's copy."""

    bench: Any

    def __init__(self, bundle: AnyBundle, settings: Settings) -> None:
        self.bundle, self.settings, self.backend = bundle, settings, BACKENDS[settings.backend]
        target: tuple[Any, Certificate] = bundle.target(settings.backend)
        self.served, self.certificate = target

    @property
    def precisions(self) -> list[str]:
        """Those that calibration always tries, and the served one."""
        usual = self.backend.tried(isinstance(self.bundle, GeneratorBundle))
        return list(dict.fromkeys((*usual, self.certificate.precision)))

    def policies(self) -> dict[str, Any]:
        """Policies by name."""
        found = {SERVED: self.served}
        for precision in self.precisions:
            found[unsplit(precision)] = self.rival(precision, ())
            if self.certificate.exits:
                chained = self.rival(precision, self.certificate.exits)
                found[f"{precision}, no exit taken"] = chained
        if found[unsplit("fp32")] != self.bench.reference:  # it has the screen
            found[ORIGINAL] = self.bench.reference
        return found | self.by_lever()

    @property
    def gains(self) -> dict[str, float]:
        """By lever, as the certificate has them."""
        older = getattr(self.certificate, "gains", ())  # all that a generator's of format 5 has
        return self.certificate.speed.gains or dict(older)

    def by_lever(self) -> dict[str, Any]:
        """Policies that lie between the served one and its precision unsplit."""
        return {}

    @property
    def without_exits(self) -> str:
        """The name of the policy that has all the served levers before the exits."""
        return unsplit(self.certificate.precision)

    def layered(self, exits: tuple[int, ...]) -> Any:
        """The served layers, each as an engine of its own, with those heads."""
        return self.rival(self.certificate.precision, exits, layered=True)

    def open(self, policy: Any, threads: int) -> Any:
        return open_pipeline(self.bundle, policy, self.backend, threads)

    @abstractmethod
    def rival(self, precision: str, exits: tuple[int, ...], layered: bool = False) -> Any:
        """The heads of `exits` run, and nothing leaves by them."""

    @abstractmethod
    def answer(self, pipeline: Any, texts: Sequence[Text], batch_size: int) -> list[Any]: ...


class Encoder(Systems):
    bench: workbench.Workbench

    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        super().__init__(bundle, settings)
        like = replace(settings, measure=self.served.measure, margin=self.certificate.margin)
        self.bench = workbench.Workbench(bundle, like)

    def rival(self, precision: str, exits: tuple[int, ...], layered: bool = False) -> Any:
        options = self.served.options if precision == self.served.precision else {}
        base = Plan(precision, options=tuple(options.items()))
        return self.bench.policy(base.with_exits(dict.fromkeys(exits, NEVER)), layered)

    def by_lever(self) -> dict[str, Any]:
        found = {self.without_exits: self.bench.policy(plan_of(self.served).without_exits)}
        if self.served.rerun:
            found[WITHOUT_RERUN] = self.served.model_copy(update={"rerun": None})
        return found

    @property
    def without_exits(self) -> str:
        served = self.served
        parts = [served.weights] * (served.weights != UNPRUNED) + ["merged"] * bool(served.merged)
        return unsplit(" and ".join(parts) or served.precision)

    def layered(self, exits: tuple[int, ...]) -> Any:
        base = plan_of(self.served).without_exits
        return self.bench.policy(base.with_exits(dict.fromkeys(exits, NEVER)), layered=True)

    def answer(self, pipeline: Any, texts: Sequence[Text], batch_size: int) -> list[Any]:
        return list(pipeline.predict(texts, batch_size))


class Generator(Systems):
    bench: decoding.Workbench

    def __init__(self, bundle: GeneratorBundle, settings: Settings) -> None:
        super().__init__(bundle, settings)
        self.bench = decoding.Workbench(bundle, settings)

    def rival(self, precision: str, exits: tuple[int, ...], layered: bool = False) -> Any:
        base = decoding.plan_of(self.served, self.bench.info).without_exits.without_drafts
        if precision != self.certificate.precision:
            of_encoder = precision if self.served.encoder else "fp32"
            screen = base.screen and precision != "fp32"
            base = Plan(precision, encoder_precision=of_encoder, screen=screen, beams=base.beams)
        if exits:
            base = base.with_exits(dict.fromkeys(exits, NEVER), self.served.measure or "classifier")
        return self.bench.policy(base, layered=layered)

    def answer(self, pipeline: Any, texts: Sequence[Text], batch_size: int) -> list[Any]:
        return list(pipeline.generate(texts, batch_size, self.bench.info.max_new_tokens))
