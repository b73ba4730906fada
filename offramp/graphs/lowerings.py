"""The graph writers of each lowering, under one set of names."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from offramp.graphs.encoder import stages
from offramp.graphs.generation import stages as decoder_stages
from offramp.graphs.generation.packed import PackedGenerator
from offramp.graphs.generation.padded import PaddedGenerator
from offramp.graphs.layouts.packed import PackedGraph
from offramp.graphs.layouts.padded import Dialect, PaddedGraph
from offramp.graphs.layouts.qdq import QdqGraph
from offramp.runtime.backends.gpu.shapes import Shapes
from offramp.runtime.bundle.schema import PACKED, QDQ
from offramp.runtime.generation.schema import GeneratorInfo

GraphWriter = Callable[..., bytes]


class EncoderGraphs(NamedTuple):
    layer_graph: GraphWriter
    head_graph: GraphWriter
    classifier_graph: GraphWriter
    exit_stage: GraphWriter
    last_stage: GraphWriter
    gather_graph: GraphWriter


class GeneratorGraphs(NamedTuple):
    encoder_graph: GraphWriter
    cross_graph: GraphWriter
    stage_graph: GraphWriter
    whole_graph: GraphWriter
    vocabulary_graph: GraphWriter
    head_graph: GraphWriter


def stored(precision: str) -> str:
    """The precision of the spec to lower. A graph in 16 bits casts the fp32 weights."""
    return "fp32" if precision in ("fp16", "bf16") else precision


def encoder_graphs(lowering: str, precision: str) -> EncoderGraphs:
    padded = partial(PaddedGraph, dialect=Dialect(precision, lowering == "fused"))
    layout = {PACKED: PackedGraph, QDQ: QdqGraph}.get(lowering, padded)
    writers = (getattr(stages, name) for name in EncoderGraphs._fields)
    return EncoderGraphs(*(partial(write, layout=layout) for write in writers))


def generator_graphs(lowering: str, precision: str, info: GeneratorInfo) -> GeneratorGraphs:
    layout: decoder_stages.NewGenerator = PackedGenerator
    if lowering != PACKED:
        dialect, capacity = Dialect(precision, lowering == "fused"), Shapes.of(info).capacity
        layout = partial(PaddedGenerator, dialect=dialect, capacity=capacity)
    writers = (getattr(decoder_stages, name) for name in GeneratorGraphs._fields)
    return GeneratorGraphs(*(partial(write, layout=layout) for write in writers))
