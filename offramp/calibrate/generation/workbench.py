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
from offramp.data.rows import Row
from offramp.graphs.generation.layout import Choosing
from offramp.graphs.generation.stages import joined_graph
from offramp.graphs.lowerings import generator_graphs, stored
from offramp.graphs.spec import GeneratorSpec, TokenExits
from offramp.progress import Bar
from offramp.runtime.backends.engine import Array, BindableEngine, Binding
from offramp.runtime.backends.hardware import thread_count
from offramp.runtime.backends.table import BACKENDS, CPU, Backend
from offramp.runtime.bundle.files import GeneratorBundle
from offramp.runtime.bundle.schema import PACKED, Stage
from offramp.runtime.generation.decoding_loop import Decoder
from offramp.runtime.generation.pipeline import DecoderPipeline, prompter_of
from offramp.runtime.generation.prompts import Prompter
from offramp.runtime.generation.schema import DecodingPolicy
from offramp.runtime.generation.sequence import Decoded
from offramp.runtime.inputs.tokenizer import Tokens

BATCH_SIZE = 32
REMEMBERED_BYTES = 1 << 30


class GeneratorWorkbench:
    def __init__(self, bundle: GeneratorBundle, settings: Settings) -> None:
        self.bundle, self.settings, self.info = bundle, settings, bundle.info
        self.backend, self.threads = BACKENDS[settings.backend], thread_count(settings.threads)
        self.reference = bundle.reference_for(settings.backend, self.backend.lowering)
        self.prompter: Prompter = prompter_of(bundle)
        self.specs = {k: bundle.read(n, GeneratorSpec) for k, n in bundle.manifest.specs.items()}
        self.heads = bundle.read(self.info.heads, TokenExits).by_precision
        self._engines: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._memories: dict[tuple[str, bytes, bytes], dict[str, Array]] = {}

    def policy(
        self, plan: Plan, measures: Collection[str] = (), layered: bool = False
    ) -> DecodingPolicy:
        """Writes a plan's graphs, one a layer if `layered`.

        With `measures`, each stage is a graph of its own, whose head outputs those too.
        """
        if plan == ORIGINAL and not layered:
            return self.reference
        with self.bundle.using_specs():
            return self._written(plan, measures, layered)

    def is_greedy(self, plan: Plan) -> bool:
        return bool(plan.value("beams", self.info.num_beams) == 1)

    def _written(self, plan: Plan, measures: Collection[str], layered: bool) -> DecodingPolicy:
        """The settings fill in the policy first, and its fields then say which graphs it needs."""
        info, precision, lowering = self.info, plan.precision, self.backend.lowering
        fields: dict[str, Any] = {"precision": precision, "ragged": lowering == PACKED}
        policy = plan.stored_in(self.reference.model_copy(update=fields), self)
        spec, graphs = self._spec(plan, precision), generator_graphs(lowering, precision, info)
        search = info.beams and info.beams.model_copy(update={"num_beams": policy.beams})
        how = Choosing(info.rules, policy.screen, search if policy.beams > 1 else None)
        heads = {depth: self.heads[stored(precision)][depth] for depth in plan.depths}
        cuts, whole = range(1, policy.depth) if layered else plan.depths, None
        fields = self._source_graphs(plan, policy.encoder_precision)
        if cuts or layered:
            fields |= {"measure": plan.measure, "decay": plan.decay}
        if not (cuts or layered):
            whole = graphs.whole_graph(spec, how)
        elif self.backend.on_host and plan.measure and not (measures or layered):
            whole = joined_graph(spec, heads, plan.measure, how)
        else:
            graph = graphs.vocabulary_graph(spec, how, plan.measure == "softmax")
            fields["vocabulary"] = self._put("vocabulary", graph)
        stages, wanted = [], {plan.measure or "", *measures}
        for done, depth in pairwise([0, *cuts, policy.depth]):
            graph = whole or graphs.stage_graph(spec, done, depth, heads.get(depth), wanted)
            first, last = (1, policy.depth) if whole else (done + 1, depth)
            file = self._put(f"stage_{first:02}-{last:02}.{precision}", graph)
            stages.append(Stage(graph=file, depth=depth, threshold=plan.thresholds.get(depth)))
        return policy.model_copy(update=fields | {"stages": tuple(stages)})

    def _source_graphs(self, plan: Plan, of_encoder: str | None) -> dict[str, Any]:
        """The fields of a policy for an encoder-decoder's work on its input."""
        if of_encoder is None or self.reference.encoder is None:
            return {}
        lowering = self.backend.lowering
        encoder = self.specs[stored(of_encoder)].encoder
        # Cross-attention's keys are made for many tokens at once, as the encoder's states are.
        of_keys = of_encoder if of_encoder == "int8-rows" else plan.precision
        decoder = self._spec(plan, of_keys).decoder
        cross = generator_graphs(lowering, of_keys, self.info).cross_graph(decoder)
        fields = {"cross": self._put(f"cross.{of_keys}", cross)}
        if of_encoder != "fp32":
            graph = generator_graphs(lowering, of_encoder, self.info).encoder_graph(encoder)
            fields["encoder"] = self._put(f"encoder.{of_encoder}", graph)
        return fields

    def _spec(self, plan: Plan, precision: str) -> GeneratorSpec:
        """In a bundle that has a second decoder, the heads were trained on that one."""
        tuned = self.info.finetuned and bool(plan.exits)
        return self.specs["finetuned." * tuned + stored(precision)].up_to(
            plan.value("layers", None)
        )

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

    def encode(self, rows: Sequence[Row]) -> list[Tokens]:
        return [self.prompter.encode(row.input, row.where) for row in rows]

    def original(self, rows: Sequence[Tokens], step: str) -> list[Decoded]:
        """Runs the CPU's reference on any backend, since that is the one that export checked."""
        decoder = self.load(self.bundle.reference, remember=True, backend=CPU)
        with Bar(step, len(rows)) as progress:
            return decoder.run(rows, BATCH_SIZE, self.info.max_new_tokens, progress.update)

    def decode(
        self, plan: Plan, rows: Sequence[Tokens], step: str, batch_size: int = BATCH_SIZE
    ) -> list[Decoded]:
        decoder = self.load(self.policy(plan), remember=True)
        with Bar(f"{step}: {plan}", len(rows)) as progress:
            return decoder.run(rows, batch_size, self.info.max_new_tokens, progress.update)

    def in_each_size(
        self, plan: Plan, rows: Sequence[Tokens], step: str
    ) -> Iterator[list[Decoded]]:
        """Decodes the rows once or, on a GPU, once in each batch bucket."""
        decoder, most = self.load(self.policy(plan), remember=True), self.info.max_new_tokens
        top = self.reference.most_rows or BATCH_SIZE
        sizes = [size for size in self.backend.row_buckets if size <= top] or [BATCH_SIZE]
        with Bar(f"{step}: {plan}", len(sizes) * len(rows)) as progress:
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
