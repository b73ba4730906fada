"""The fields that every certificate fills in the same way."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from offramp.calibrate.settings import Settings
from offramp.data.ledger import Ledger
from offramp.data.profiled import count_profiled
from offramp.data.splits import Splits
from offramp.data.units import SEED
from offramp.runtime.backends import BACKENDS
from offramp.runtime.canaries import environment
from offramp.runtime.certificate import RowCounts
from offramp.runtime.tasks import Item
from offramp.runtime.tokenizer import Tokens


def row_counts(
    ledger: Ledger, splits: Splits, tested: int, tokens: Sequence[Tokens | Item]
) -> RowCounts:
    """`tokens` are the calibration rows'."""
    return RowCounts(
        fit=sum(ledger.fitted.values()),
        tune=len(splits.tune),
        calibration=len(tokens),
        tested=tested,
        set_aside=splits.set_aside,
        reused=ledger.count_reused(splits.calibration_rows),
        repeated_share=splits.repeated_share,
        redealt=splits.set_aside > 0,
        profiled=count_profiled(ledger, splits.calibration_rows),
        truncated_share=sum(row.truncated for row in tokens) / len(tokens),
    )


def circumstances(settings: Settings, splits: Splits) -> dict[str, Any]:
    return {
        "method": settings.method,
        "tolerance": settings.tolerance,
        "confidence": settings.confidence if settings.method == "ltt" else None,
        "conditional": settings.conditional,
        "distinct": splits.distinct,
        "grouped": splits.grouped,
        "worst_in_group": settings.worst_in_group,
        "unseen_only": splits.unseen_only,
        "backend": settings.backend,
        "seed": SEED,
        "environment": environment(BACKENDS[settings.backend]),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
    }
