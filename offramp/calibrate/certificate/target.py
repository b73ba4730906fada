"""Adds a policy and its certificate to a bundle, in place of those for this kind of machine."""

from collections.abc import Iterator

from offramp import store
from offramp.data.ledger import Ledger
from offramp.progress import say
from offramp.runtime.bundle.certificate import Certificate
from offramp.runtime.bundle.files import AnyBundle, bundle_of, reference_name, sha256
from offramp.runtime.bundle.schema import FORMAT_VERSION, PADDED, Target
from offramp.runtime.errors import OfframpError, warn
from offramp.runtime.targets.machines import Likeness, distance, kind_name
from offramp.runtime.targets.mismatch import mismatch_anywhere
from offramp.runtime.targets.selection import replaying

PRECISIONS = {"precision", "encoder_precision"}  # a policy's fields


def artifacts(bundle: AnyBundle, policy_file: str, graphs: list[str]) -> dict[str, str]:
    """Hashes of the exported model's files, and of the policy's own."""
    manifest = bundle.manifest
    later = {manifest.ledger}
    for target in manifest.all_targets:
        later |= {target.policy, target.certificate, *bundle.policy(target.policy).all_graphs}
    for name in {manifest.reference, *map(reference_name, PADDED)} & manifest.files.keys():
        later -= set(bundle.policy(name).graphs)  # a fallback serves these
    exported = {name: digest for name, digest in manifest.files.items() if name not in later}
    return exported | {name: sha256(bundle.folder / name) for name in (policy_file, *graphs)}


def write_target(
    bundle: AnyBundle, policy_file: str, certificate: Certificate, ledger: Ledger
) -> None:
    backend = certificate.backend
    kept = list(_kept(bundle, policy_file, certificate))
    certificate_file = store.put(bundle.folder, f"certificate.{backend}.*.json", certificate)
    ledger_file = store.put(bundle.folder, "rows.*.json", ledger)
    new = Target(policy=policy_file, certificate=certificate_file)
    manifest = bundle.manifest.with_targets(backend, new, *kept)
    files = {name: sha256(bundle.folder / name) for name in (certificate_file, ledger_file)}
    for target in set(manifest.all_targets) - {new}:
        names = [target.certificate, *bundle.certificate(target.certificate).artifacts]
        files |= {name: manifest.files[name] for name in names}
    update = {
        "format_version": FORMAT_VERSION,
        "ledger": ledger_file,
        "files": dict(sorted((files | certificate.artifacts).items())),
    }
    store.commit(bundle.root, manifest := manifest.model_copy(update=update))
    written = bundle_of(bundle.root, manifest)
    for other in (written.certificate(each.certificate) for each in manifest.all_targets):
        if cause := mismatch_anywhere(written, other):
            warn(
                f"the {other.backend} target for {kind_name(other.environment)} is not served "
                f"until you run `{written.calibrate_command(other.backend)}` there: {cause}"
            )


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
    if apart > (Likeness.OTHER_INSTRUCTIONS if alike and new.certified else Likeness.SAME):
        return False
    return bool(certificate.withdrawn or replaying(bundle, old, certificate, new.speed.threads))
