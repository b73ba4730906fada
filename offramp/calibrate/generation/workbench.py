"""Builds any plan for a generator as real engines, and decodes with it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from weakref import WeakValueDictionary

from offramp import store
from offramp.calibrate.generation.losses import texts_of
from offramp.calibrate.plan import ORIGINAL, Plan
from offramp.calibrate.settings import Settings
from offramp.graphs.generation.spec import Exits, GeneratorSpec
from offramp.graphs.generation.vocabulary import Choosing
from offramp.graphs.lowerings import generator_graphs, stored
from offramp.progress import bar
from offramp.runtime.backends import BACKENDS, CPU, Backend
from offramp.runtime.bundle import GeneratorBundle
from offramp.runtime.engine import Array, BindableEngine, Binding
from offramp.runtime.generation.loop import Decoder
from offramp.runtime.generation.pipeline import DecoderPipeline, prompter_of
from offramp.runtime.generation.prompts import Prompter
from offramp.runtime.generation.schema import DecodingPolicy, Drafts, GeneratorInfo
from offramp.runtime.generation.writing import Decoded
from offramp.runtime.loop import NEVER
from offramp.runtime.pipelines import thread_count
from offramp.runtime.schema import PACKED, UNPRUNED, Stage
from offramp.runtime.tokenizer import Tokens

BATCH_SIZE = 32
REMEMBERED_BYTES = 1 << 30


def plan_of(policy: DecodingPolicy, info: GeneratorInfo) -> Plan:
    exits = {stage.depth: stage.threshold for stage in policy.stages if stage.threshold is not None}
    drafts = policy.drafts or Drafts()
    base = Plan(
        policy.precision,
        encoder_precision=policy.encoder_precision or "fp32",
        weights=policy.weights,
        screen=policy.screen,
        beams=policy.beams if policy.beams < info.num_beams else None,
        copied=drafts.copied,
        drafter=None if drafts.confidence is None else (policy.stages[0].depth, drafts.confidence),
    )
    return base if policy.drafts else base.with_exits(exits, policy.measure, policy.decay)


class Workbench:
    def __init__(self, bundle: GeneratorBundle, settings: Settings) -> None:
        self.bundle, self.settings, self.info = bundle, settings, bundle.info
        self.backend, self.threads = BACKENDS[settings.backend], thread_count(settings.threads)
        self.reference = bundle.reference_for(settings.backend, self.backend.lowering)
        self.prompter: Prompter = prompter_of(bundle)
        self.specs = {k: bundle.read(n, GeneratorSpec) for k, n in bundle.manifest.specs.items()}
        self.heads = bundle.read(self.info.heads, Exits).by_precision
        self._engines: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._memories: dict[tuple[str, bytes, bytes], dict[str, Array]] = {}

    def policy(
        self, plan: Plan, measures: Collection[str] = (), layered: bool = False
    ) -> DecodingPolicy:
        """Write a plan's graphs, one a layer if `layered`. Its heads also give `measures`."""
        if plan == ORIGINAL and not layered:
            return self.reference
        with self.bundle.using_specs():
            return self._written(plan, measures, layered)

    def levels(self, precision: str) -> list[str]:
        """The pruned decoders that can run in it."""
        names = (name.partition(".") for name in self.specs if name.startswith("pruned-"))
        return [level for level, _, own in names if own == precision]

    def is_greedy(self, plan: Plan) -> bool:
        return (plan.beams or self.info.num_beams) == 1

    def _written(self, plan: Plan, measures: Collection[str], layered: bool) -> DecodingPolicy:
        info, precision, beams = self.info, plan.precision, plan.beams or self.info.num_beams
        spec = self._spec(plan, precision)
        graphs = generator_graphs(self.backend.lowering, precision, info)
        search = info.beams.model_copy(update={"num_beams": beams}) if info.beams else None
        how = Choosing(info.rules, plan.screen, search if beams > 1 else None)
        heads = (plan.drafter[0],) if plan.drafter else plan.depths
        wanted = {"classifier" if plan.drafter else plan.measure or "", *measures}

        stages, cuts = [], range(1, info.num_layers) if layered else heads
        for done, depth in pairwise([0, *cuts, info.num_layers]):
            head = self.heads[stored(precision)][depth] if depth in heads else None
            if cuts or layered:
                graph = graphs.stage_graph(spec, done, depth, head, wanted if head else ())
            else:
                graph = graphs.whole_graph(spec, how)
            file = self._put(f"stage_{done + 1:02}-{depth:02}.{precision}", graph)
            threshold = NEVER if plan.drafter and head else plan.thresholds.get(depth)
            stages.append(Stage(graph=file, depth=depth, threshold=threshold))
        fields: dict[str, Any] = {"stages": tuple(stages), "precision": precision, "beams": beams}
        fields |= {
            "weights": plan.weights,
            "screen": plan.screen,
            "ragged": self.backend.lowering == PACKED,
        }
        if cuts or layered:
            graph = graphs.vocabulary_graph(spec, how, plan.measure == "softmax")
            fields |= {"measure": plan.measure, "decay": plan.decay}
            fields["vocabulary"] = self._put("vocabulary", graph)
        if plan != plan.without_drafts:
            confidence = plan.drafter[1] if plan.drafter else None
            fields["drafts"] = Drafts(copied=plan.copied, confidence=confidence)
        return self.reference.model_copy(update=fields | self._source_graphs(plan))

    def _source_graphs(self, plan: Plan) -> dict[str, str]:
        """The fields of a policy for an encoder-decoder's work on its input."""
        lowering, of_encoder = self.backend.lowering, plan.encoder_precision
        if (encoder := self.specs[stored(of_encoder)].encoder) is None:
            return {}
        # Cross-attention's keys are made for many tokens at once, as the encoder's states are.
        of_keys = of_encoder if of_encoder == "int8-rows" else plan.precision
        decoder = self._spec(plan, of_keys).decoder
        cross = generator_graphs(lowering, of_keys, self.info).cross_graph(decoder)
        fields = {"cross": self._put(f"cross.{of_keys}", cross)}
        if of_encoder != "fp32":
            graph = generator_graphs(lowering, of_encoder, self.info).encoder_graph(encoder)
            fields["encoder"] = self._put(f"encoder.{of_encoder}", graph)
            fields["encoder_precision"] = of_encoder
        return fields

    def _spec(self, plan: Plan, precision: str) -> GeneratorSpec:
        """A fine-tuned decoder is only worth its drift where its heads are read."""
        if plan.weights != UNPRUNED:
            return self.specs[f"{plan.weights}.{precision}"]
        tuned = self.info.finetuned and bool(plan.exits or plan.drafter)
        return self.specs["finetuned." * tuned + stored(precision)]

    def _put(self, stem: str, graph: bytes) -> str:
        return store.put(self.bundle.folder, f"{stem}.*.onnx", graph)

    def load(
        self, policy: DecodingPolicy, remember: bool = False, backend: Backend | None = None
    ) -> Decoder:
        """With `remember`, a batch that this encoder has seen on the CPU is not encoded again."""
        backend = backend or self.backend

        def open_graph(name: str) -> Any:
            engine = self._engines.get(name)
            if engine is None:
                engine = self._engines[name] = backend.open(self.bundle, policy, self.threads, name)
            keep = remember and name == policy.encoder and backend.on_host
            return _Remembering(engine, name, self._memories) if keep else engine

        return backend.decoder_of(self.bundle, policy, open_graph)

    def pipeline(self, policy: DecodingPolicy) -> DecoderPipeline:
        return DecoderPipeline(self.prompter, self.load(policy))

    def original(self, rows: Sequence[Tokens], step: str) -> list[Decoded]:
        """Always from the CPU's reference, which is the one that export checked."""
        decoder = self.load(self.bundle.reference, remember=True, backend=CPU)
        with bar(step, len(rows)) as progress:
            return decoder.run(rows, BATCH_SIZE, self.info.max_new_tokens, progress.update)

    def decode(
        self, plan: Plan, rows: Sequence[Tokens], step: str, batch_size: int = BATCH_SIZE
    ) -> list[Decoded]:
        decoder = self.load(self.policy(plan), remember=True)
        with bar(f"{step}: {plan}", len(rows)) as progress:
            return decoder.run(rows, batch_size, self.info.max_new_tokens, progress.update)

    def in_each_size(
        self, plan: Plan, rows: Sequence[Tokens], step: str
    ) -> Iterator[list[Decoded]]:
        """Decodes the rows once or, on a GPU, once in each batch bucket."""
        decoder, most = self.load(self.policy(plan), remember=True), self.info.max_new_tokens
        top = self.reference.most_rows or BATCH_SIZE
        sizes = [size for size in self.backend.row_buckets if size <= top] or [BATCH_SIZE]
        with bar(f"{step}: {plan}", len(sizes) * len(rows)) as progress:
            for size in sizes:
                yield decoder.run(rows, size, most, progress.update, least_rows=size)

    def texts(self, decoded: Sequence[Decoded]) -> list[str | None]:
        return texts_of(self.prompter, decoded)


@dataclass
class _Remembering:
    engine: BindableEngine
    name: str
    memories: dict[tuple[str, bytes, bytes], dict[str, Array]]

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        key = (self.name, inputs["input_ids"].tobytes(), inputs["lengths"].tobytes())
        outputs = self.memories.get(key) or self.engine.run(inputs)
        if sum(kept["memory"].nbytes for kept in self.memories.values()) < REMEMBERED_BYTES:
            self.memories[key] = outputs
        return outputs

    def bind(self) -> Binding:
        return self.engine.bind()
