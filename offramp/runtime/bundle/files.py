"""Opens a bundle folder, and refuses one that is not exactly as it was written."""

import glob
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

from google.protobuf.message import DecodeError
from pydantic import ValidationError

from offramp.runtime.backends.gpu.shapes import Shapes
from offramp.runtime.backends.hardware import usable_cpus
from offramp.runtime.bundle.certificate import Certificate
from offramp.runtime.bundle.external import locations
from offramp.runtime.bundle.migrate import lifted
from offramp.runtime.bundle.schema import (
    FORMAT_VERSION,
    GENERATION,
    MANIFEST,
    NO_TERMS,
    PADDED,
    Document,
    Manifest,
    ModelInfo,
    Policy,
    Target,
    Terms,
    checksum,
)
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.schema import DecodingPolicy, GenerationCertificate, GeneratorInfo
from offramp.runtime.tasks import TASKS
from offramp.runtime.threads import map_in_threads

# What code raises when it follows a document whose parts do not fit each other.
MISFITS = ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError

T = TypeVar("T")
D = TypeVar("D", bound=Document)
M = TypeVar("M", ModelInfo, GeneratorInfo)
P = TypeVar("P", Policy, DecodingPolicy)
C = TypeVar("C", bound=Certificate)


@dataclass(frozen=True)
class Files(Generic[M, P, C]):
    """A bundle, with the kinds of document that it holds."""

    root: Path
    manifest: Manifest
    info_type: type[M]
    policy_type: type[P]
    certificate_type: type[C]

    @property
    def folder(self) -> Path:
        return self.root / self.manifest.folder

    @property
    def size(self) -> int:
        """The size of the bundle's files, in bytes."""
        return sum(self.path(name).stat().st_size for name in self.manifest.files)

    @cached_property
    def info(self) -> M:
        return self.read(self.manifest.model, self.info_type)

    @cached_property
    def reference(self) -> P:
        self.require_whole()
        return self.policy(self.manifest.reference)

    @cached_property
    def newest_target(self) -> Target | None:
        """The target that was calibrated last, on any backend. All others must keep its promise."""

        def age(target: Target) -> tuple[int, str]:
            found = self.read(target.certificate, _Age)
            return found.serial, found.created

        return max(self.manifest.targets.values(), key=age, default=None)

    def reference_for(self, backend: str, lowering: str) -> P:
        """The original in fp32, in the graphs that `backend` runs."""
        self.require_whole()
        name = reference_name(lowering)
        if lowering in PADDED and self.info.beams:
            raise OfframpError(f"{self.root} is a beam search, which only the cpu backend runs")
        if lowering in PADDED and name not in self.manifest.files:
            raise OfframpError(
                f"{self.root} has no graphs for a GPU; run `{self.calibrate_command(backend)}`"
            )
        if lowering not in PADDED:
            return self.reference
        return self.policy(name).model_copy(update={"most_rows": Shapes.of(self.info).top})

    def newest_terms(self) -> Terms:
        return NO_TERMS

    def require_whole(self) -> None:
        if self.manifest.slim:
            raise OfframpError(
                f"{self.root} is a slim copy, without the original model; use the whole bundle "
                "for the full model, an audit, `calibrate`, `evaluate` or `profile`"
            )

    def policy(self, name: str) -> P:
        """Every graph that is loaded from a bundle is named by a policy, and so is checked here."""
        policy: P = self.read(name, self.policy_type)
        layers: int = self.info.num_layers
        depths = [0, *(stage.depth for stage in policy.stages)]
        exits = [stage.threshold is not None for stage in policy.stages]
        static = isinstance(policy, DecodingPolicy) and len(exits) == 1 and depths[-1] < layers
        if depths != sorted(set(depths)) or not (static or depths[-1] == layers):
            raise _damaged(self.path(name), "its stages do not run the model's layers in order")
        if not all(exits[:-1]) or exits[-1]:
            raise _damaged(self.path(name), "every stage but the last must have a threshold")
        for graph in map(self.path, policy.all_graphs):
            try:
                strays = set(locations(graph.read_bytes())) - self.manifest.files.keys()
            except (DecodeError, RecursionError):
                raise OfframpError(f"damaged bundle: {graph} is not an ONNX graph") from None
            if strays:
                raise OfframpError(
                    f"{graph} reads {min(strays)!r}, which is not a file of its bundle"
                )
        return policy

    def certificate(self, name: str) -> C:
        return self.read(name, self.certificate_type)

    def path(self, name: str) -> Path:
        if name not in self.manifest.files:
            raise OfframpError(f"damaged bundle: {self.root / MANIFEST} has no hash for {name}")
        return self.folder / name

    def read(self, name: str, schema: type[D]) -> D:
        try:
            fields = lifted(name, self.manifest, lambda each: self.path(each).read_bytes())
            return schema.model_validate(fields)
        except ValidationError as error:
            raise _invalid(self.path(name), error) from None
        except (*MISFITS, RecursionError) as error:
            raise _damaged(self.path(name), f"it is not such a document ({error!r})") from None

    def target(self, backend: str) -> tuple[P, C]:
        """The newest for `backend`, once it is shown to be what its certificate describes.

        It may be for another kind of machine; `targets.as_served` finds this one's.
        """
        if backend not in self.manifest.targets:
            raise OfframpError(
                f"{self.root} is not calibrated for the {backend} backend; run "
                f"`{self.calibrate_command(backend)}`, or ask for the full model"
            )
        target = self.manifest.targets[backend]
        policy: P = self.policy(target.policy)
        certificate: C = self.certificate(target.certificate)
        if certificate.backend != backend:
            raise _damaged(self.path(target.certificate), f"it is not for the {backend} backend")
        for name in [target.policy, *policy.all_graphs, *policy.tables, *certificate.artifacts]:
            if certificate.artifacts.get(name, "") != self.manifest.files.get(name):
                raise OfframpError(
                    f"{self.folder / name} is not the file that was certified; "
                    f"run `{self.calibrate_command(backend)}`"
                )
        return policy, certificate

    def only(self, backend: str, target: Target) -> "AnyBundle":
        """Gives a view for reading, in which `backend` has no other target."""
        return bundle_of(self.root, self.manifest.with_targets(backend, target))

    @contextmanager
    def using_specs(self) -> Iterator[None]:
        """Reports a damaged bundle if the block finds that specs or heads do not fit."""
        try:
            yield
        except MISFITS as error:
            raise _damaged(
                self.folder, f"its specs and heads describe no model ({error!r})"
            ) from error

    def calibrate_command(self, backend: str) -> str:
        options = f"--data FILE --backend {backend}"
        if self.manifest.slim:
            return f"offramp calibrate WHOLE {options} && offramp slim WHOLE {self.root}"
        return f"offramp calibrate {self.root} {options}"


