"""A bundle under the profiler: its served policy, and the policies that it is set against."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from offramp.calibrate.kinds import plan_of
from offramp.calibrate.plan import Plan
from offramp.calibrate.settings import Settings
from offramp.data.rows import Row
from offramp.profile.schema import ORIGINAL, SERVED
from offramp.profile.spans import Recorder
from offramp.profile.tolerance_curve import Outlook
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.certificate import Certificate
from offramp.runtime.bundle.files import AnyBundle
from offramp.runtime.encoder.exit_loop import NEVER
from offramp.runtime.kinds import open_pipeline
from offramp.runtime.pipeline import Pipeline


def unsplit(precision: str) -> str:
    return f"{precision}, unsplit"


class Systems(ABC):
    """The policies that a profile compares. It writes their graphs, so give it a bundle's copy."""

    timed_rows: ClassVar[int]  # by default
    weighed_rows: ClassVar[int]  # on which each layer is timed by itself; at least one batch
    bench: Any

    def __init__(self, bundle: AnyBundle, settings: Settings) -> None:
        self.bundle, self.settings, self.backend = bundle, settings, BACKENDS[settings.backend]
        target: tuple[Any, Certificate] = bundle.target(settings.backend)
        self.served, self.certificate = target
        self.base = plan_of(bundle, self.served).without_exits
        # Those that calibration always tries, and the served one.
        self.precisions = list(
            dict.fromkeys((*self.backend.tried(settings.task), self.certificate.precision))
        )
        self.without_exits = unsplit(self.certificate.precision)  # it has the levers before exits

    @property
    def has_exits(self) -> bool:
        static = self.served.stages[-1].depth < self.bundle.info.num_layers
        return bool(self.certificate.exits or static)

    def policies(self) -> dict[str, Any]:
        found = {SERVED: self.served}
        for precision in self.precisions:
            found[unsplit(precision)] = self.policy(plan := self.rival(precision))
            if self.certificate.exits:
                found[f"{precision}, no exit taken"] = self.policy(plan, self.certificate.exits)
        if found[unsplit("fp32")] != self.bench.reference:  # it has the screen
            found[ORIGINAL] = self.bench.reference
        return found | self.by_lever()

    def by_lever(self) -> dict[str, Any]:
        """Gives the policies that lie between the served one and its precision unsplit."""
        return {}

    def policy(self, base: Plan, heads: tuple[int, ...] = (), layered: bool = False) -> Any:
        """Writes a plan in which those heads run, and nothing leaves by them."""
        if heads:
            base = base.with_exits(dict.fromkeys(heads, NEVER), self.served.measure or "classifier")
        return self.bench.policy(base, layered=layered)

    def open(self, policy: Any, threads: int) -> Pipeline:
        return open_pipeline(self.bundle, policy, self.backend, threads)

    def recorder(self, pipeline: Pipeline, policy: Any) -> Recorder:
        self.watch(recorder := Recorder(pipeline, policy, self.backend), recorder.pipeline)
        return recorder

    @abstractmethod
    def rival(self, precision: str) -> Plan:
        """Gives the plan with no exits that stands for that precision."""

    @abstractmethod
    def watch(self, recorder: Recorder, pipeline: Any) -> None:
        """Makes the parts of the recorder's own pipeline report their times."""

    @abstractmethod
    def curve(self, rows: Sequence[Row]) -> Outlook:
        """Estimates what other tolerances would buy, and finds the answers that differ most."""
