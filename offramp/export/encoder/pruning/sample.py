"""The rows that pruning is fitted on: fit rows and splices, above all those near another answer."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offramp.data.units import SEED
from offramp.export.encoder.backbone import Backbone
from offramp.export.encoder.heads.examples import Examples
from offramp.export.encoder.heads.teacher import Teacher
from offramp.export.encoder.pruning.twin import Packing
from offramp.graphs.encoder.stages import embedding_graph
from offramp.graphs.flops import encoder_flops
from offramp.graphs.spec import EncoderSpec
from offramp.runtime.encoder.packed import batches
from offramp.runtime.inputs.tokenizer import Tokens

FLOPS_BUDGET = 1.7e12  # of one pass, which is 20,000 tokens of a DistilBERT, within these bounds:
TOKENS = (12_000, 40_000)
LONGEST = 512  # tokens of a text, since gradients keep each layer's attention in memory


class EmbeddedRows(NamedTuple):
    embedded: Tensor  # [tokens, hidden]
    rows: Packing


def sample_tokens(spec: EncoderSpec) -> int:
    return int(np.clip(FLOPS_BUDGET / encoder_flops(spec, np.ones(1, int)), *TOKENS))


def draw(backbone: Backbone, examples: Examples, teacher: Teacher) -> list[Tokens]:
    """Draws rows that are not held back, so that confidences are fitted on unseen ones."""
    seen, rng = np.flatnonzero(~examples.held_back), np.random.default_rng(SEED)
    waits = rng.exponential(size=len(seen))  # a row is drawn sooner the shorter its wait
    if teacher.starts is None and not teacher.scores:
        gaps = teacher.gaps(teacher.logits).numpy()[seen] / teacher.scale()
        waits *= np.exp(np.minimum(gaps / 2, 20))
    rows = [_cut(examples.rows[i]) for i in seen[np.argsort(waits)]]
    tokens = np.cumsum([len(row.ids) for row in rows])
    return rows[: np.searchsorted(tokens, sample_tokens(backbone.spec)) + 1]


def embedded(backbone: Backbone, rows: list[Tokens]) -> list[EmbeddedRows]:
    engine = backbone.engine(embedding_graph(backbone.spec))
    return [
        EmbeddedRows(
            torch.from_numpy(engine.run(state)["hidden"].copy()),
            Packing(torch.from_numpy(state["lengths"])),
        )
        for _, state in batches(rows, len(rows))
    ]


def _cut(row: Tokens) -> Tokens:
    if row.patches is not None:
        return row
    return row._replace(ids=row.ids[:LONGEST], types=row.types[:LONGEST])
