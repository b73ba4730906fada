"""Operations in matrix products, two per multiply-add, whatever the precision."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import BaseModel

from offramp.graphs.generation.spec import Block, Dense, Exit, GeneratorSpec, Stack
from offramp.runtime.engine import Array
from offramp.runtime.generation.schema import DecodingPolicy


def original_flops(spec: GeneratorSpec, sources: Array, outputs: Array, beams: int = 1) -> float:
    """The checkpoint with a cache, on rows with these numbers of input and output tokens.

    Each beam is taken to be as long as the one that wins.
    """
    every = [np.full(count, len(spec.decoder.blocks)) for count in outputs]
    vocabulary = math.prod(spec.vocabulary.weight.shape)
    return 2 * (_layers(spec, sources, every, beams) + vocabulary * float(beams * outputs.sum()))


def served_flops(
    spec: GeneratorSpec,
    policy: DecodingPolicy,
    heads: Mapping[int, Exit],
    sources: Array,
    depths: Sequence[Array],
) -> float:
    """Rows whose tokens, failed drafts included, left at `depths`, with the heads on their way."""
    size, width = spec.vocabulary.weight.shape
    choice = size * width
    if policy.screen and spec.screen:
        choice = _size(spec.screen) + spec.screen.candidates * width
    flat = np.concatenate(depths)
    total = _layers(spec, sources, depths, policy.beams) + choice * len(flat) * policy.beams
    for stage in policy.stages[:-1]:
        head, reached = heads[stage.depth], np.count_nonzero(flat >= stage.depth)
        total += reached * (_size(head.up) + _size(head.features))
        if policy.measure == "classifier":
            total += reached * (_size(head.judge) + _size(head.verdict))
        if policy.measure == "softmax":
            total += np.count_nonzero(flat > stage.depth) * choice
    return 2 * float(total)


def _layers(spec: GeneratorSpec, sources: Array, depths: Sequence[Array], beams: int) -> float:
    decoder, total = spec.decoder, 0.0
    reading = spec.encoder or decoder
    for source, row in zip(sources.tolist(), depths, strict=True):
        read = source if spec.encoder else source - 1  # the prompt's last token is a step
        pairs = read * read if spec.encoder else read * (read + 1) / 2
        total += sum(read * _size(block) + pairs * _attention(reading) for block in reading.blocks)
        visible = source + 1 + np.arange(len(row)) - (spec.encoder is None)
        for number, block in enumerate(decoder.blocks, 1):
            ran = np.flatnonzero(row >= number)
            # A skipped token is projected only if a later one reaches this layer.
            filled = ran[-1] + 1 - len(ran) if len(ran) else 0
            total += beams * len(ran) * _step(block) + filled * _size(
                block.attention.query_key_value
            )
            total += beams * visible[ran].sum() * _attention(decoder)
            total += source * _size(block.cross.key_value) if block.cross else 0
    return total


def _step(block: Block) -> int:
    return _size(block) - (_size(block.cross.key_value) if block.cross else 0)


def _attention(stack: Stack) -> int:
    """For one query and one key."""
    return 2 * stack.num_heads * stack.head_size


def _size(part: BaseModel) -> int:
    """Weights in all of a part's linear maps."""
    if isinstance(part, Dense):
        return part.inputs * part.outputs
    return sum(_size(value) for _, value in part if isinstance(value, BaseModel))
