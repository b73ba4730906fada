"""Compares the exported tokenizer and fp32 graphs with transformers, on the user's rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from offramp.data.rows import Row
from offramp.export.backbone import Backbone
from offramp.export.checkpoint import Checkpoint
from offramp.progress import bar
from offramp.runtime.batches import pack
from offramp.runtime.engine import Array
from offramp.runtime.errors import OfframpError
from offramp.runtime.tokenizer import Tokenizer

TOKENIZED_ROWS = 1_000
COMPUTED_ROWS = 24  # and the longest of the tokenized ones
# Of the largest value compared, or of 1 if that is more. Rounding is about 1e-6.
LIMIT = 2e-4


def check_parity(
    checkpoint: Checkpoint, backbone: Backbone, tokenizer: Tokenizer, rows: Sequence[Row]
) -> float:
    """Return the largest difference in a logit, or raise and name the first part that differs."""
    rows = rows[:TOKENIZED_ROWS]
    tokens = [tokenizer.encode(row.input) for row in rows]
    for row, ours in zip(rows, tokens, strict=True):
        theirs = _encode(checkpoint, row)
        types = theirs.get("token_type_ids", torch.zeros_like(theirs["input_ids"]))
        if (ours.ids, ours.types) != (theirs["input_ids"][0].tolist(), types[0].tolist()):
            raise OfframpError(f"{row.where}: the exported tokenizer differs from transformers'")

    longest = max(range(len(rows)), key=lambda i: len(tokens[i].ids))
    chosen = sorted({*range(min(COMPUTED_ROWS, len(rows))), longest})
    depths = range(1, len(backbone.spec.layers) + 1)
    layers = [backbone.layer(depth, "fp32") for depth in depths]
    classifier = backbone.classifier()
    reference = backbone.whole("fp32").run([tokens[i] for i in chosen], batch_size=8).logits
    worst = 0.0
    with bar("Comparing with transformers", len(chosen)) as progress:
        for index, logits in zip(chosen, reference, strict=True):
            expected = _forward(checkpoint, rows[index])
            state = pack([tokens[index]])
            for depth, layer in zip(depths, layers, strict=True):
                state |= layer.run(state)
                compare(f"layer {depth}", state["hidden"], expected.hidden_states[depth][0])
            compare("the classifier", classifier.run(state)["logits"], expected.logits)
            worst = max(worst, compare("the reference", logits, expected.logits[0]))
            progress.update()
    return worst


def _encode(checkpoint: Checkpoint, row: Row) -> Any:
    limit = checkpoint.tokenization.max_length
    return checkpoint.tokenizer(*row.input, truncation=True, max_length=limit, return_tensors="pt")


def _forward(checkpoint: Checkpoint, row: Row) -> Any:
    inputs = _encode(checkpoint, row)
    with torch.inference_mode():
        return checkpoint.model(**inputs, output_hidden_states=True, return_dict=True)


def compare(part: str, ours: Array, theirs: torch.Tensor) -> float:
    expected = theirs.numpy()
    difference = float(np.abs(ours - expected).max())
    if not difference <= LIMIT * max(1, np.abs(expected).max()):  # NaN fails too
        raise OfframpError(
            f"the export does not match the torch model: {part} differs by {difference:.2g}"
        )
    return difference
