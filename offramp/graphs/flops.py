"""Operations in matrix products, two per multiply-add, whatever the precision."""

import math
from collections.abc import Mapping

from pydantic import BaseModel

from offramp.graphs.spec import EncoderSpec, ExitHead, Kernel, Linear, Modules
from offramp.runtime.engine import Array


def original_flops(spec: EncoderSpec, lengths: Array) -> float:
    """The checkpoint as transformers runs it, on rows of these lengths."""
    read = lengths.sum() if spec.pooling == "tokens" else len(lengths)
    return 2 * float(_layers(spec, len(spec.layers), lengths) + read * weights_in(spec.classifier))


def served_flops(
    spec: EncoderSpec, live: Mapping[int, ExitHead], lengths: Array, depths: Array
) -> float:
    """Rows that left at `depths`, with the heads that they passed on the way."""
    total = 0.0
    for depth, head in live.items():
        reached = _left(spec, depth, lengths[depths >= depth])
        if head.tokens and head.pooling:
            per_token = weights_in(head.tokens) + math.prod(head.pooling.shape)
            total += reached.sum() * per_token + len(reached) * (
                weights_in(head) - weights_in(head.tokens)
            )
        else:
            total += reached.sum() * weights_in(head)
        total += _layers(spec, depth, lengths[depths == depth])
    last, reached = spec.layers[-1], lengths[depths == len(spec.layers)]
    if not spec.ends_on_one_token:
        return 2 * float(total) + original_flops(spec, reached)
    # The last layer makes keys and values for every token, and the rest for the first alone.
    per_token = weights_in(last.attention.key) + weights_in(last.attention.value)
    total += _layers(spec, len(spec.layers) - 1, reached)
    width = last.attention.value.weight.shape[1]
    total += _left(spec, len(spec.layers) - 1, reached).sum() * (per_token + 2 * width)
    total += len(reached) * (weights_in(last) - per_token + weights_in(spec.classifier))
    return 2 * float(total)


def layer_flops(spec: EncoderSpec, lengths: Array) -> list[float]:
    """Of each layer in full, on rows that had these lengths before any token was merged."""
    found = []
    for layer in spec.layers:
        attention = layer.attention
        pairs = 2 * attention.value.weight.shape[1] * float((lengths**2).sum())
        total = pairs + weights_in(attention) * float(lengths.sum())
        lengths = lengths - (layer.merge.merged if layer.merge else 0)
        found.append(2 * (total + (weights_in(layer) - weights_in(attention)) * lengths.sum()))
    return found


def _layers(spec: EncoderSpec, count: int, lengths: Array) -> float:
    embedding = weights_in(spec.embedding) * float(lengths.sum())
    return embedding + sum(layer_flops(spec, lengths)[:count]) / 2


def _left(spec: EncoderSpec, count: int, lengths: Array) -> Array:
    """The lengths after that many layers."""
    return lengths - sum(x.merge.merged for x in spec.layers[:count] if x.merge)


def weights_in(part: BaseModel) -> int:
    """Weights in all of a part's linear maps."""
    if isinstance(part, Linear | Kernel):
        return math.prod(part.weight.shape)
    inner = part.steps if isinstance(part, Modules) else (value for _, value in part)
    return sum(weights_in(each) for each in inner if isinstance(each, BaseModel))
