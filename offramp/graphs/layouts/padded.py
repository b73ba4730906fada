"""The GPU's layout: rows padded to one length, as [rows, length, ...], in 32 or 16 bits.

No shape depends on a value and no node computes a shape, so a run is one CUDA graph with no node on
the host. That is why index ranges, such as `columns`, are inputs. Matrix products have the type of
their inputs, while norms and softmax sum in fp32.
"""

from collections.abc import Sequence
from typing import NamedTuple

from offramp.graphs.builder import Shape
from offramp.graphs.layouts.base import Layout
from offramp.graphs.ops import token_peaks
from offramp.graphs.spec import Attention, Linear, Norm, Weight
from offramp.runtime.backends.gpu.shapes import AXES, stem
from offramp.runtime.inputs.tokenizer import GREY

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "float16"}
# These are finite, since a fused softmax may subtract one masked score from another.
MASKED = {"float32": -1e30, "float16": -6e4, "bfloat16": -1e30}


class Dialect(NamedTuple):
    precision: str
    # A fused graph is for ONNX Runtime. It uses the Attention operator, and has no casts around
    # kernels that already sum in fp32. Otherwise it is plain ONNX, which TensorRT fuses.
    fused: bool


class PaddedGraph(Layout):
    index_dtype = "int32"

    def __init__(self, name: str, dialect: Dialect) -> None:
        super().__init__(name)
        self.fused, self.dtype = dialect.fused, DTYPES[dialect.precision]

    def shape_of(self, name: str, sizes: Sequence[int]) -> Shape:
        fixed = iter(sizes)
        return [axis or next(fixed) for axis in AXES[stem(name)]]

    def hidden_input(self, width: int) -> str:
        """Only the rows in `keep` are read, since the others have left at an exit."""
        return self.op("Gather", super().hidden_input(width), self.add_input("keep"))

    def columns(self) -> str:
        return self.add_input("columns")

    def mask(self) -> str:
        return self.op("Less", self.columns(), self.unsqueeze(self.lengths(), 1))

    def positions(self, limit: int) -> str:
        """Gives clamped positions, since a length bucket may be longer than the table."""
        return self.op("Min", self.columns(), self.constant(limit - 1, "int32"))

    def token_ones(self) -> str:
        return self.cast(self.mask(), self.index_dtype)

    def truncate(self, x: str) -> str:
        return self.op("Gather", x, self.constant([0]), axis=1)

    def for_each_row(self, x: str) -> str:
        """ONNX Runtime cannot capture a product that broadcasts, since it uploads pointers."""
        if not self.fused:
            return x
        by_row = self.like(x, self.upcast(self.unsqueeze(self.lengths(), 1, 2, 3)))
        return self.op("Add", x, self.op("Sub", by_row, by_row))

    def first_token(self, x: str, truncated: bool = False) -> str:
        return self._token(x, 0)

    def last_token(self, x: str) -> str:
        places = self.op("Add", self.columns(), self.like(self.columns(), 1))
        is_last = self.unsqueeze(self.op("Equal", places, self.column(self.lengths())), 2)
        only = self.op("Where", is_last, x := self.upcast(x), self.like(x, 0.0))
        return self.op("ReduceSum", only, self.constant([1]), keepdims=0)

    def first_two_tokens(self, x: str, norm: Norm | None) -> str:
        return self.op("Concat", *(self.norm(self._token(x, i), norm) for i in (0, 1)), axis=1)

    def with_neighbours(self, x: str, distance: int) -> str:
        columns = self.columns()
        before, after = (
            self.op("Add", columns, self.like(columns, n)) for n in (-distance, distance)
        )

        def tokens_at(places: str, inside: str) -> str:
            clamped = self.op("Max", places, self.like(columns, 0))
            clamped = self.op("Min", clamped, self.op("ReduceMax", columns))
            found = self.op("Gather", x, clamped, axis=1)
            return self.op("Where", self.unsqueeze(inside, -1), found, self.like(x, 0.0))

        left = tokens_at(before, self.op("Less", self.like(columns, -1), before))
        right = tokens_at(after, self.op("Less", after, self.column(self.lengths())))
        return self.op("Concat", left, x, right, axis=2)

    def max_pool(self, x: str) -> str:
        x = self.upcast(x)
        x = self.op("Where", self.unsqueeze(self.mask(), 2), x, self.like(x, MASKED["float32"]))
        return self.op("ReduceMax", x, self.constant([1]), keepdims=0)

    def attention_pool(self, x: str, weight: Weight) -> str:
        width, pools = weight.shape
        scores = self.op("Transpose", self.op("MatMul", x, self.like(x, weight)), perm=[0, 2, 1])
        weights = self._softmax(self.unsqueeze(scores, 2), self.key_mask())
        pooled = self.op("MatMul", weights, self.split_heads(x, pools, width // pools))
        return self.upcast(self.op("Reshape", pooled, self.constant([0, width])))

    def attention(self, query: str, key: str, value: str, spec: Attention, bias: str | None) -> str:
        """Given each row's length, ONNX's Attention gets a CUDA kernel that never holds the scores,
        in every precision and with a bias too. MultiHeadAttention would hold them all in fp32,
        unless its mask also listed where each row starts (ONNX Runtime 1.32)."""
        heads, shared, size = spec.num_heads, spec.kv_heads, spec.head_size
        if shared < heads:  # each head gets a copy of its group's keys and values
            owners = self.constant([head * shared // heads for head in range(heads)])
            by_head = (
                self.op("Reshape", x, self.constant([0, 0, shared, size])) for x in (key, value)
            )
            copies = (self.op("Gather", x, owners, axis=2) for x in by_head)
            key, value = (
                self.op("Reshape", x, self.constant([0, 0, heads * size])) for x in copies
            )
        if self.fused:
            mask, no_cache = self.like(query, bias) if bias else "", ("", "")
            inputs = query, key, value, mask, *no_cache, self.cast(self.key_counts(spec), "int64")
            return self.op(
                "Attention", *inputs, q_num_heads=heads, kv_num_heads=heads, scale=spec.scale
            )
        query, key, value = (self.split_heads(x, heads, size) for x in (query, key, value))
        seen = self.op("Less", self.key_columns(spec), self.column(self.lengths()))
        context = self.attend_heads(query, key, value, spec.scale, self.unsqueeze(seen, 1, 2), bias)
        return self.merge_heads(context, heads * size)

    def embed_patches(self, spec: Linear) -> str:
        """Embeds patches that come as bytes, which are a quarter as much to upload."""
        pixels = self.upcast(self.add_input("patches", "uint8", spec.inputs))
        grey = self.like(pixels, float(GREY))
        return self.linear(self.downcast(self.op("Div", self.op("Sub", pixels, grey), grey)), spec)

    def linear(self, x: str, spec: Linear, bias: bool = True, lowest: float | None = None) -> str:
        if spec.scale:
            assert not spec.blocked_inputs  # a generator's 8 bits are for the CPU
            y = self.like(x, self._int8_product(self.upcast(x), spec, spec.scale))
        else:
            y = self.op("MatMul", x, self.like(x, spec.weight))
        return self.op("Add", y, self.like(x, spec.bias)) if bias and spec.bias else y

    def halves(self, x: str, size: int) -> list[str]:
        return self.ops("Split", x, self.constant([size, size]), outputs=2, axis=2)

    def norm(self, x: str, spec: Norm | None) -> str:
        if self.fused or spec is None:
            return super().norm(x, spec)
        return self.like(x, super().norm(self.upcast(x), spec))

    def attend_heads(
        self, query: str, key: str, value: str, scale: float, mask: str, bias: str | None = None
    ) -> str:
        """Scaled dot-product attention on [rows, heads, tokens, size].

        TensorRT fuses it only while nothing is reshaped between the two products.
        """
        if scale != 1:
            query = self.op("Mul", query, self.like(query, scale))
        scores = self.op("MatMul", query, self.op("Transpose", key, perm=[0, 1, 3, 2]))
        return self.op("MatMul", self._softmax(scores, mask, bias), value)

    def key_mask(self) -> str:
        """`mask` as [rows, 1, 1, length], to broadcast over heads and queries."""
        return self.unsqueeze(self.mask(), 1, 2)

    def split_heads(self, x: str, heads: int, size: int, rows_axis: int = 0) -> str:
        """Splits [rows, tokens, heads * size], or tokens first, to [rows, heads, tokens, size]."""
        split = self.op("Reshape", x, self.constant([0, 0, heads, size]))
        return self.op("Transpose", split, perm=[rows_axis, 2, 1 - rows_axis, 3])

    def merge_heads(self, x: str, width: int, rows_axis: int = 0) -> str:
        turned = self.op("Transpose", x, perm=[2, 0, 1, 3] if rows_axis else [0, 2, 1, 3])
        return self.op("Reshape", turned, self.constant([0, 0, width]))

    def _int8_product(self, x: str, spec: Linear, scale: Weight) -> str:
        """TensorRT takes signed int8 with a constant step. Where the spec has none, each token
        is scaled by its own peak, so that no row depends on its neighbours."""
        if spec.factor:
            x = self.op("Mul", x, self.weight(spec.factor))
        weight = self.op("DequantizeLinear", self.weight(spec.weight), self.weight(scale), axis=1)
        peak = None
        if spec.step is None:
            peak = self.op("Max", token_peaks(self, x, None)[0], self.like(x, 1e-12))
            x = self.op("Div", x, peak)
        levels = self.like(x, spec.step or 1 / 127), self.constant(0, "int8")
        rounded = self.op("DequantizeLinear", self.op("QuantizeLinear", x, *levels), *levels)
        y = self.op("MatMul", rounded, weight)
        return self.op("Mul", y, peak) if peak else y

    def _softmax(self, scores: str, mask: str, bias: str | None = None) -> str:
        x = scores if self.fused else self.upcast(scores)
        if bias is not None:
            x = self.op("Add", x, self.like(x, bias))
        masked = self.op("Where", mask, self.like(x, 0.0), self.like(x, MASKED[self.types[x]]))
        return self.like(scores, self.op("Softmax", self.op("Add", x, masked)))

    def _token(self, x: str, index: int) -> str:
        return self.upcast(self.op("Gather", x, self.constant(index), axis=1))
