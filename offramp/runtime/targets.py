"""Which of a backend's targets this machine serves: the first whose canaries replay."""

from collections.abc import Iterator

from offramp.runtime import canaries
from offramp.runtime.backends import BACKENDS
from offramp.runtime.bundle import AnyBundle
from offramp.runtime.certificate import Certificate
from offramp.runtime.cpu import release_memory
from offramp.runtime.errors import warn
from offramp.runtime.kinds import distance, kind_name
from offramp.runtime.outdated import CALIBRATE_AGAIN
from offramp.runtime.pipelines import Pipeline, open_pipeline
from offramp.runtime.schema import Target

Certificates = dict[Target, Certificate]  # of one backend, newest first


def open_served(bundle: AnyBundle, backend: str, threads: int) -> tuple[Pipeline, Certificate]:
    """The certificate comes with notes on whatever differs here."""
    found = certificates(bundle, backend)
    target, pipeline = first_to_replay(bundle, found, threads)
    certificate = canaries.noted(found[target], bundle)
    notes = certificate.notes + _warn_if_superseded(bundle, target, found)
    return pipeline, certificate.model_copy(update={"notes": notes})


def as_served(bundle: AnyBundle, backend: str, threads: int) -> AnyBundle:
    """With no other target for `backend` than this machine's. The caller checks its canaries."""
    if len(bundle.manifest.targets_for(backend)) < 2:
        return bundle
    found = certificates(bundle, backend)
    target = first_to_replay(bundle, found, threads)[0]
    _warn_if_superseded(bundle, target, found)
    return bundle.only(backend, target)


def certificates(bundle: AnyBundle, backend: str) -> Certificates:
    """Raises if there is none, or if one does not describe its files."""
    newest: Certificate = bundle.target(backend)[1]
    first, *earlier = bundle.manifest.targets_for(backend)
    return {first: newest} | {x: bundle.only(backend, x).target(backend)[1] for x in earlier}


def first_to_replay(
    bundle: AnyBundle, found: Certificates, threads: int
) -> tuple[Target, Pipeline]:
    for target in in_order(found):
        if pipeline := replaying(bundle, target, found[target], threads):
            return target, pipeline
        release_memory()
    raise canaries.moved(list(found.values()), bundle)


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


def as_strict(one: Certificate, other: Certificate) -> bool:
    """Whether `one` bounds the same loss as `other`, and at no looser level."""
    return _subject(one) == _subject(other) and all(
        a <= b for a, b in zip(_slack(one), _slack(other), strict=True)
    )


def _subject(c: Certificate) -> tuple[object, ...]:
    loss = c.loss, getattr(c, "consistency", None), c.settings.get("top_k"), c.terms
    return *loss, c.confidence is None, c.conditional, c.distinct, c.grouped


def _slack(c: Certificate) -> tuple[float, ...]:
    """Less is stricter in each."""
    levels = c.tolerance, -(c.confidence or 0), c.margin or 0, -(c.min_cosine or 0)
    return *levels, not c.by_class, not c.worst_in_group, c.unseen_only, CALIBRATE_AGAIN in c.notes


def _superseding(target: Target, found: Certificates) -> list[Certificate]:
    newer = list(found.values())[: list(found).index(target)]
    return [each for each in newer if not as_strict(found[target], each)]


def _warn_if_superseded(bundle: AnyBundle, target: Target, found: Certificates) -> tuple[str, ...]:
    served, newer = found[target], _superseding(target, found)
    if not (newer and served.certified):  # the reference keeps any promise
        return ()
    note = (
        f"this machine is served an earlier promise, since the target for "
        f"{kind_name(newer[0].environment)}, at a tolerance of {newer[0].tolerance:g}, does not "
        f"replay here; to change that, run `{bundle.calibrate_command(served.backend)}` with the "
        f"same levels. Served: {served.promise}"
    )
    warn(note)
    return (note,)
