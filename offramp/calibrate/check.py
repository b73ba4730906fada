"""The live audit's monitor, run on a file: does it show that the promise is broken?"""

import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import NamedTuple

from offramp.data.ledger import Ledger
from offramp.data.rows import Row
from offramp.data.units import SEED
from offramp.runtime.certificate import Certificate
from offramp.runtime.errors import OfframpError
from offramp.runtime.monitor import ALL, Watch
from offramp.runtime.schema import Document


class Judged(NamedTuple):
    row: Row
    loss: float
    classes: Sequence[str] = ()  # that the original gives it


class Check(Document):
    draws: int  # the rows, or groups, that the promise is about
    mean_loss: float
    evidence: float  # the alarm is raised at 1
    alarmed: bool


def monitored(certificate: Certificate, ledger: Ledger, judged: Sequence[Judged]) -> Check:
    """Rows count as they did in calibration. They are shuffled, since files are often sorted."""
    if certificate.distinct:
        judged = list({each.row.key: each for each in judged}.values())
    if certificate.unseen_only:
        is_spent = ledger.is_spent()
        judged = [each for each in judged if not is_spent(each.row)]
    units: dict[tuple[Hashable, str], list[float]] = defaultdict(list)
    watch, at_worst = Watch.of(certificate), Watch.of(certificate)
    for index, (row, loss, classes) in enumerate(judged):
        unit = row.group if certificate.grouped and row.group is not None else index
        for name in watch.names_for(classes):
            units[unit, name].append(loss)
    combined, draws = max if certificate.worst_in_group else fmean, []
    for (_, name), losses in random.Random(SEED).sample(list(units.items()), len(units)):
        watch.feed(name, loss := combined(losses))
        at_worst.feed(name, 1)
        if name == ALL or ALL not in watch.monitors:
            draws.append(loss)
    if not at_worst.alarmed:
        raise OfframpError(
            f"too few rows for --check: the promise is about {len(draws):,} of them, which could "
            "not raise the alarm even if every answer were wrong"
        )
    return Check(
        draws=len(draws),
        mean_loss=fmean(draws),
        evidence=watch.evidence,
        alarmed=watch.alarmed,
    )
