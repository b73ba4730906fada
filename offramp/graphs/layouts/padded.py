"""The GPU's layout: rows padded to one length, as [rows, length, ...], in 32 or 16 bits.

No shape depends on a value and no node computes a shape, so a run is one CUDA graph with no node on
the host. That is why index ranges, such as `columns`, are inputs. Matrix products have the type of
their inputs, while norms and softmax sum in fp32. Generators' padded graphs use this class too.
"""

from collections.abc import Sequence
from typing import NamedTuple

from offramp.graphs.builder import CONTRIB, Shape
from offramp.graphs.generation import spec as generation
from offramp.graphs.layouts.base import Layout
from offramp.graphs.ops import activation, token_peaks
from offramp.graphs.spec import Attention, Linear, Norm, Weight
from offramp.runtime.gpu.shapes import AXES, stem
from offramp.runtime.tokenizer import GREY

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "float16"}
# These are finite, since a fused softmax may subtract one masked score from another.
MASKED = {"float32": -1e30, "float16": -6e4, "bfloat16": -1e30}


class Dialect(NamedTuple):
    precision: str
    # A fused graph is for ONNX Runtime. It uses that runtime's attention operator, and has no casts
    # around kernels that already sum in fp32. Otherwise it is plain ONNX, which TensorRT fuses.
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
        """[length]. They are clamped, since a length bucket may be longer than the table."""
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

    def first_two_tokens(self, x: str, norm: Norm | None) -> str:
        return self.op("Concat", *(self.norm(self._token(x, i), norm) for i in (0, 1)), axis=1)

    def attention_pool(self, x: str, weight: Weight) -> str:
        width, pools = weight.shape
        scores = self.op("Transpose", self.op("MatMul", x, self.like(x, weight)), perm=[0, 2, 1])
        weights = self._softmax(self.unsqueeze(scores, 2), self.key_mask())
        pooled = self.op("MatMul", weights, self.split_heads(x, pools, width // pools))
        return self.upcast(self.op("Reshape", pooled, self.constant([0, width])))

    def attention(self, query: str, key: str, value: str, spec: Attention, bias: str | None) -> str:
        parts = query, key, value
        return self.attend_rows(parts, spec.num_heads, spec.head_size, spec.scale, bias)

    def embed_patches(self, spec: Linear) -> str:
        """They come as bytes, which are a quarter as much to upload."""
        pixels = self.upcast(self.add_input("patches", "uint8", spec.weight.shape[0]))
        grey = self.like(pixels, float(GREY))
        return self.linear(self.downcast(self.op("Div", self.op("Sub", pixels, grey), grey)), spec)

    def linear(
        self,
        x: str,
        spec: Linear | generation.Dense,
        bias: bool = True,
        lowest: float | None = None,
    ) -> str:
        if spec.scale:
            assert isinstance(spec, Linear)  # a generator's 8 bits are for the CPU
            y = self.like(x, self._int8_product(self.upcast(x), spec, spec.scale))
        else:
            y = self.op("MatMul", x, self.like(x, spec.weight))
        return self.op("Add", y, self.like(x, spec.bias)) if bias and spec.bias else y

    def linear_activation(self, x: str, spec: Linear, name: str, upcast: bool = False) -> str:
        y = self.linear(x, spec)
        return activation(self, self.upcast(y) if upcast else y, name)

    def norm(self, x: str, spec: Norm | generation.Norm | None) -> str:
        if self.fused or spec is None:
            return super().norm(x, spec)
        return self.like(x, super().norm(self.upcast(x), spec))

    def attend_rows(
        self, parts: Sequence[str], heads: int, size: int, scale: float, bias: str | None
    ) -> str:
        """`attention`, where `parts` are the query, key and value [rows, length, heads * size]."""
        if self.fused and bias is None:
            inputs = *parts, "", self.lengths()
            return self.op(
                "MultiHeadAttention", *inputs, domain=CONTRIB, num_heads=heads, scale=scale
            )
        query, key, value = (self.split_heads(part, heads, size) for part in parts)
        context = self.attend_heads(query, key, value, scale, self.key_mask(), bias)
        return self.merge_heads(context, heads * size)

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
        """From [rows, tokens, heads * size], or tokens first, to [rows, heads, tokens, size]."""
        split = self.op("Reshape", x, self.constant([0, 0, heads, size]))
        return self.op("Transpose", split, perm=[rows_axis, 2, 1 - rows_axis, 3])

    def merge_heads(self, x: str, width: int, rows_axis: int = 0) -> str:
        turned = self.op("Transpose", x, perm=[2, 0, 1, 3] if rows_axis else [0, 2, 1, 3])
        return self.op("Reshape", turned, self.constant([0, 0, width]))

    def unsqueeze(self, x: str, *axes: int) -> str:
        return self.op("Unsqueeze", x, self.constant(axes))

    def _int8_product(self, x: str, spec: Linear, scale: Weight) -> str:
        """As TensorRT takes it: signed, with a constant step. Where the spec has none, each token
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
