"""What all other code needs of a loaded policy, be it an encoder's or a generator's."""

from collections.abc import Sequence
from typing import Any, Protocol

from offramp.runtime.bundle.certificate import Certificate
from offramp.runtime.bundle.schema import ModelInfo
from offramp.runtime.generation.schema import GeneratorInfo
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.tasks import Task


class Pipeline(Protocol):
    """All that lies between a checked input and its result."""

    info: ModelInfo | GeneratorInfo
    task: Task | None  # a generator has none
    batch_classes: tuple[int, ...]  # on a GPU, each range of batch sizes has kernels of its own
    audit_backlog: int  # the most inputs that may wait for an audit

    def encode(self, given: Any, where: str, max_new_tokens: int | None = None) -> Any:
        """Tokenizes an input into an item, which has `rows` of tokens. Errors call it `where`."""

    def answer(
        self, items: Sequence[Any], batch_size: int, places: Sequence[int] = ()
    ) -> list[Any]:
        """Gives each item's result. `places` are their numbers, if they are only part of a call."""

    def warm_up(self, batch_size: int) -> None: ...

    def probe(self, rows: Sequence[Text], least_rows: int) -> list[list[float]]:
        """Gives numbers for each row that depend on every engine that is served."""

    def go_live(self, certificate: Certificate) -> None:
        """Says that from now on its inputs are traffic, to be set against the calibration's."""
        return

    def meaning(self) -> dict[str, Any]:
        """Gives the settings that callers read results by, which a swap must keep."""

    def predict(self, inputs: Sequence[Any], batch_size: int) -> list[Any]:
        return self.answer([self.encode(x, f"input {i}") for i, x in enumerate(inputs)], batch_size)
