"""Why a target cannot be trusted, even where its canaries replay."""

from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.certificate import Certificate
from offramp.runtime.bundle.files import AnyBundle
from offramp.runtime.bundle.schema import Target
from offramp.runtime.targets.machines import architecture, kind_name
from offramp.runtime.targets.promises import other_terms, shortfalls


def mismatch_anywhere(bundle: AnyBundle, certificate: Certificate) -> str | None:
    """The reason why no machine serves this certificate, if there is one."""
    if certificate.withdrawn:
        return certificate.withdrawn
    target = bundle.newest_target
    assert target is not None
    newest = bundle.certificate(target.certificate)
    # A target that serves the original keeps any promise, if it answers by the same terms.
    if found := (shortfalls if certificate.certified else other_terms)(certificate, newest):
        return (
            f"it does not keep the bundle's newest promise, which was made for {newest.backend} "
            f"on {kind_name(newest.environment)}: it has {'; '.join(found)}"
        )
    return None


def mismatch_here(bundle: AnyBundle, target: Target, certificate: Certificate) -> str | None:
    """The reason why this machine does not try the target's canaries, if there is one."""
    if cause := mismatch_anywhere(bundle, certificate):
        return cause
    if "gpu" in certificate.environment or bundle.policy(target.policy).is_plain_fp32:
        return None
    there = architecture(certificate.environment)
    here = architecture(BACKENDS[certificate.backend].environment())
    if there == here:
        return None
    return (
        f"it was calibrated on {there} and is not plain fp32, so it rounds in another way on "
        f"{here}, which its canaries can miss"
    )
