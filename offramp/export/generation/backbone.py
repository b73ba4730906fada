"""Writes a generator's weights and its per-layer graphs."""

from pathlib import Path
from typing import Any

from offramp import store
from offramp.export.families import GENERATORS, Mapper
from offramp.graphs.generation.layout import Choosing
from offramp.graphs.generation.stages import (
    cross_graph,
    encoder_graph,
    stage_graph,
    vocabulary_graph,
    whole_graph,
)
from offramp.graphs.spec import GeneratorSpec
from offramp.runtime.bundle.schema import Stage
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.schema import Beams, DecodingPolicy, Rules


def map_model(model: Any, mapper: Mapper) -> GeneratorSpec:
    spec = GENERATORS[model.config.model_type].map(model, mapper)
    for stack in filter(None, (spec.encoder, spec.decoder)):
        own = stack.layers[0].attention
        if own.head_size % (multiple := 16 if own.positions and own.positions.cosines else 8):
            raise OfframpError(
                f"unsupported head size {own.head_size}: ONNX Runtime's attention needs a "
                f"multiple of {multiple}"
            )
    return spec


def write_graphs(
    spec: GeneratorSpec, rules: Rules, beams: Beams | None, folder: Path
) -> tuple[DecodingPolicy, DecodingPolicy]:
    """The original twice: as one graph, which is the reference, and as a graph for each layer.

    The second is greedy in any case.
    """
    last, encoder, cross = len(spec.decoder.layers), None, None
    if spec.encoder:
        encoder = store.put(folder, "encoder.fp32.onnx", encoder_graph(spec.encoder))
        cross = store.put(folder, "cross.fp32.onnx", cross_graph(spec.decoder))
    whole = store.put(folder, "whole.fp32.onnx", whole_graph(spec, Choosing(rules, beams=beams)))
    reference = DecodingPolicy(
        precision="fp32",
        encoder_precision="fp32" if spec.encoder else None,
        screen=False,
        encoder=encoder,
        cross=cross,
        stages=(Stage(graph=whole, depth=last, threshold=None),),
        vocabulary=None,
        ragged=True,
        beams=beams.num_beams if beams else 1,
    )
    layers = tuple(
        Stage(
            graph=store.put(folder, f"layer_{n:02}.fp32.onnx", stage_graph(spec, n - 1, n)),
            depth=n,
            threshold=None,
        )
        for n in range(1, last + 1)
    )
    vocabulary = store.put(
        folder, "vocabulary.onnx", vocabulary_graph(spec, Choosing(rules), False)
    )
    by_layer = {"stages": layers, "vocabulary": vocabulary, "beams": 1}
    return reference, reference.model_copy(update=by_layer)
