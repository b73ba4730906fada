"""A BERT-like classifier with seeded random weights, as a bundle. It needs no torch."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.special import erf, softmax
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from offramp import store
from offramp.calibrate.gpu_graphs import with_references
from offramp.data.ledger import Ledger
from offramp.graphs.encoder.stages import last_stage
from offramp.graphs.spec import (
    Attention,
    EncoderSpec,
    ExitHead,
    ExitHeads,
    InputEmbedding,
    Layer,
    Linear,
    Mlp,
    Norm,
    Weight,
    with_maps,
)
from offramp.graphs.weights import WeightStore, read_weight
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.files import Bundle
from offramp.runtime.bundle.schema import ModelInfo, Policy, Stage, Tokenization

HEAD_SIZE, EXIT_WIDTH, POOLS = 64, 64, 4
LABELS = ("a", "b", "c")
INT8_LEVELS = 63  # 7 bits, which no CPU's kernels saturate on


def random_bundle(
    root: Path, width: int, layers: Sequence[tuple[int, int]], words: int, length: int
) -> Bundle:
    """Each of `layers` is its attention heads and its neurons. The tokenizer knows no word."""
    (folder := root / "model").mkdir()
    draw = _Draw(WeightStore(folder, "weights.fp32"), width)
    embedding = InputEmbedding(
        words=draw.weight(words, width),
        positions=draw.weight(length, width),
        types=None,
        padding_id=None,
        norm=draw.norm(),
        projection=None,
    )
    spec = EncoderSpec(
        embedding=embedding,
        layers=tuple(draw.layer(*each) for each in layers),
        classifier=draw.linear(width, len(LABELS)),
    )
    heads = ExitHeads(heads=dict.fromkeys(range(1, len(layers)), draw.head()), measure="softmax")
    words_file = Tokenizer(WordLevel({"a": 0}, "a")).to_str().encode()
    info = ModelInfo(
        source="random",
        family="bert",
        task="classification",
        labels=LABELS,
        activation="softmax",
        pairs=False,
        margin=None,
        num_layers=len(layers),
        tokenization=Tokenization(
            file=store.put(folder, "tokenizer.json", words_file),
            max_length=length,
            truncation_side="right",
            token_types=False,
            split_special_tokens=False,
        ),
        heads=store.put(folder, "heads.json", heads),
        parity_error=0,
    )
    whole = store.put(folder, "whole.fp32.onnx", last_stage(spec, 0))
    stage = Stage(graph=whole, depth=len(layers), threshold=None)
    specs = {
        precision: store.put(folder, f"spec.{precision}.json", each)
        for precision, each in (("fp32", spec), ("int8", _rounded(spec, folder)))
    }
    reference = Policy(precision="fp32", measure=None, stages=(stage,))
    made = Bundle(root, store.commit_export(folder, info, reference, Ledger(), specs))
    return Bundle(root, with_references(made).manifest)


def expected_logits(bundle: Bundle, ids: Sequence[int]) -> Array:
    """Computes one row's logits with NumPy in double precision, and with no graph."""
    spec = bundle.read(bundle.manifest.specs["fp32"], EncoderSpec)

    def read(weight: Weight | None) -> Array:
        return read_weight(bundle.folder, weight).astype(float)

    def linear(x: Array, by: Linear) -> Array:
        return np.asarray(x @ read(by.weight) + read(by.bias))

    def norm(x: Array, by: Norm | None) -> Array:
        assert by is not None
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + by.epsilon)
        return np.asarray(x * read(by.weight) + read(by.bias))

    table = spec.embedding
    x = norm(read(table.words)[list(ids)] + read(table.positions)[: len(ids)], table.norm)
    for layer in spec.layers:
        own = layer.attention
        query, key, value = (
            linear(x, each).reshape(len(x), -1, HEAD_SIZE).swapaxes(0, 1)
            for each in own.projections
        )
        context = softmax(query @ key.swapaxes(1, 2) * own.scale, axis=2) @ value
        attended = linear(context.swapaxes(0, 1).reshape(len(x), -1), own.output)
        x = norm(x + attended, layer.attention_norm)
        inner = linear(x, layer.mlp.up)
        x = norm(x + linear(inner * (1 + erf(inner / 2**0.5)) / 2, layer.mlp.down), layer.mlp_norm)
    assert isinstance(spec.classifier, Linear)
    return linear(x[0], spec.classifier)


class _Draw:
    """Parts whose outputs are about as large as their inputs."""

    def __init__(self, weights: WeightStore, width: int) -> None:
        self._weights, self._width, self._rng = weights, width, np.random.default_rng(0)

    def weight(self, *shape: int, spread: float = 1.0, mean: float = 0.0) -> Weight:
        return self._weights.add(self._rng.standard_normal(shape, np.float32) * spread + mean)

    def linear(self, inputs: int, outputs: int) -> Linear:
        weight = self.weight(inputs, outputs, spread=inputs**-0.5)
        return Linear(weight=weight, bias=self.weight(outputs, spread=0.1))

    def norm(self) -> Norm:
        weight, bias = (self.weight(self._width, spread=0.1, mean=mean) for mean in (1, 0))
        return Norm(weight=weight, bias=bias, epsilon=1e-5)

    def layer(self, heads: int, neurons: int) -> Layer:
        width, inner = self._width, heads * HEAD_SIZE
        projections = tuple(self.linear(width, inner) for _ in range(3))
        output, up = self.linear(inner, width), self.linear(width, neurons)
        return Layer(
            attention=Attention(projections=projections, output=output, num_heads=heads),
            attention_norm=self.norm(),
            mlp=Mlp(up=up, activation="gelu", down=self.linear(neurons, width)),
            mlp_norm=self.norm(),
        )

    def head(self) -> ExitHead:
        return ExitHead(
            tokens=self.linear(self._width, EXIT_WIDTH),
            pooling=self.weight(EXIT_WIDTH, POOLS, spread=0.3),
            context=tuple(self.linear(3 * EXIT_WIDTH, EXIT_WIDTH) for _ in range(2)),
            pooled=self.linear(2 * EXIT_WIDTH, EXIT_WIDTH),
            first=self.linear(self._width, EXIT_WIDTH),
            output=self.linear(EXIT_WIDTH, len(LABELS)),
            meta=None,
            temperature=1.0,
        )


def _rounded(spec: EncoderSpec, folder: Path) -> EncoderSpec:
    weights = WeightStore(folder, "weights.int8")

    def rounded(each: Linear) -> Linear:
        exact = read_weight(folder, each.weight)
        scale = np.abs(exact).max(0) / INT8_LEVELS
        levels = weights.add(np.rint(exact / scale).astype(np.int8))
        return Linear(weight=levels, bias=each.bias, scale=weights.add(scale))

    return with_maps(spec, rounded)