class Bundle(Files[ModelInfo, Policy, Certificate]):
    """An encoder's bundle."""

    def __init__(self, root: Path, manifest: Manifest) -> None:
        super().__init__(root, manifest, ModelInfo, Policy, Certificate)

    def newest_terms(self) -> Terms:
        target = self.newest_target
        return self.read(target.policy if target else self.manifest.reference, Policy)


class GeneratorBundle(Files[GeneratorInfo, DecodingPolicy, GenerationCertificate]):
    def __init__(self, root: Path, manifest: Manifest) -> None:
        super().__init__(root, manifest, GeneratorInfo, DecodingPolicy, GenerationCertificate)

    def policy(self, name: str) -> DecodingPolicy:
        if (policy := super().policy(name)).beams > self.info.num_beams:
            raise _damaged(self.path(name), "it has more beams than the original")
        return policy


AnyBundle = Bundle | GeneratorBundle


class _Task(Document, extra="ignore"):
    task: str


class _Age(Document, extra="ignore"):
    serial: int = 0
    created: str


def bundle_of(root: Path, manifest: Manifest) -> AnyBundle:
    """Opens a bundle without checking its files' hashes."""
    bundle = Bundle(root, manifest)
    if (task := bundle.read(manifest.model, _Task).task) == GENERATION:
        return GeneratorBundle(root, manifest)
    if task not in TASKS:
        raise _damaged(bundle.path(manifest.model), f"there is no task {task!r}")
    return bundle


