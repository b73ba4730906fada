"""The live audit's monitor, run on a file: does it show that the promise is broken?"""

import random
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from offramp.data.keys import missing_key
from offramp.data.ledger import Ledger
from offramp.data.rows import Row
from offramp.data.units import SEED
from offramp.runtime.audit.monitor import ALL, Watch, is_further
from offramp.runtime.bundle.certificate import Certificate
from offramp.runtime.bundle.schema import Document
from offramp.runtime.errors import OfframpError

CONFIDENCE = 0.95


class Judged(NamedTuple):
    row: Row
    loss: float
    classes: Sequence[str] = ()  # that the original gives it
    further: Mapping[int, float] = {}  # as `conditions.watched` has them


class Check(Document):
    draws: int  # the rows, or groups, that the promise is about
    mean_loss: float
    evidence: float  # the alarm is raised at 1
    alarmed: bool


class TestedPart(Document):
    """One condition of the promise, as a file tests it."""

    about: str
    draws: int
    mean_loss: float
    tolerance: float
    p_value: float


class Proof(Document):
    """All parts must pass, so each is tested at the whole confidence."""

    confidence: float
    parts: tuple[TestedPart, ...]
    proven: bool


Draws = list[tuple[str, float]]  # each with its monitor's name


def draws_of(certificate: Certificate, ledger: Ledger, judged: Sequence[Judged]) -> Draws:
    """Rows count as they did in calibration. They are shuffled, since files are often sorted."""
    if certificate.distinct:
        judged = list({each.row.key: each for each in judged}.values())
    for narrowed, left_out in (
        (certificate.unseen_only, ledger.is_spent()),
        (certificate.untrained_only, ledger.is_trained()),
    ):
        if narrowed and ledger.lacks_key:
            cause = "--check cannot leave out the inputs that the promise does not cover"
            raise missing_key(ledger, cause, "calibrate on a new sample with --fresh")
        judged = [each for each in judged if not (narrowed and left_out(each.row))]
    units: dict[tuple[Hashable, str], list[float]] = defaultdict(list)
    watch, combined = Watch.of(certificate), max if certificate.worst_in_group else fmean
    for index, (row, loss, classes, further) in enumerate(judged):
        unit = row.group if certificate.grouped and row.group is not None else index
        for name, each in watch.readings(loss, classes, further).items():
            units[unit, name].append(each)
    shuffled = random.Random(SEED).sample(list(units.items()), len(units))
    return [(name, combined(losses)) for (_, name), losses in shuffled]


def monitored(certificate: Certificate, draws: Draws) -> Check:
    watch, at_worst, losses = Watch.of(certificate), Watch.of(certificate), []
    for name, loss in draws:
        watch.feed(name, loss)
        at_worst.feed(name, 1)
        if name == ALL or not (ALL in watch.monitors or is_further(name)):
            losses.append(loss)
    if not at_worst.alarmed:
        raise OfframpError(
            f"too few rows for --check: the promise is about {len(losses):,} of them, which could "
            "not raise the alarm even if every answer were wrong"
        )
    return Check(
        draws=len(losses), mean_loss=fmean(losses), evidence=watch.evidence, alarmed=watch.alarmed
    )
