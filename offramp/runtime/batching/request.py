"""One input in the queue, or on its way through the layers."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from threading import Lock
from time import monotonic
from typing import Any

from offramp.runtime.errors import DeadlineError
from offramp.runtime.tasks.ranking import as_asked


@dataclass(eq=False, slots=True)
class Request:
    """An input and its future. Several threads may try to settle it, and the first one does."""

    text: Any  # a checked input
    where: str  # for messages
    deadline: float  # on the monotonic clock
    max_new_tokens: int | None
    on_piece: Callable[[str], None] | None = None
    # Pending until its last moment, since a future that is running can no longer be cancelled.
    future: Future[Any] = field(default_factory=Future)
    pieces_sent: int = 0
    encoded: Any = None  # once it has been prepared
    result: Any = None  # once it has been answered: for the audit, before `top_k` cuts it
    _settling: Lock = field(default_factory=Lock)

    @property
    def settled(self) -> bool:
        return self._settling.locked()

    def wanted(self) -> bool:
        """Settles a request that was cancelled or is late."""
        if not self.settled and (self.future.cancelled() or monotonic() > self.deadline):
            self.fail(DeadlineError(f"{self.where} was not answered within its timeout"))
        return not self.settled

    def answer(self, result: Any) -> None:
        if self._settle():
            self.result = result
            self.future.set_result(as_asked(self.text, result))

    def fail(self, error: BaseException) -> None:
        if self._settle():
            self.future.set_exception(error)

    def _settle(self) -> bool:
        return self._settling.acquire(blocking=False) and self.future.set_running_or_notify_cancel()
