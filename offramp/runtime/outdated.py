"""Certificates from before format 5 whose test may not have been a fair sample."""

from offramp.runtime.certificate import Certificate
from offramp.runtime.schema import Document

# Shares of repeated rows. One stock phrase in a group was enough to set the whole group aside.
MANY_REPEATS, MANY_IN_GROUPS = 0.05, 0.01
CALIBRATE_AGAIN = (
    "this certificate comes from an earlier `calibrate`, which did not test a fair sample of rows "
    "with this many repeats, so its promise may not hold; calibrate again"
)


class Fitted(Document, extra="ignore"):
    """The part of a ledger that counts the copies of each input that trained the heads."""

    fitted: dict[str, int]


def set_rows_aside_unchecked(certificate: Certificate) -> bool:
    """An export sets rows aside too, but has tested on none before and never narrows its promise.

    Dropping every fitted input, and saying so, was fair unless whole groups went with them.
    """
    rows = certificate.rows
    if rows.redealt or not (rows.set_aside and certificate.certified):
        return False
    return certificate.grouped if certificate.unseen_only else rows.reused > 0


def has_many_repeats(certificate: Certificate, ledger: Fitted) -> bool:
    among_fitted = 1 - len(ledger.fitted) / max(sum(ledger.fitted.values()), 1)
    most = MANY_IN_GROUPS if certificate.grouped else MANY_REPEATS
    return max(among_fitted, certificate.rows.repeated_share) > most
