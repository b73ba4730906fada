"""Writes a generator's weights and its per-layer graphs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offramp import store
from offramp.export.encoder.checkpoint import source_name
from offramp.export.families import GENERATORS, Mapper
from offramp.export.generation.checkpoint import GeneratorCheckpoint
from offramp.export.sources import commit_of
from offramp.graphs.generation.layout import Choosing
from offramp.graphs.generation.stages import (
    cross_graph,
    encoder_graph,
    stage_graph,
    vocabulary_graph,
    whole_graph,
)
from offramp.graphs.spec import GeneratorSpec
from offramp.graphs.weights import WeightStore
from offramp.runtime.backends.cpu import CpuEngine
from offramp.runtime.bundle.schema import Stage
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.decoding_loop import Decoder
from offramp.runtime.generation.packed.runner import PackedDecoding
from offramp.runtime.generation.prompts import Prompter
from offramp.runtime.generation.schema import Beams, DecodingPolicy, GeneratorInfo, Rules

HEADS = "heads.json"


@dataclass(frozen=True)
class WrittenGenerator:
    """A checkpoint in fp32, as files in a folder."""

    folder: Path
    prompter: Prompter
    mapper: Mapper
    spec: GeneratorSpec
    info: GeneratorInfo
    reference: DecodingPolicy
    by_layer: DecodingPolicy

    def decoder(self, policy: DecodingPolicy, threads: int) -> Decoder:
        runner = PackedDecoding(self.info, policy, lambda x: CpuEngine(self.folder / x, threads))
        return Decoder(self.info, policy, runner)


def write_original(
    source: str, checkpoint: GeneratorCheckpoint, folder: Path, pairs: bool
) -> WrittenGenerator:
    file, tokenizer = checkpoint.tokenization.file, checkpoint.tokenizer.backend_tokenizer
    store.put(folder, file, tokenizer.to_str().encode())
    decoder_only, size = checkpoint.start_token is None, checkpoint.model.config.vocab_size
    prompter = Prompter(
        folder / file, checkpoint.tokenization, checkpoint.prompt, decoder_only, size
    )
    mapper = Mapper(WeightStore(folder, "weights.fp32"), joined=True)
    spec = map_model(checkpoint.model, mapper)
    policies = write_graphs(spec, checkpoint.rules, checkpoint.beams, folder)
    info = describe(source, checkpoint, spec, pairs)
    return WrittenGenerator(folder, prompter, mapper, spec, info, *policies)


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


def describe(
    source: str, checkpoint: GeneratorCheckpoint, spec: GeneratorSpec, pairs: bool
) -> GeneratorInfo:
    return GeneratorInfo(
        source=source_name(source),
        revision=commit_of(source),
        family=checkpoint.model.config.model_type,
        pairs=pairs,
        num_layers=len(spec.decoder.layers),
        kv_heads=spec.decoder.layers[0].attention.kv_heads,
        head_size=spec.decoder.layers[0].attention.head_size,
        vocabulary_size=spec.vocabulary.weight.shape[0],
        positions=checkpoint.positions,
        start_token=checkpoint.start_token,
        max_new_tokens=checkpoint.max_new_tokens,
        tokenization=checkpoint.tokenization,
        prompt=checkpoint.prompt,
        rules=checkpoint.rules,
        ignored=checkpoint.ignored,
        heads=HEADS,
        parity_error=0,
        beams=checkpoint.beams,
    )
