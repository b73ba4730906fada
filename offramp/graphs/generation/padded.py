"""A generator on a GPU, whose decoder's states are [chunk, rows, width]. It has no screen.

`runtime/backends/gpu/decoder.py` makes these graphs' inputs.
"""

import math

from offramp.graphs.block import embed
from offramp.graphs.generation.layout import Choosing, GeneratorLayout
from offramp.graphs.generation.vocabulary import output_gap, penalized
from offramp.graphs.layouts.padded import Dialect, PaddedGraph
from offramp.graphs.positions import head_bias
from offramp.graphs.spec import Attention, GeneratorSpec, InputEmbedding, Positions
from offramp.runtime.generation.schema import Rules


class PaddedGenerator(GeneratorLayout, PaddedGraph):
    state = "states"

    def __init__(self, name: str, dialect: Dialect, capacity: int) -> None:
        super().__init__(name, dialect)
        self._capacity = capacity  # the tokens that a row's cache holds

    def unless_exited(self, x: str, previous: str) -> str:
        return self.op("Where", self.unsqueeze(self.add_input("live", "bool"), 2), x, previous)

    def embed_new(self, spec: InputEmbedding) -> str:
        return embed(
            self,
            spec,
            lambda: self.add_input("tokens"),
            lambda: self.op("Transpose", self._places()),
        )

    def attend_encoder(self, x: str, spec: Attention) -> str:
        table = spec.positions and spec.positions.head_bias
        bias = head_bias(self, table, self.columns(), self.columns()) if table else None
        query, key, value = self._projected(x, spec)
        return self.attention(query, key, value, spec, bias)

    def attend_cached(self, number: int, x: str, spec: Attention) -> str:
        size, positions = spec.head_size, spec.positions or Positions()
        parts = zip(self._projected(x, spec), spec.widths, strict=True)
        query, key, value = (self.split_heads(part, n // size, size, 1) for part, n in parts)
        query, key = self.norm(query, spec.query_norm), self.norm(key, spec.key_norm)
        if positions.cosines and positions.sines:
            angles = self.like(key, positions.cosines), self.like(key, positions.sines)
            query, key = (
                self.op("RotaryEmbedding", x, *angles, self._places()) for x in (query, key)
            )
        key = self._cached(f"key_{number}", key, spec)
        value = self._cached(f"value_{number}", value, spec)
        cached, places, bias = self.add_input("slots"), self.cast(self._places(), "int32"), None
        if positions.head_bias:  # in an encoder-decoder, all rows are at one position
            first = self.op("Gather", places, self.constant(0))
            bias = head_bias(self, positions.head_bias, cached, first)
        # Heads that share a key become further queries of one head, so no key is copied for each.
        if (group := spec.num_heads // spec.kv_heads) > 1:
            query = self.op("Reshape", query, self.constant([0, spec.kv_heads, -1, size]))
            places = self.op("Concat", *[places] * group, axis=1)
        visible = self.op("LessOrEqual", cached, self.unsqueeze(places, 1, 3))
        context = self.attend_heads(query, key, value, spec.scale, visible, bias)
        if group > 1:
            context = self.op("Reshape", context, self.constant([0, spec.num_heads, -1, size]))
        return self.merge_heads(context, spec.output.inputs, 1)

    def attend_source(self, number: int, x: str, spec: Attention) -> str:
        query = self.split_heads(
            self.linear(x, spec.projections[0]), spec.num_heads, spec.head_size, 1
        )
        key, value = (
            self.add_input(f"source_{name}_{number}", self.dtype, spec.kv_heads, spec.head_size)
            for name in ("key", "value")
        )
        context = self.attend_heads(query, key, value, spec.scale, self.key_mask())
        return self.merge_heads(context, spec.output.inputs, 1)

    def output_source(self, name: str, x: str, spec: Attention) -> None:
        shape = spec.kv_heads, spec.head_size
        self.add_output(name, self.split_heads(x, *shape), *shape)

    def newest(self, x: str, width: int) -> str:
        flat = self.op("Reshape", x, self.constant([-1, width]))
        return self.op("Gather", flat, self.add_input("newest"))

    def head_input(self, width: int) -> str:
        return self.newest(self.add_input(self.state, "float32", width), width)

    def cosine(self, a: str, b: str) -> str:
        ab, aa, bb = (self._sum(self.op("Mul", *pair)) for pair in ((a, b), (a, a), (b, b)))
        return self.op("Div", ab, self.op("Mul", self.op("Sqrt", aa), self.op("Sqrt", bb)))

    def choose(self, features: str, spec: GeneratorSpec, how: Choosing, gap: bool) -> None:
        assert how == Choosing(how.rules)  # no screen and no beams
        narrow, words = self.downcast(features), spec.vocabulary
        scores = self.upcast(self.op("Gemm", narrow, self.like(narrow, words.weight), transB=1))
        if words.bias is not None:
            scores = self.op("Add", scores, self.weight(words.bias))
        scores = _ruled(self, scores, how.rules, words.weight.shape[0])
        token = self.op("ArgMax", scores, axis=1)
        self.add_output("token", self.op("Reshape", token, self.constant([-1])))
        # A GPU's maximum may pass over NaN. This is 0 where the features are finite, and else NaN.
        total = self._sum(self.upcast(narrow))
        best = self.op("ReduceMax", scores, self.constant([1]), keepdims=0)
        self.add_output("score", self.op("Add", best, self.op("Sub", total, total)))
        if gap:
            output_gap(self, scores)

    def _places(self) -> str:
        """Gives each token's position [rows, chunk], which is also its place in the cache."""
        return self.add_input("positions", "int64")

    def _projected(self, x: str, spec: Attention) -> list[str]:
        joined = self.linear(x, spec.projections[0])
        return self.ops("Split", joined, self.constant(spec.widths), outputs=3, axis=2)

    def _cached(self, name: str, new: str, spec: Attention) -> str:
        """Writes into the cache in place, and gives its first `span` tokens."""
        # TensorRT writes in place only where the cache's size is fixed.
        span = "span" if self.fused else self._capacity
        shape = "rows", spec.kv_heads, span, spec.head_size
        old, starts = self.input(name, self.dtype, shape), self.add_input("starts", "int64")
        cache = self.op("TensorScatter", old, new, starts)
        self.output(f"next_{name}", cache, shape, self.dtype)
        if self.fused:
            return cache
        end = self.op("Shape", self.add_input("slots"))
        return self.op("Slice", cache, self.constant([0]), end, self.constant([2]))

    def _sum(self, x: str) -> str:
        return self.op("ReduceSum", x, self.constant([1]), keepdims=0)


def _ruled(g: PaddedGraph, scores: str, rules: Rules, size: int) -> str:
    """The rules come as `rules.lists`, whose spare places name a column that is added here."""
    if not (rules.penalizes or rules.bans):
        return scores

    def at(x: str, tokens: str) -> str:
        return g.op("GatherElements", x, tokens, axis=1)

    def with_values(x: str, tokens: str, values: str) -> str:
        return g.op("ScatterElements", x, tokens, values, axis=1)

    x = g.op("Concat", scores, g.op("Gather", scores, g.constant([0]), axis=1), axis=1)
    if rules.penalizes:
        repeated, penalty = g.add_input("repeated"), g.like(x, rules.repetition_penalty)
        x = with_values(x, repeated, penalized(g, at(x, repeated), penalty))
    if rules.bans:
        zero, never = g.like(x, 0.0), g.like(x, -math.inf)
        banned, forced = g.add_input("banned"), g.unsqueeze(g.add_input("forced"), 1)
        others = g.op("Where", g.op("Equal", forced, g.like(forced, size)), zero, never)
        allowed = with_values(g.op("Add", x, others), banned, g.op("Add", at(x, banned), never))
        x = with_values(allowed, forced, at(x, forced))
    return g.op("Slice", x, g.constant([0]), g.constant([size]), g.constant([1]))
