"""The gate's table: how far each token's embedding lies from those of the fit rows' tokens."""

from collections.abc import Hashable, Sequence

import numpy as np

from offramp import store
from offramp.export.encoder.backbone import Backbone
from offramp.graphs.weights import read_weight
from offramp.runtime.encoder.gate import TABLE_TYPE
from offramp.runtime.tasks import Item, Task

# The table shows which tokens it was fitted on. So a token counts only if so many inputs or groups
# have it, and that share of them. A rarer one, such as a name, leaves no trace.
FEWEST_HOLDERS, LEAST_SHARE = 10, 0.005
SHRINKAGE = 0.01  # of the mean variance, added in every direction
CHUNK = 8_192  # tokens


def write_strangeness(
    backbone: Backbone, task: Task, items: Sequence[Item], groups: Sequence[str | None]
) -> str | None:
    """Stores the logarithm of each Mahalanobis distance, unless the inputs share too few tokens."""
    words = read_weight(backbone.folder, backbone.spec.embedding.words)
    held: dict[Hashable, set[int]] = {}
    for item, group in zip(items, groups, strict=False):
        tokens = frozenset(n for row in task.distinct_rows(item) for n in row.ids)
        held.setdefault(group or tokens, set()).update(tokens)  # so copies count once too
    counts = np.bincount(np.array([n for x in held.values() for n in x], int), minlength=len(words))
    known = np.flatnonzero(counts >= max(FEWEST_HOLDERS, LEAST_SHARE * len(held)))
    if len(known) < 2:
        return None
    shares = np.sqrt(counts[known]) / np.sqrt(counts[known]).sum()
    centred = words[known] - (mean := shares @ words[known])
    covariance = (centred.T * shares) @ centred
    covariance += (SHRINKAGE * covariance.diagonal().mean() + 1e-30) * np.eye(len(covariance))
    whiten = np.linalg.inv(np.linalg.cholesky(covariance)).T.astype(np.float32)
    parts = np.split(words, range(CHUNK, len(words), CHUNK))
    distances = [np.linalg.norm((x - mean.astype(np.float32)) @ whiten, axis=1) for x in parts]
    table = np.log(np.concatenate(distances).clip(1e-3, 1e30))
    return store.put(backbone.folder, "strangeness.bin", table.astype(TABLE_TYPE).tobytes())
