"""Adds a policy and its certificate to a bundle, in place of those for this kind of machine."""

from collections.abc import Iterator
from contextlib import suppress

from offramp import store
from offramp.data.ledger import Ledger
from offramp.progress import say
from offramp.runtime.bundle import AnyBundle, reference_name, sha256
from offramp.runtime.certificate import Certificate
from offramp.runtime.errors import OfframpError, warn
from offramp.runtime.kinds import Distance, distance, kind_name
from offramp.runtime.pipelines import thread_count
from offramp.runtime.schema import FIRST_FORMAT, PADDED, SAMPLING_FORMAT, Target
from offramp.runtime.targets import as_strict, certificates, first_to_replay, replaying

PRECISIONS = {"precision", "encoder_precision"}  # a policy's fields


def artifacts(bundle: AnyBundle, policy_file: str, graphs: list[str]) -> dict[str, str]:
    """Hashes of the exported model's files, and of the policy's own."""
    manifest = bundle.manifest
    later = {manifest.ledger}
    for target in manifest.all_targets:
        later |= {target.policy, target.certificate, *bundle.policy(target.policy).graphs}
    for name in {manifest.reference, *map(reference_name, PADDED)} & manifest.files.keys():
        later -= set(bundle.policy(name).graphs)  # a fallback serves these
    exported = {name: digest for name, digest in manifest.files.items() if name not in later}
    return exported | {name: sha256(bundle.folder / name) for name in (policy_file, *graphs)}


def write_target(
    bundle: AnyBundle,
    policy_file: str,
    certificate: Certificate,
    ledger: Ledger,
    version: int = FIRST_FORMAT,
) -> None:
    """`version` is the oldest format that can hold the policy."""
    backend = certificate.backend
    kept = list(_kept(bundle, policy_file, certificate))
    others = [bundle.only(backend, target).target(backend)[1] for target in kept]
    certificate_file = store.put(bundle.folder, f"certificate.{backend}.*.json", certificate)
    ledger_file = store.put(bundle.folder, "rows.*.json", ledger)
    new = Target(policy=policy_file, certificate=certificate_file)
    manifest = bundle.manifest.with_targets(backend, new, *kept)
    files = {name: sha256(bundle.folder / name) for name in (certificate_file, ledger_file)}
    for target in set(manifest.all_targets) - {new}:
        names = [target.certificate, *bundle.certificate(target.certificate).artifacts]
        files |= {name: manifest.files[name] for name in names}
    needed = max(version, certificate.format_version, SAMPLING_FORMAT if kept else FIRST_FORMAT)
    update = {
        "format_version": max(manifest.format_version, needed),
        "ledger": ledger_file,
        "files": dict(sorted((files | certificate.artifacts).items())),
    }
    store.commit(bundle.root, manifest.model_copy(update=update))
    for other in others:
        same = as_strict(other, certificate) and as_strict(certificate, other)
        if other.certified and not same:
            warn(
                f"the target for {kind_name(other.environment)} still holds another promise; "
                f"to change it, calibrate there with the same levels. It says: {other.promise}"
            )


def served_or_newest(bundle: AnyBundle, backend: str, threads: int | None) -> Target | None:
    """The target whose levels a calibration starts from. It may be another backend's."""
    targets = bundle.manifest.targets_for(backend)
    if len(targets) > 1:
        with suppress(OfframpError):  # which is what the calibration is to put right
            return first_to_replay(bundle, certificates(bundle, backend), thread_count(threads))[0]
    return next(iter(targets or bundle.manifest.all_targets), None)


def _kept(bundle: AnyBundle, policy_file: str, new: Certificate) -> Iterator[Target]:
    for old in bundle.manifest.targets_for(new.backend):
        try:
            if not _is_replaced(bundle, old, policy_file, new):
                yield old
        except OfframpError as error:  # it is damaged, or fails on its own kind of machine
            say(f"Removing a target that cannot be served: {error}")


def _is_replaced(bundle: AnyBundle, old: Target, policy_file: str, new: Certificate) -> bool:
    """Whether `old` is for the kind of machine that `new` was made on.

    Its canaries must replay. That alone is too little, since those of fp32 replay everywhere: the
    new target must also be one that the old one's machine can be expected to serve.
    """
    policy, certificate = bundle.only(new.backend, old).target(new.backend)
    if "gpu" in new.environment and certificate.environment == new.environment:
        return True  # each build of a plan rounds in its own way, and would count as a kind
    apart = distance(certificate.environment, new.environment)
    new_policy = bundle.policy_type.model_validate_json((bundle.folder / policy_file).read_bytes())
    alike = policy.model_dump(include=PRECISIONS) == new_policy.model_dump(include=PRECISIONS)
    if apart > (Distance.OTHER_INSTRUCTIONS if alike and new.certified else Distance.SAME):
        return False
    return replaying(bundle, old, certificate, new.speed.threads) is not None
