"""The live audit: a share of the inputs is also run on the original, on a thread of its own."""

import hashlib
import logging
import os
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, Literal, NamedTuple

from pydantic import ValidationError

from offramp.runtime.audit.monitor import ALPHA, Watch
from offramp.runtime.batching.request import Request
from offramp.runtime.bundle.certificate import Certificate
from offramp.runtime.bundle.schema import Document
from offramp.runtime.errors import OfframpError, TooLargeError, printable, warn
from offramp.runtime.losses.conditions import watched
from offramp.runtime.losses.custom import Given
from offramp.runtime.losses.table import Loss, certified_loss
from offramp.runtime.pipeline import Pipeline
from offramp.runtime.threads import Pool

POLL_SECONDS = 0.05  # while an audit waits for its request's answer, or for a close
log = logging.getLogger("offramp")


@dataclass(frozen=True)
class Audit:
    """What to audit, and what to do about an alarm. For `offramp.load`."""

    share: float
    on_alarm: Literal["log", "full"] = "full"  # serve the original, or only log the alarm
    alpha: float = ALPHA  # the chance of ever raising a false alarm
    state: str | os.PathLike[str] | None = None  # a file that carries the monitor over restarts
    loss: Given = None  # if certified with one's own

    def __post_init__(self) -> None:
        if not (0 < self.share <= 1 and 0 < self.alpha < 1):
            raise OfframpError(
                f"an audit's share and alpha must lie between 0 and 1 (0.01 is 1%), got "
                f"{self.share:g} and {self.alpha:g}"
            )
        if self.on_alarm not in ("log", "full"):
            raise OfframpError(f"on_alarm must be 'log' or 'full', got {self.on_alarm!r}")


@dataclass(frozen=True)
class AuditStatus:
    audits: int
    mean_loss: float | None
    evidence: float  # the alarm is raised at 1
    alarmed: bool
    pending: int
    skipped: (
        int  # drawn while the backlog was full, too large, or with settings that are not certified
    )
    failed: int  # the original, or the user's loss, gave an error


class Answered(NamedTuple):
    given: Any  # encoded, since a caller may change an image after the call
    result: Any  # None if there is none yet


class _State(Document):
    key: str  # of the certificate and alpha
    watch: Watch


