"""The CPU's layout: all rows' tokens end to end, as [tokens, ...], with each row's `lengths`.

Values are padded only to mix tokens, as attention does, so padding costs no linear map. They are
all in fp32, and the operators are the ones that ONNX Runtime runs fastest on a CPU.
"""

from collections.abc import Sequence

from offramp.graphs.builder import CONTRIB, Shape
from offramp.graphs.layouts.base import Layout
from offramp.graphs.ops import ACTIVATIONS, block_product, int8_product, stepped_product
from offramp.graphs.spec import Attention, Linear, Norm, Weight


class PackedGraph(Layout):
    dtype, index_dtype = "float32", "int64"
    many_tokens = True  # in each run, so a pass over them costs more than a node does
    fuses_bias = True  # an activation's kernel adds the bias, where it can
    # While prefixes are shared: the token at each of [rows, length], and each token's flat place.
    _shared: tuple[str, str] | None = None

    def shape_of(self, name: str, sizes: Sequence[int]) -> Shape:
        return [
            "rows" if name in ("lengths", "next_lengths", "logits", "confidence") else "tokens",
            *sizes,
        ]

    def columns(self) -> str:
        return self.op("Range", self.constant(0), self._longest(), self.constant(1))

    def mask(self) -> str:
        return self.op("Less", self.columns(), self.column(self.lengths()))

    def positions(self, limit: int) -> str:
        return self.op("Mod", self._padded_places(), self._longest())

    def token_ones(self) -> str:
        return self.constant(1)

    def pad(self, x: str) -> str:
        """A row is padded with its own first token, so no value ever crosses between rows."""
        if self._shared:
            return self.op("Gather", x, self._shared[0])
        within = self.op("Where", self.mask(), self.columns(), self.constant(0))
        return self.op("Gather", x, self.op("Add", self.column(self._starts()), within))

    def unpad(self, x: str, *trailing: int) -> str:
        flat = self.op("Reshape", x, self.constant([-1, *trailing]))
        return self.op("Gather", flat, self._shared[1] if self._shared else self._padded_places())

    def share_prefixes(self, x: str, width: int) -> str:
        """Drops each token whose state, like all before it, is also that of the row above.

        Under a causal mask the two would stay equal. The tokens that are kept lie column by
        column, so the last one before a dropped token is the one that stands for it.
        """
        padded, mask, flat = self.pad(x), self.mask(), self.constant([-1])
        zero, one = self.constant(0), self.constant(1)
        numbers = self.op("CumSum", self.op("Sign", self.lengths()), zero, exclusive=1)
        above = self.op("Max", self.op("Sub", numbers, one), zero)
        equal = self.cast(self.op("Equal", padded, self.op("Gather", padded, above)), "float32")
        alike = self.cast(self.op("ReduceMin", equal, self.constant([2]), keepdims=0), "int64")
        alike = self.op("Mul", alike, self.column(self.op("Sign", numbers)))
        alike = self.op("Where", self.op("Gather", mask, above), alike, zero)
        parted = self.op("Sign", self.op("CumSum", self.op("Sub", one, alike), one))
        by_column = self.op("Transpose", self.op("Where", mask, parted, zero), perm=[1, 0])
        kept = self.op("Reshape", by_column, flat)
        counted = self.op("Sub", self.op("CumSum", kept, zero), one)
        tokens = self.op("Reshape", counted, self.op("Shape", by_column))
        tokens = self.op("Transpose", tokens, perm=[1, 0])
        tokens = self.op(
            "Where", mask, tokens, self.op("Gather", tokens, self.constant([0]), axis=1)
        )
        starts = self.op("Mul", numbers, self._longest())
        places = self.op("Reshape", self.op("Add", self.column(self.columns()), starts), flat)
        places = self.op("Gather", places, self.op("Reshape", self.op("NonZero", kept), flat))
        self._shared = tokens, places
        return self.unpad(padded, width)

    def unshare(self, x: str, width: int) -> str:
        padded, self._shared = self.pad(x), None
        return self.unpad(padded, width)

    def truncate(self, x: str) -> str:
        return self.op("Gather", x, self._starts())

    def first_token(self, x: str, truncated: bool = False) -> str:
        return x if truncated else self.truncate(x)

    def last_token(self, x: str) -> str:
        ends = self.op("CumSum", self.lengths(), self.constant(0))
        return self.op("Gather", x, self.op("Sub", ends, self.constant(1)))

    def first_two_tokens(self, x: str, norm: Norm | None) -> str:
        x = self.norm(x, norm)
        second = self.op("Gather", x, self.op("Add", self._starts(), self.constant(1)))
        return self.op("Concat", self.first_token(x), second, axis=1)

    def with_neighbours(self, x: str, distance: int) -> str:
        owners = self.op("Div", self._padded_places(), self._longest())
        first, length = (
            self.op("Gather", each, self.column(owners))
            for each in (self._starts(), self.lengths())
        )
        near = self.op(
            "Add", self.column(self.positions(0)), self.constant([-distance, 0, distance])
        )
        inside = self.op("Equal", self.op("Mod", near, length), near)
        places = self.op("Where", inside, self.op("Add", first, near), self.constant(-1))
        ending_in_zeros = self.op("Pad", x, self.constant([0, 0, 1, 0]))
        return self.op("Flatten", self.op("Gather", ending_in_zeros, places))

    def max_pool(self, x: str) -> str:
        return self.op("ReduceMax", self.pad(x), self.constant([1]), keepdims=0)

    def attention_pool(self, x: str, weight: Weight) -> str:
        # This is attention with a head for each pool, queries of 1, and the scores as keys.
        x, pools = self.pad(x), weight.shape[1]
        scores = self.op("MatMul", x, self.weight(weight))
        rows = self.op("Shape", self.lengths())
        shape = self.op("Concat", rows, self.constant([1, pools]), axis=0)
        ones = self.op("Expand", self.constant(1.0, "float32"), shape)
        pooled = self._attend(ones, scores, x, (pools, pools), None, 1.0, self.lengths())
        return self.op("Flatten", pooled)

    def attention(self, query: str, key: str, value: str, spec: Attention, bias: str | None) -> str:
        scale = spec.scale if spec.positions or spec.score_scale else None
        if self.sizes:  # a merged token draws as much attention as all that it stands for
            by_key = self.unsqueeze(self.pad(self.op("Log", self.sizes)), 1, 2)
            queries = self.op("Gather", self.op("Shape", query), self.constant([1]))
            shape = self.op("Concat", self.constant([1, 1]), queries, self.constant([1]), axis=0)
            bias = self.op("Expand", by_key, shape)
        heads = spec.num_heads, spec.kv_heads
        return self._attend(query, key, value, heads, bias, scale, self.key_counts(spec))

    def first_token_attention(self, query: str, key: str, value: str, spec: Attention) -> str:
        # The query is repeated, since the kernel for a single one rounds differently by padding.
        query = self.column(query)
        context = self.attention(self.op("Concat", query, query, axis=1), key, value, spec, None)
        return self.op("Gather", context, self.constant(0), axis=1)

    def embed_patches(self, spec: Linear) -> str:
        pixels = self.add_input("patches", "float32", spec.inputs)
        return self.linear(pixels, spec, bias=False)

    def linear(self, x: str, spec: Linear, bias: bool = True, lowest: float | None = None) -> str:
        added = self.weight(spec.bias) if bias and spec.bias else None
        x = x if spec.factor is None else self.op("Mul", x, self.weight(spec.factor))
        x = x if spec.shift is None else self.op("Add", x, self.weight(spec.shift))
        if spec.scale is None:
            y = self.op("MatMul", x, self.weight(spec.weight))
        elif spec.blocked_inputs:
            return block_product(self, x, spec, spec.scale, added)
        elif spec.step is not None:
            return stepped_product(self, x, spec.weight, spec.scale, spec.step, added)
        else:
            wide = self.many_tokens and lowest is not None
            y = int8_product(self, x, spec.weight, spec.scale, lowest, wide)
        return self.op("Add", y, added) if added else y

    def halves(self, x: str, size: int) -> list[str]:
        return self.ops("Split", x, outputs=2, axis=1, num_outputs=2)

    def activation(self, x: str, name: str) -> str:
        if name == "gelu":
            return self.op("Gelu", x)
        kernel = ACTIVATIONS[name]
        return self.op(kernel.op, x, domain=CONTRIB if kernel.fuses_bias else "")

    def linear_activation(self, x: str, spec: Linear, name: str, upcast: bool = False) -> str:
        kernel = ACTIVATIONS[name]
        in_product = name == "gelu" and spec.step is not None  # it adds the bias; Gelu is faster
        if in_product or not (self.fuses_bias and kernel.fuses_bias and spec.bias):
            return super().linear_activation(x, spec, name)
        product = self.linear(x, spec, bias=False)
        return self.op(kernel.op, product, self.weight(spec.bias), domain=CONTRIB)

    def _attend(
        self,
        query: str,
        key: str,
        value: str,
        heads: tuple[int, int],
        bias: str | None,
        scale: float | None,
        key_counts: str,
    ) -> str:
        """A row's result is the same, bit for bit, at any padding."""
        no_cache = ("", "")
        inputs = query, key, value, bias or "", *no_cache, key_counts
        return self.op(
            "Attention", *inputs, q_num_heads=heads[0], kv_num_heads=heads[1], scale=scale
        )

    def _longest(self) -> str:
        return self.op("ReduceMax", self.lengths(), keepdims=0)

    def _starts(self) -> str:
        """Gives the index of each row's first token."""
        return self.op("CumSum", self.lengths(), self.constant(0), exclusive=1)

    def _padded_places(self) -> str:
        """Gives each token's index in the flattened [rows, length]."""
        flat = self.constant([-1])
        return self.op("Reshape", self.op("NonZero", self.op("Reshape", self.mask(), flat)), flat)
