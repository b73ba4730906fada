"""Counts the operations in matrix products, two for each multiply-add, whatever the precision."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offramp.graphs.spec import (
    EncoderSpec,
    ExitHead,
    GeneratorSpec,
    Kernel,
    Layer,
    Linear,
    Readout,
    Stack,
    TokenExit,
)
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Document
from offramp.runtime.generation.schema import DecodingPolicy


def weights_in(part: Any) -> int:
    """Counts the weights in all of a part's linear maps."""
    if isinstance(part, Linear):
        return part.inputs * part.outputs
    if isinstance(part, Kernel):
        return math.prod(part.weight.shape)
    if isinstance(part, Document):
        return sum(weights_in(value) for _, value in part)
    return sum(map(weights_in, part)) if isinstance(part, tuple) else 0


def layer_flops(stack: Stack, lengths: Array) -> list[float]:
    """Counts each layer in full, on rows that had these lengths before any token was merged."""
    found = []
    for layer in stack.layers:
        pairs = float((lengths * (lengths + 1) / 2 if layer.attention.causal else lengths**2).sum())
        pairs += float((lengths * (lengths * bool(layer.cross) + layer.attention.slots)).sum())
        total = _pairs(layer, pairs) + weights_in(layer.attention) * float(lengths.sum())
        lengths = lengths - (layer.merge.merged if layer.merge else 0)
        found.append(
            2 * (total + (weights_in(layer) - weights_in(layer.attention)) * lengths.sum())
        )
    return found


def encoder_flops(spec: EncoderSpec, lengths: Array) -> float:
    """Counts the checkpoint as transformers runs it, on rows of these lengths."""
    read = lengths.sum() if spec.pooling == "tokens" else len(lengths)
    return 2 * float(_layers(spec, len(spec.layers), lengths) + read * weights_in(spec.classifier))


def readout_flops(head: Readout, lengths: Array) -> float:
    """Counts an exit head or the student, on rows of these lengths."""
    if head.pooling is None:
        return 2 * float(lengths.sum() * weights_in(head))
    by_token = weights_in((getattr(head, "tokens", None), head.context))
    total = lengths.sum() * (by_token + math.prod(head.pooling.shape))
    return 2 * float(total + len(lengths) * (weights_in(head) - by_token))


def served_encoder_flops(
    spec: EncoderSpec, live: Mapping[int, ExitHead], lengths: Array, depths: Array
) -> float:
    """Counts rows that left at `depths`, with the heads that they passed on the way."""
    total = 0.0
    for depth, head in live.items():
        reached = _left(spec, depth, lengths[depths >= depth])
        total += readout_flops(head, reached) / 2 + _layers(spec, depth, lengths[depths == depth])
    last, reached = spec.layers[-1], lengths[depths == len(spec.layers)]
    if not spec.ends_on_one_token:
        return 2 * float(total) + encoder_flops(spec, reached)
    # The last layer makes keys and values for every token, and the rest for the first alone.
    per_token = weights_in(last.attention.projections[1:])
    total += _layers(spec, len(spec.layers) - 1, reached)
    total += _left(spec, len(spec.layers) - 1, reached).sum() * (per_token + _pairs(last, 1))
    total += len(reached) * (weights_in(last) - per_token + weights_in(spec.classifier))
    return 2 * float(total)


def generator_flops(spec: GeneratorSpec, sources: Array, outputs: Array, beams: int = 1) -> float:
    """Counts the checkpoint with a cache, on rows with these numbers of input and output tokens.

    Each beam is taken to be as long as the one that wins.
    """
    every = [np.full(count, len(spec.decoder.layers)) for count in outputs]
    vocabulary = math.prod(spec.vocabulary.weight.shape)
    return 2 * (_decoding(spec, sources, every, beams) + vocabulary * float(beams * outputs.sum()))


def served_generator_flops(
    spec: GeneratorSpec,
    policy: DecodingPolicy,
    heads: Mapping[int, TokenExit],
    sources: Array,
    depths: Sequence[Array],
) -> float:
    """Counts rows whose tokens, failed drafts included, left at `depths`, with their heads."""
    size, width = spec.vocabulary.weight.shape
    choice = size * width
    if policy.screen and spec.screen:
        choice = weights_in(spec.screen) + spec.screen.candidates * width
    flat, spec = np.concatenate(depths), spec.up_to(policy.depth)
    total = _decoding(spec, sources, depths, policy.beams) + choice * len(flat) * policy.beams
    for stage in policy.stages[:-1]:
        head, reached = heads[stage.depth], np.count_nonzero(flat >= stage.depth)
        left, adapter = np.count_nonzero(flat == stage.depth), weights_in((head.up, head.features))
        lazy = policy.measure != "softmax" if policy.joined else stage.depth in policy.adapters
        total += adapter * (left if lazy else reached)
        if policy.measure == "classifier":
            total += reached * weights_in((head.judge, head.verdict))
        if policy.measure == "softmax":
            total += np.count_nonzero(flat > stage.depth) * choice
    return 2 * float(total)


def _decoding(spec: GeneratorSpec, sources: Array, depths: Sequence[Array], beams: int) -> float:
    stepped = spec.encoder is None  # a prompt's last token is a step
    total = sum(layer_flops(spec.encoder or spec.decoder, sources - stepped)) / 2
    for number, layer in enumerate(spec.decoder.layers, 1):
        of_source = weights_in(layer.cross.projections[1]) if layer.cross else 0
        step, keys = weights_in(layer) - of_source, weights_in(layer.attention.projections)
        for source, row in zip(sources.tolist(), depths, strict=True):
            ran = np.flatnonzero(row >= number)
            # A skipped token is projected only if a later one reaches this layer.
            filled = ran[-1] + 1 - len(ran) if len(ran) else 0
            total += beams * (len(ran) * step + _pairs(layer, (source + 1 + ran - stepped).sum()))
            total += filled * keys + source * of_source
    return total


def _pairs(layer: Layer, count: float) -> float:
    """Counts the multiply-adds of attention for that many pairs of a query and a key."""
    return 2 * layer.attention.output.inputs * count


def _layers(spec: EncoderSpec, count: int, lengths: Array) -> float:
    embedding = weights_in(spec.embedding) * float(lengths.sum())
    return embedding + sum(layer_flops(spec, lengths)[:count]) / 2


def _left(spec: EncoderSpec, count: int, lengths: Array) -> Array:
    """Gives the rows' lengths after that many layers."""
    return lengths - sum(x.merge.merged for x in spec.layers[:count] if x.merge)
