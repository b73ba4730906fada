"""Whether one bundle's results mean the same as another's, so that it may take that one's place."""

import hashlib
import math

import numpy as np

from offramp.runtime.bundle.files import AnyBundle
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.loaded import Loaded
from offramp.runtime.losses.table import MIN_COSINE
from offramp.runtime.tasks.embeddings import cosines

LONGEST_VALUE = 120  # characters in a message


def original_of(bundle: AnyBundle) -> str | None:
    """Gives a digest of the original's weights and tokenizer, unless a slim copy lacks one."""
    manifest = bundle.manifest
    if manifest.slim:
        return manifest.original
    names = [bundle.info.tokenization.file]
    names += sorted(name for name in manifest.files if name.startswith("weights.fp32."))
    return hashlib.sha256(" ".join(manifest.files.get(x, "") for x in names).encode()).hexdigest()


def difference(new: Loaded, old: Loaded) -> str | None:
    """Completes "the new bundle ..." with what the callers of the old one would misread."""
    if _kind(new) != _kind(old):
        return f"is for {_kind(new)}, and this model {_kind(old)}"
    theirs, ours = new.pipeline.meaning(), old.pipeline.meaning()
    for name in (x for x in ours if x in theirs and theirs[x] != ours[x]):
        both = [repr(each[name]) for each in (theirs, ours)]
        same = next((at for at, (a, b) in enumerate(zip(*both, strict=False)) if a != b), 0)
        start = max(same - LONGEST_VALUE // 2, 0)  # so that the change shows
        found, wanted = ("..." * bool(start) + x[start : start + LONGEST_VALUE] for x in both)
        return f"has the {name} {found}, and this model {wanted}"
    if new.info.task == "embedding" and not _same_space(new, old):
        return "is another model, whose vectors cannot be compared with this one's"
    return None


def _kind(loaded: Loaded) -> str:
    task, kind = loaded.info.task, loaded.info.kind
    return f"{task} of {kind.value}" if kind in (Kind.TEXTS, Kind.PAIRS) else task


def _same_space(new: Loaded, old: Loaded) -> bool:
    if new.digest and old.digest:
        return new.digest == old.digest
    # With no digest, both must describe one export, and their canaries be as near as two vectors
    # that each keep their promise about the same original.
    if not (new.certificate and old.certificate and new.info == old.info):
        return False
    assert old.info.vectors is not None
    both = new.certificate, old.certificate
    ones, others = (
        np.array([canary.outputs[: old.info.vectors.dimensions] for canary in each.canaries])
        for each in both
    )
    angle = sum(math.acos(each.min_cosine or MIN_COSINE) for each in both)
    return bool(cosines(ones, others).min() >= math.cos(angle))
