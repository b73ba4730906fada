"""Which of a backend's targets this machine serves: the first trusted one that replays."""

from collections.abc import Iterator

from offramp.runtime.backends.cpu import release_memory
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.certificate import Certificate
from offramp.runtime.bundle.files import AnyBundle
from offramp.runtime.bundle.schema import Target
from offramp.runtime.kinds import open_pipeline
from offramp.runtime.pipeline import Pipeline
from offramp.runtime.targets import canaries
from offramp.runtime.targets.machines import distance, kind_name
from offramp.runtime.targets.mismatch import mismatch_here
from offramp.runtime.targets.promises import as_strict

Certificates = dict[Target, Certificate]  # of one backend, newest first
NO_REPLAY = "its canaries do not replay"


def open_served(bundle: AnyBundle, backend: str, threads: int) -> tuple[Pipeline, Certificate]:
    """The certificate comes with notes on whatever differs here."""
    found = certificates(bundle, backend)
    target, pipeline = first_to_replay(bundle, found, threads)
    return pipeline, canaries.noted(found[target])


def as_served(bundle: AnyBundle, backend: str, threads: int) -> AnyBundle:
    """Leaves `backend` no other target than this machine's. The caller checks its canaries."""
    found = certificates(bundle, backend)
    if len(found) == 1:
        return bundle.only(backend, *trusted(bundle, found))
    return bundle.only(backend, first_to_replay(bundle, found, threads)[0])


def certificates(bundle: AnyBundle, backend: str) -> Certificates:
    """Raises if there is none, or if one does not describe its files."""
    newest: Certificate = bundle.target(backend)[1]
    first, *earlier = bundle.manifest.targets_for(backend)
    return {first: newest} | {x: bundle.only(backend, x).target(backend)[1] for x in earlier}


def first_to_replay(
    bundle: AnyBundle, found: Certificates, threads: int
) -> tuple[Target, Pipeline]:
    """Raises `Mismatch` if this machine can serve none of them."""
    tried = trusted(bundle, found)
    for target in in_order(tried):
        if pipeline := replaying(bundle, target, found[target], threads):
            return target, pipeline
        release_memory()
    if len(tried) < len(found):
        raise _refusal(bundle, found)
    raise canaries.moved(list(found.values()), bundle)


def trusted(bundle: AnyBundle, found: Certificates) -> Certificates:
    """Keeps those that are served here if their canaries replay. Raises `Mismatch` for none."""
    kept = {x: each for x, each in found.items() if not mismatch_here(bundle, x, each)}
    if not kept:
        raise _refusal(bundle, found)
    return kept


def replaying(
    bundle: AnyBundle, target: Target, certificate: Certificate, threads: int
) -> Pipeline | None:
    """The target's engines, if its canaries replay."""
    policy, backend = bundle.policy(target.policy), BACKENDS[certificate.backend]
    pipeline = open_pipeline(bundle, policy, backend, threads)
    return pipeline if canaries.replay(certificate, pipeline) else None


def in_order(found: Certificates) -> Iterator[Target]:
    """The nearest kind of machine first, and among equals fp32 last, since it replays everywhere.

    But no target comes before a newer one whose promise it does not keep.
    """

    def rank(target: Target) -> tuple[bool, int, bool, bool]:
        own = found[target]
        apart = distance(own.environment, BACKENDS[own.backend].environment())
        return bool(_superseding(target, left)), apart, own.precision == "fp32", not own.certified

    left = dict(found)
    while left:
        yield (best := min(left, key=rank))
        del left[best]


def _superseding(target: Target, found: Certificates) -> list[Certificate]:
    newer = list(found.values())[: list(found).index(target)]
    return [each for each in newer if not as_strict(found[target], each)]


def _refusal(bundle: AnyBundle, found: Certificates) -> canaries.Mismatch:
    backend = next(iter(found.values())).backend
    causes = (
        f"The one for {kind_name(each.environment)}: "
        f"{mismatch_here(bundle, target, each) or NO_REPLAY}."
        for target, each in found.items()
    )
    return canaries.Mismatch(
        f"{bundle.root} has no {backend} target that can be served here. {' '.join(causes)} "
        f"Run `{bundle.calibrate_command(backend)}`"
    )
