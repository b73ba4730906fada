"""Whether a file shows by itself that the promise is kept."""

from collections.abc import Sequence

import numpy as np

from offramp.calibrate.guarantee.pvalues import exact, p_value, passes
from offramp.evaluate.check import CONFIDENCE, Draws, Proof, TestedPart
from offramp.runtime.audit.monitor import FURTHER, Watch, is_further
from offramp.runtime.bundle.certificate import Certificate


def proven(certificate: Certificate, samples: Sequence[Draws], graded: bool) -> Proof:
    """Tests each condition as a calibration would, on each sample, and keeps its worst test.

    A label needs rows of its own here.
    """
    confidence, parts = certificate.confidence or CONFIDENCE, []
    delta = 1 - exact(confidence)
    for name, monitor in Watch.of(certificate).monitors.items():
        about = name or "all rows"
        if is_further(name):
            condition = certificate.conditions[int(name.removeprefix(FURTHER))]
            about = ", ".join(condition.labels) or condition.test
        # The test follows from the kind of loss, and never from the values that came.
        fractions = graded and not is_further(name)
        fractions |= certificate.grouped and not certificate.worst_in_group
        test = "betting" if fractions else "binomial"
        tested = (
            TestedPart(
                about=about,
                draws=len(losses),
                mean_loss=float(losses.mean()) if len(losses) else 0,
                tolerance=monitor.tolerance,
                p_value=p_value(test, losses, exact(monitor.tolerance), delta),
            )
            for losses in (np.array([x for own, x in draws if own == name]) for draws in samples)
        )
        parts.append(max(tested, key=lambda part: part.p_value))
    kept = all(passes(part.p_value, delta) for part in parts)
    return Proof(confidence=confidence, parts=tuple(parts), proven=kept)
