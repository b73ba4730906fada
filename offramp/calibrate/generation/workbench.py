"""Builds any configuration of a generator as real engines, and decodes with it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any
from weakref import WeakValueDictionary

from offramp import store
from offramp.calibrate.generation.losses import texts_of
from offramp.calibrate.settings import Settings
from offramp.graphs.generation.source import cross_graph, encoder_graph
from offramp.graphs.generation.spec import Exits, GeneratorSpec
from offramp.graphs.generation.stages import stage_graph, vocabulary_graph, whole_graph
from offramp.progress import bar
from offramp.runtime.bundle import GeneratorBundle
from offramp.runtime.engine import BACKENDS, Array, Binding, Engine
from offramp.runtime.generation.loop import Decoded, Decoder
from offramp.runtime.generation.prompts import Prompter
from offramp.runtime.generation.schema import DecodingPolicy
from offramp.runtime.generation.writer import prompter_of
from offramp.runtime.model import thread_count
from offramp.runtime.schema import Stage
from offramp.runtime.tokenizer import Tokens

BATCH_SIZE = 32
REMEMBERED_BYTES = 1 << 30


@dataclass(frozen=True)
class Candidate:
    precision: str = "fp32"
    encoder_precision: str = "fp32"
    screen: bool = False
    exits: tuple[int, ...] = ()
    measure: str | None = None
    threshold: float | None = None
    decay: float | None = None

    @property
    def without_exits(self) -> "Candidate":
        return Candidate(self.precision, self.encoder_precision, self.screen)

    @property
    def precision_only(self) -> "Candidate":
        return replace(self.without_exits, screen=False)

    def __str__(self) -> str:
        parts = [self.precision]
        parts += [f"{self.encoder_precision} encoder"] * (self.encoder_precision != "fp32")
        parts += ["screen"] * self.screen
        if self.exits:
            decay = "" if self.decay is None else " with decay"
            parts += [f"{self.measure} above {self.threshold:g}{decay} at {list(self.exits)}"]
        return ", ".join(parts)


REFERENCE = Candidate()


class Workbench:
    def __init__(self, bundle: GeneratorBundle, settings: Settings) -> None:
        self.bundle, self.settings, self.info = bundle, settings, bundle.info
        self.threads = thread_count(settings.threads)
        self.prompter: Prompter = prompter_of(bundle)
        self.specs = {k: bundle.read(n, GeneratorSpec) for k, n in bundle.manifest.specs.items()}
        self.heads = bundle.read(self.info.heads, Exits).by_precision
        self._engines: WeakValueDictionary[str, Engine] = WeakValueDictionary()
        self._memories: dict[tuple[str, bytes, bytes], dict[str, Array]] = {}

    def policy(self, candidate: Candidate, measures: Collection[str] = ()) -> DecodingPolicy:
        """Write a candidate's graphs. Its heads also give `measures`."""
        if candidate == REFERENCE:
            return self.bundle.reference
        precision, rules, screen = candidate.precision, self.info.rules, candidate.screen
        # A fine-tuned decoder is only worth its drift where it has exits.
        tuned = self.info.finetuned and bool(candidate.exits)
        spec = self.specs["finetuned." * tuned + precision]

        def put(stem: str, graph: bytes) -> str:
            return store.put(self.bundle.folder, f"{stem}.*.onnx", graph)

        stages = []
        for done, depth in pairwise([0, *candidate.exits, self.info.num_layers]):
            head = self.heads[precision].get(depth)
            if candidate.exits:
                graph = stage_graph(spec, done, depth, head, {candidate.measure or "", *measures})
            else:
                graph = whole_graph(spec, screen, rules)
            file = put(f"stage_{done + 1:02}-{depth:02}.{precision}", graph)
            threshold = candidate.threshold if head else None
            stages.append(Stage(graph=file, depth=depth, threshold=threshold))
        fields: dict[str, Any] = {"stages": tuple(stages), "precision": precision, "screen": screen}
        if candidate.exits:
            graph = vocabulary_graph(spec, screen, rules, candidate.measure == "softmax")
            fields |= {"measure": candidate.measure, "decay": candidate.decay}
            fields["vocabulary"] = put("vocabulary", graph)
        if encoder := self.specs[candidate.encoder_precision].encoder:
            fields["cross"] = put(f"cross.{precision}", cross_graph(spec.decoder))
            if candidate.encoder_precision != "fp32":
                fields["encoder_precision"] = candidate.encoder_precision
                fields["encoder"] = put(
                    f"encoder.{candidate.encoder_precision}", encoder_graph(encoder)
                )
        return self.bundle.reference.model_copy(update=fields)

    def load(self, policy: DecodingPolicy, remember: bool = False) -> Decoder:
        """With `remember`, a batch that this encoder has seen is not encoded again."""

        def open_graph(name: str) -> Engine:
            engine = self._engines.get(name)
            if engine is None:
                engine = BACKENDS[self.settings.backend].open(
                    self.bundle.folder / name, self.threads
                )
                self._engines[name] = engine
            keep = remember and name == policy.encoder
            return _Remembering(engine, name, self._memories) if keep else engine

        return Decoder(self.info, policy, open_graph)

    def decode(
        self, candidate: Candidate, rows: Sequence[Tokens], step: str, batch_size: int = BATCH_SIZE
    ) -> list[Decoded]:
        decoder = self.load(self.policy(candidate), remember=True)
        with bar(f"{step}: {candidate}", len(rows)) as progress:
            return decoder.run(rows, batch_size, self.info.max_new_tokens, progress.update)

    def texts(self, decoded: Sequence[Decoded]) -> list[str | None]:
        return texts_of(self.prompter, decoded)


@dataclass
class _Remembering:
    engine: Engine
    name: str
    memories: dict[tuple[str, bytes, bytes], dict[str, Array]]

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        key = (self.name, inputs["input_ids"].tobytes(), inputs["lengths"].tobytes())
        outputs = self.memories.get(key) or self.engine.run(inputs)
        if sum(kept["memory"].nbytes for kept in self.memories.values()) < REMEMBERED_BYTES:
            self.memories[key] = outputs
        return outputs

    def bind(self, fixed: Mapping[str, Array]) -> Binding:
        return self.engine.bind(fixed)