def open_bundle(path: str | os.PathLike[str]) -> AnyBundle:
    root = Path(path)
    manifest = read_manifest(root)
    homes = _homes(root)

    def verify(name: str) -> None:
        file = root / manifest.folder / name
        if not file.is_file():
            raise OfframpError(f"damaged bundle: {file} is missing")
        if not any(map(file.resolve().is_relative_to, homes)):
            raise OfframpError(f"{file} is a link that leads out of its bundle")
        if sha256(file) != manifest.files[name]:
            raise OfframpError(f"damaged bundle: {file} does not match its hash in {MANIFEST}")

    map_in_threads(verify, list(manifest.files), min(usable_cpus(), 8))
    return bundle_of(root, manifest)


def _homes(root: Path) -> list[Path]:
    """Lists where a bundle's files may lie. In the hub's cache each is a link to a blob."""
    homes = [root.resolve(), (root / MANIFEST).resolve().parent]
    for snapshots in root.resolve().parents:
        if snapshots.name == "snapshots" and "--" in (repository := snapshots.parent).name:
            # huggingface_hub 2.8 keeps large files in a store that all repositories share.
            homes += [(each / "blobs").resolve() for each in (repository, repository.parent)]
    return homes


def reading(root: Path, read: Callable[[AnyBundle], T]) -> T:
    """A writer deletes the files of the manifest that it replaces, so `read` then starts again."""
    while True:
        manifest = read_manifest(root)
        try:
            return read(open_bundle(root))
        except Exception:
            if read_manifest(root) == manifest:
                raise


def reference_name(lowering: str) -> str:
    return f"reference.{lowering}.json"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def staging_prefix(root: Path) -> str:
    return f".{root.resolve().name}.export-"


def unfinished_exports(root: Path) -> list[Path]:
    """The folders beside `root` in which an export is at work, or was killed."""
    return list(root.resolve().parent.glob(glob.escape(staging_prefix(root)) + "*"))


def read_manifest(root: Path) -> Manifest:
    path = root / MANIFEST
    if not path.is_file():
        if unfinished_exports(root):
            raise OfframpError(f"no bundle at {root}: its export has not finished, or was killed")
        cause = f"{path} is missing" if root.exists() else "no such folder"
        raise OfframpError(f"no bundle at {root}: {cause}")
    try:
        fields = json.loads(path.read_bytes())
        version = fields["format_version"]
        if version > FORMAT_VERSION:
            raise OfframpError(
                f"{path} has bundle format {version}, and this offramp reads up to "
                f"{FORMAT_VERSION}; upgrade offramp"
            )
    except (ValueError, KeyError, TypeError, RecursionError):
        raise OfframpError(f"damaged bundle: {path} is not an offramp manifest") from None
    if fields.pop("checksum", None) != checksum(fields):
        raise OfframpError(f"damaged bundle: {path} does not match its own checksum")
    try:
        return Manifest.model_validate(fields)
    except ValidationError as error:
        raise _invalid(path, error) from None


def _invalid(path: Path, error: ValidationError) -> OfframpError:
    first = error.errors()[0]
    field = ".".join(map(str, first["loc"]))
    return _damaged(path, f"{field}: {first['msg']}" if field else first["msg"])


def _damaged(path: Path, cause: str) -> OfframpError:
    return OfframpError(f"damaged bundle: {path}: {cause}")
