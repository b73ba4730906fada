"""Which of a reranker's requests its certificate covers. The original answers the others."""

from offramp.runtime.bundle.certificate import Certificate
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.parsing import Query

ORDER = "order"  # the loss that is about a list's order; "top_k" is about the set of its documents


def needs_original(certificate: Certificate) -> bool:
    """Whether the certificate leaves some lists uncovered."""
    return certificate.certified and "top_k" in certificate.settings


def covers(certificate: Certificate | None, given: object) -> bool:
    """Whether the plan that the certificate describes may answer this input."""
    if not (certificate and needs_original(certificate) and isinstance(given, Query)):
        return True
    depth, documents = certificate.settings["top_k"], len(given.documents)
    if certificate.loss == ORDER:
        return min(given.top_k or documents, documents) <= depth
    return given.top_k == depth or documents <= 1


def refusal(certificate: Certificate, given: Query, where: str) -> OfframpError:
    """The error of a slim copy, which has no original to answer what is not covered."""
    depth = certificate.settings["top_k"]
    covered = f"a top_k of at most {depth}" if certificate.loss == ORDER else f"only top_k={depth}"
    asked = f"top_k={given.top_k}" if given.top_k else f"all its {len(given.documents):,} documents"
    return OfframpError(
        f"{where} asks for {asked}, and this slim copy's certificate covers {covered}; give that "
        "as top_k (--top-k, top_n), or serve the whole bundle, whose original answers the rest"
    )
