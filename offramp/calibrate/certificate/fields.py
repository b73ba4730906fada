"""The fields that every certificate fills in the same way."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from offramp.calibrate import search
from offramp.calibrate.guarantee.certify import Tested
from offramp.calibrate.guarantee.sample import Sample
from offramp.calibrate.inherit import newest
from offramp.calibrate.power import Power
from offramp.calibrate.settings import Settings
from offramp.data.history import was_used
from offramp.data.ledger import Ledger
from offramp.data.splits import Splits
from offramp.data.units import SEED
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.certificate import MORE_ROWS, Asked, RowCounts, TestedPath
from offramp.runtime.bundle.files import AnyBundle
from offramp.runtime.inputs.tokenizer import Tokens
from offramp.runtime.targets.canaries import environment
from offramp.runtime.tasks import Item


def row_counts(
    bundle: AnyBundle, ledger: Ledger, splits: Splits, tested: int, tokens: Sequence[Tokens | Item]
) -> RowCounts:
    """`tokens` are the calibration rows'."""
    return RowCounts(
        fit=sum(ledger.fitted.values()),
        tune=len(splits.tune),
        calibration=len(tokens),
        tested=tested,
        set_aside=splits.set_aside,
        reused=sum(map(was_used(bundle, "calibrated", ledger), splits.calibration_rows)),
        repeated_share=splits.repeated_share,
        redealt=splits.set_aside > 0,
        profiled=sum(map(was_used(bundle, "profiled"), splits.calibration_rows)),
        truncated_share=sum(row.truncated for row in tokens) / len(tokens),
    )


def evidence(tested: Sequence[Tested], sample: Sample, power: Power) -> dict[str, Any]:
    """What was tested, and what more rows might buy."""
    if not tested:
        return {}
    # Both are estimates, so that tune rows which are easier than the others mislead less.
    steps, larger = [x.path.steps for x in tested], replace(power, draws=MORE_ROWS * power.draws)
    now, then = (search.divided(steps, each)[1] for each in (power, larger))
    paths = tuple(_path(each, sample) for each in tested)
    return {"paths": paths, "more_rows_gain": max(1.0, now / then)}


def _path(tested: Tested, sample: Sample) -> TestedPath:
    path, last = tested.path, tested.verdicts[-1] if tested.verdicts else None
    first = path.steps[0].plan
    return TestedPath(
        base=", ".join([str(first.without_exits), *first.early_steps]),
        level=float(path.level),
        draws=len(sample),
        plans=len(path.steps),
        passed=tested.passed,
        last=str(last.step.plan) if last else None,
        loss=float(sample.losses(last.losses).mean()) if last else None,
        p_value=last.p_value if last else None,
    )


def circumstances(bundle: AnyBundle, settings: Settings, splits: Splits) -> dict[str, Any]:
    last = newest(bundle)
    return {
        "serial": last.serial + 1 if last else 1,
        "asked": Asked(
            label_tolerance=settings.label_tolerance,
            distinct=settings.distinct,
            columns=dict(settings.columns),
            top_k=settings.top_k,
        ),
        "method": settings.method,
        "tolerance": settings.tolerance,
        "confidence": settings.confidence if settings.method == "ltt" else None,
        "conditional": settings.conditional,
        "distinct": splits.distinct,
        "grouped": splits.grouped,
        "worst_in_group": settings.worst_in_group,
        "unseen_only": splits.unseen_only,
        "untrained_only": splits.untrained_only,
        "backend": settings.backend,
        "seed": SEED,
        "environment": environment(BACKENDS[settings.backend]),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
    }
