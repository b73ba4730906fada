"""Whether a file shows by itself that the promise is kept."""

import numpy as np

from offramp.calibrate.guarantee.pvalues import exact, p_value, passes
from offramp.evaluate.check import CONFIDENCE, Draws, Proof, TestedPart
from offramp.runtime.audit.monitor import FURTHER, Watch, is_further
from offramp.runtime.bundle.certificate import Certificate


def proven(certificate: Certificate, draws: Draws, graded: bool) -> Proof:
    """Tests each condition as a calibration would. A label needs rows of its own here."""
    confidence, parts = certificate.confidence or CONFIDENCE, []
    delta = 1 - exact(confidence)
    for name, monitor in Watch.of(certificate).monitors.items():
        losses, about = np.array([loss for own, loss in draws if own == name]), name or "all rows"
        if is_further(name):
            condition = certificate.conditions[int(name.removeprefix(FURTHER))]
            about = ", ".join(condition.labels) or condition.test
        # The test follows from the kind of loss, and never from the values that came.
        fractions = graded and not is_further(name)
        fractions |= certificate.grouped and not certificate.worst_in_group
        test = "betting" if fractions else "binomial"
        parts.append(
            TestedPart(
                about=about,
                draws=len(losses),
                mean_loss=float(losses.mean()) if len(losses) else 0,
                tolerance=monitor.tolerance,
                p_value=p_value(test, losses, exact(monitor.tolerance), delta),
            )
        )
    kept = all(passes(part.p_value, delta) for part in parts)
    return Proof(confidence=confidence, parts=tuple(parts), proven=kept)
