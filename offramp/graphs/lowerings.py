"""The graph writers of each lowering, under one set of names."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from offramp.graphs import stages
from offramp.graphs.generation import source
from offramp.graphs.generation import stages as decoder_stages
from offramp.graphs.generation.padded import generator
from offramp.graphs.generation.padded import source as padded_source
from offramp.graphs.layouts.packed import PackedGraph
from offramp.graphs.layouts.padded import Dialect, PaddedGraph
from offramp.graphs.layouts.qdq import QdqGraph
from offramp.runtime.generation.schema import GeneratorInfo
from offramp.runtime.gpu.shapes import Shapes
from offramp.runtime.schema import PACKED, QDQ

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
    if lowering == PACKED:
        return GeneratorGraphs(
            source.encoder_graph,
            source.cross_graph,
            decoder_stages.stage_graph,
            decoder_stages.whole_graph,
            decoder_stages.vocabulary_graph,
            decoder_stages.head_graph,
        )
    dialect, capacity = Dialect(precision, lowering == "fused"), Shapes.of(info, None).capacity
    return GeneratorGraphs(
        partial(padded_source.encoder_graph, dialect),
        partial(padded_source.cross_graph, dialect),
        partial(generator.stage_graph, dialect, capacity),
        partial(generator.whole_graph, dialect, capacity),
        partial(generator.vocabulary_graph, dialect),
        partial(generator.head_graph, dialect),
    )
