"""Writes a model's weights, specs and per-layer graphs, and opens those graphs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from offramp import store
from offramp.export.encoder.int8 import fit_int8, passing_engine
from offramp.export.families import FAMILIES, Mapper
from offramp.graphs.encoder.stages import classifier_graph, last_stage, layer_graph
from offramp.graphs.spec import EncoderSpec
from offramp.graphs.weights import WeightStore
from offramp.runtime.backends.cpu import CpuEngine
from offramp.runtime.backends.engine import Engine
from offramp.runtime.bundle.schema import Policy, Stage
from offramp.runtime.encoder.exit_loop import Chain
from offramp.runtime.encoder.packed import PackedRunner
from offramp.runtime.inputs.tokenizer import Tokens


@dataclass(frozen=True)
class Backbone:
    folder: Path
    specs: dict[str, EncoderSpec]  # by precision
    spec_files: dict[str, str]
    threads: int

    @property
    def spec(self) -> EncoderSpec:
        return self.specs["fp32"]

    def with_int8(self, sample: Iterable[Tokens]) -> "Backbone":
        spec = fit_int8(self.spec, self.folder, sample, self.threads)
        files = self.spec_files | _write(self.folder, "int8", spec)
        return replace(self, specs=self.specs | {"int8": spec}, spec_files=files)

    def layer(self, depth: int, precision: str) -> Engine:
        return self._open(layer_name(depth, precision))

    def stages(self, precision: str) -> list[Engine]:
        return self.stages_of(self.specs[precision])

    def stages_of(self, spec: EncoderSpec) -> list[Engine]:
        """An engine for each layer. The last ends in the classifier."""
        count = len(spec.layers)
        graphs = [*(layer_graph(spec, n) for n in range(1, count)), last_stage(spec, count - 1)]
        return list(map(self.engine, graphs))

    def engine(self, graph: bytes) -> Engine:
        """Opens a graph that the bundle does not keep."""
        return passing_engine(self.folder, graph, self.threads)

    def classifier(self) -> Engine:
        return self._open(head_name(len(self.spec.layers)))

    def policy(self, precision: str) -> Policy:
        """Gives a policy with all layers in one graph. In fp32, this is the reference."""
        stage = Stage(graph=_whole_name(precision), depth=len(self.spec.layers), threshold=None)
        return Policy(precision=precision, measure=None, stages=(stage,))

    def whole(self, precision: str) -> Chain:
        policy = self.policy(precision)
        return Chain(policy, PackedRunner(self.folder, policy, self.threads))

    def _open(self, name: str) -> Engine:
        return CpuEngine(self.folder / name, self.threads)


def write_backbone(
    model: Any,
    folder: Path,
    threads: int,
    processor: Any = None,
    max_length: int = 0,
    opening: Sequence[int] = (),
    begin_alike: bool = False,
) -> Backbone:
    """`opening` is as in `Mapper`. With `begin_alike`, an input's rows open with one text."""
    mapper = Mapper(WeightStore(folder, "weights.fp32"), processor, max_length, opening=opening)
    fp32 = FAMILIES[model.config.model_type](model, mapper)
    if begin_alike and all(layer.attention.causal for layer in fp32.layers):
        fp32 = fp32.model_copy(update={"shares_prefixes": True})
    store.put(folder, head_name(len(fp32.layers)), classifier_graph(fp32))
    return Backbone(folder, {"fp32": fp32}, _write(folder, "fp32", fp32), threads)


def _write(folder: Path, precision: str, spec: EncoderSpec) -> dict[str, str]:
    store.put(folder, _whole_name(precision), last_stage(spec, 0))
    for depth in range(1, len(spec.layers) + 1):
        store.put(folder, layer_name(depth, precision), layer_graph(spec, depth))
    return {precision: store.put(folder, f"spec.{precision}.json", spec)}


def head_name(depth: int) -> str:
    return f"head_{depth:02}.onnx"


def layer_name(depth: int, precision: str) -> str:
    return f"layer_{depth:02}.{precision}.onnx"


def _whole_name(precision: str) -> str:
    return f"whole.{precision}.onnx"