class Auditor:
    def __init__(
        self, settings: Audit, certificate: Certificate, served: Pipeline, reference: Pipeline
    ) -> None:
        self._settings, self._served, self._reference = settings, served, reference
        self._certificate = certificate
        self._loss = _certified_loss(served.info.task, certificate, settings)
        # An upgrade may fill in the last two, and must not make the audit forget an alarm.
        promise = certificate.model_dump_json(exclude={"notes", "asked", "answer_only"})
        identity = promise + str(settings.alpha)
        self._key = hashlib.sha256(identity.encode()).hexdigest()
        self._watch = self._restore() or Watch.of(certificate, settings.alpha)
        # A path that cannot be written fails the load. A swap may yet be refused, so a state stays.
        self._save(replace=False)
        self._pending = self._skipped = self._failed = 0
        self._closed = False
        self._random, self._lock = Random(), threading.Lock()  # not the host's seeded generator
        self._pool = Pool("offramp-audit")

    @property
    def alarmed(self) -> bool:
        return self._watch.alarmed

    @property
    def status(self) -> AuditStatus:
        with self._lock:
            watch = self._watch
            return AuditStatus(
                audits=watch.audits,
                mean_loss=watch.total_loss / watch.audits if watch.audits else None,
                evidence=watch.evidence,
                alarmed=watch.alarmed,
                pending=self._pending,
                skipped=self._skipped,
                failed=self._failed,
            )

    def offer(self, cases: Sequence[Answered | Request | None]) -> None:
        """None stands for an input whose settings the certificate does not cover.

        In the order of arrival: in that of the answers, easy inputs would come first and take the
        backlog's places, and the monitor's bound would not hold.
        """
        with self._lock:
            for case in cases:
                if self._closed or self._random.random() >= self._settings.share:
                    continue
                if case is not None and self._pending < self._served.audit_backlog:
                    self._pool.submit(partial(self._audit, case))
                    self._pending += 1
                else:
                    self._skipped += 1

    def take_over(self, earlier: "Auditor") -> None:
        """Go on from a closed auditor of the same promise, since a new start spends alpha again."""
        if earlier._key == self._key:
            self._watch = earlier._watch

    def close(self) -> None:
        """Audits that have not begun are dropped."""
        with self._lock:
            self._closed = True
        self._pool.close()

    def _audit(self, case: Answered | Request) -> None:
        try:
            if (answered := self._once_answered(case)) is None:
                return
            given, served = answered
            original = self._reference.answer([given], 1)[0]
            with suppress(OfframpError):  # a failure stays None, which has the loss 1
                served = served or self._served.answer([given], 1)[0]
            loss, task = self._loss(served, original), self._reference.task
            further = watched(self._certificate, task, served, original) if task else {}
            with self._lock:
                before = self._watch.alarmed
                classes = task.classes_of(original) if task else ()
                self._watch.update(loss, *classes, further=further)
            if self._watch.alarmed and not before:
                log.error("%s", self.alarm_message)
            self._save()
        except Exception as error:
            self._failed += 1
            log.log(
                logging.DEBUG if self._failed > 1 else logging.ERROR,
                "audit failed: %s",
                printable(str(error)),
            )
        finally:
            with self._lock:
                self._pending -= 1

    @property
    def alarm_message(self) -> str:
        action = "serving the full model" if self._settings.on_alarm == "full" else "still serving"
        return (
            f"the audit found the tolerance broken (mean loss {self.status.mean_loss:.4f} in "
            f"{self.status.audits:,} audits); {action}. Calibrate again on recent inputs"
        )

    def _once_answered(self, case: Answered | Request) -> Answered | None:
        """Waits for the answer, or gives None after a close, which a callback may call.

        A request that was late or cancelled still counts, as those tend to be the hard ones.
        """
        while not (self._closed or isinstance(case, Answered) or case.future.done()):
            with suppress(TimeoutError, CancelledError):
                case.future.exception(POLL_SECONDS)
        if self._closed:
            return None
        if isinstance(case, Answered):
            return case
        failed = case.future.cancelled() or case.future.exception()
        if isinstance(failed, TooLargeError):  # it was refused to spare the machine this work
            with self._lock:
                self._skipped += 1
            return None
        result = None if failed else case.result
        return Answered(case.encoded or self._served.encode(case.text, case.where), result)

    def _restore(self) -> Watch | None:
        if self._settings.state is None or not (path := Path(self._settings.state)).exists():
            return None
        try:
            state = _State.model_validate_json(path.read_bytes())
        except ValidationError:
            raise OfframpError(f"{path} is not the state of an audit; name another file") from None
        return state.watch if state.key == self._key else None

    def _save(self, replace: bool = True) -> None:
        if self._settings.state is not None:
            path = Path(self._settings.state)
            temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
            try:
                temporary.write_text(_State(key=self._key, watch=self._watch).model_dump_json())
                if replace or not path.exists():
                    temporary.replace(path)
                temporary.unlink(missing_ok=True)
            except OSError as error:
                temporary.unlink(missing_ok=True)
                raise OfframpError(f"cannot write {path}: {error.strerror}") from None


def _certified_loss(task: str, certificate: Certificate, settings: Audit) -> Loss:
    if certificate.conditional or getattr(certificate, "consistency", None) == "risk":
        raise OfframpError(
            "this bundle's promise needs labels or references, which live requests lack; "
            "check it on a file with `offramp evaluate --check`"
        )
    if not certificate.bounds_row_mean:
        warn("the audit weighs every request the same, and this bundle's promise does not")
    loss = certified_loss(task, certificate, settings.loss)
    if loss.name != certificate.loss:
        warn(f"the audit measures {loss.name}, and the promise is about {certificate.loss}")
    return loss
