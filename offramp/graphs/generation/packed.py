"""A generator on the CPU. `runtime/generation/packed` makes these graphs' inputs.

Matrix products see only the packed tokens of the rows that take part. Attention sees every slot
of the batch, so that the cache stays where it is, and passes over those whose `counts` are 0.
"""

from collections.abc import Sequence
from typing import NamedTuple

from onnx import helper

from offramp.graphs.block import embed
from offramp.graphs.builder import CONTRIB, Shape
from offramp.graphs.generation import vocabulary
from offramp.graphs.generation.layout import Choosing, GeneratorLayout
from offramp.graphs.layouts.packed import PackedGraph
from offramp.graphs.spec import Attention, GeneratorSpec, InputEmbedding, Norm, Positions, Weight

MASKED = -1e30
RUN = 16  # columns of T5's bias that are copied together
BY_ROW = ("features", "newest", "saturation", "classifier")


class Seats(NamedTuple):
    """Where self-attention has a pass's tokens."""

    layout: str  # [slots, chunk]: the line of each among the packed ones
    counts: str  # [slots]
    picks: str  # the flat seat of each new token
    last: str  # [slots]: the position of each chunk's last token
    total: str  # a bound on the slots' lengths
    bias: str  # or empty


class PackedGenerator(GeneratorLayout, PackedGraph):
    state, many_tokens, fuses_bias = "hidden", False, False

    def shape_of(self, name: str, sizes: Sequence[int]) -> Shape:
        return ["rows", *sizes] if name in BY_ROW else super().shape_of(name, sizes)

    def block_input(self, x: str, norm: Norm | None) -> str:
        # One node for the residual sum and the norm saves 5% of a step of one token. It is slower
        # for many tokens, so only a decoder that never reads a prompt gets it.
        total = self.producer(x)
        if not (self.steps_only and norm and not norm.bias and total and total.op_type == "Add"):
            return self.norm(x, norm)
        total.op_type, total.domain = "SkipSimplifiedLayerNormalization", CONTRIB
        total.input.append(self.weight(norm.weight))
        total.output[:] = [f"{x}_normed", "", "", x]
        total.attribute.append(helper.make_attribute("epsilon", norm.epsilon))
        self.types[f"{x}_normed"] = self.types[x]
        return f"{x}_normed"

    def with_skipped(self, x: str, width: int) -> str:
        """Adds skipped tokens to the current ones' product, whose cost is reading the weight."""
        skipped = self.input("skipped", "float32", ["skipped_tokens", width])
        return self.op("Concat", skipped, x, axis=0)

    def embed_new(self, spec: InputEmbedding) -> str:
        return embed(self, spec, places=lambda: self.add_input("positions"))

    def attend_encoder(self, x: str, spec: Attention) -> str:
        lengths, bias = self.cast(self.lengths(), "int32"), []
        if spec.positions and spec.positions.head_bias:
            bias = ["", "", "", self.unsqueeze(self._square_bias(spec.positions.head_bias), 0)]
        context, *_ = self._grouped(
            spec,
            self.pad(self.linear(x, spec.projections[0])),
            *[""] * 4,  # keys and values are packed with the queries, and there is no cache
            self.op("Sub", lengths, self.like(lengths, 1)),
            self.op("ReduceMax", lengths, keepdims=0),
            *bias,
            causal=0,
        )
        return self.unpad(context, spec.output.inputs)

    def attend_cached(self, number: int, x: str, spec: Attention) -> str:
        positions = spec.positions or Positions()
        projected = self._head_norms(self.linear(x, spec.projections[0]), spec)
        seats = self.own_seats(positions.head_bias)
        shape: Shape = ["seats", spec.kv_heads, "capacity", spec.head_size]
        names = [f"key_{number}", f"value_{number}"]
        context, *cache = self._grouped(
            spec,
            self.op("Gather", projected, seats.layout),
            *["", ""],  # keys and values are packed with the queries
            *(self.input(name, "float32", shape) for name in names),
            seats.last,
            seats.total,
            *(self.weight(x) if x else "" for x in (positions.cosines, positions.sines)),
            "",
            seats.bias,
            *[""] * 5,
            seats.counts,
            do_rotary=int(positions.cosines is not None),
        )
        for name, value in zip(names, cache, strict=True):
            self.output(f"next_{name}", value, shape)
        return self._picked(context, spec, seats.picks)

    def own_seats(self, head_bias: Weight | None) -> Seats:
        layout = self.input("layout", "int64", ["seats", "chunk"])
        last, counts = (self.input(x, "int32", ["seats"]) for x in ("last_positions", "counts"))
        # One more than the longest row, since it must also reach a chunk's width, which may be 2.
        total = self.op("Add", self.op("ReduceMax", last, keepdims=0), self.like(last, 2))
        bias = ""
        if head_bias:  # [slots, heads, chunk, total]
            zero, one = self.like(last, 0), self.like(last, 1)
            starts = self.column(self.op("Sub", self.op("Add", last, one), counts))
            chunk = self.cast(self._chunk(layout), "int32")
            queries = self.unsqueeze(self.op("Add", starts, self.op("Range", zero, chunk, one)), 2)
            offsets = self.cast(
                self.op("Sub", self.op("Range", zero, total, one), queries), "int64"
            )
            bias = self.op("Transpose", self._bias(head_bias, offsets), perm=[1, 0, 2, 3])
        return Seats(layout, counts, self.add_input("picks"), last, total, bias)

    def attend_source(self, number: int, x: str, spec: Attention) -> str:
        """The operator takes ragged chunks only as causal ones that bring keys of their own. So
        each query brings a blank one, which is written after the input's and masked."""
        layout = self.input("source_layout", "int64", ["places", "source_chunk"])
        lengths, counts = (
            self.input(f"source_{x}", "int32", ["places"]) for x in ("lengths", "counts")
        )
        chunk, zero, one = self._chunk(layout), self.like(lengths, 0), self.like(lengths, 1)
        sizes = self.op("Concat", self.op("Shape", layout), self.constant(spec.widths[1:2]), axis=0)
        total = self.op("Add", self.op("ReduceMax", lengths, keepdims=0), self.cast(chunk, "int32"))
        own = self.op("Less", self.op("Range", zero, total, one), self.unsqueeze(lengths, 1, 2, 3))
        mask = self.op("Where", own, self.like(x, 0.0), self.like(x, MASKED))
        by_query = self.op("Concat", self.unsqueeze(chunk, 0), self.constant([1]), axis=0)
        layout, counts, picks = self.staying(layout, counts, self.add_input("source_picks"))
        shape: Shape = ["places", spec.kv_heads, "source", spec.head_size]
        names = [f"source_key_{number}", f"source_value_{number}"]
        context, *buffers = self._grouped(
            spec,
            self.op("Gather", self.linear(x, spec.projections[0]), layout),
            *[self.op("ConstantOfShape", sizes)] * 2,
            *(self.input(name, "float32", shape) for name in names),
            self.op("Sub", self.op("Add", lengths, counts), one),
            total,
            *[""] * 3,
            self.op("Expand", mask, by_query),
            *[""] * 5,
            counts,
        )
        for name, value in zip(names, buffers, strict=True):
            self.output(f"next_{name}", value, shape)
        return self._picked(context, spec, picks)

    def staying(self, layout: str, counts: str, picks: str) -> tuple[str, str, str]:
        """Leaves out of cross-attention the tokens that have taken an exit in this graph."""
        return layout, counts, picks

    def output_source(self, name: str, x: str, spec: Attention) -> None:
        heads, size = spec.kv_heads, spec.head_size
        by_head = self.op("Reshape", self.pad(x), self.constant([0, 0, heads, size]))
        turned = self.op("Transpose", by_head, perm=[0, 2, 1, 3])
        self.output(name, turned, ["rows", heads, "source", size])

    def newest(self, x: str, width: int) -> str:
        return x if self.steps_only else self.op("Gather", x, self.add_input("newest"))

    def head_input(self, width: int) -> str:
        return self.input("hidden", "float32", ["rows", width])

    def cosine(self, a: str, b: str) -> str:
        product = self.op("Mul", self.op("LpNormalization", a), self.op("LpNormalization", b))
        return self.op("ReduceSum", product, self.constant([1]), keepdims=0)

    def choose(self, features: str, spec: GeneratorSpec, how: Choosing, gap: bool) -> None:
        vocabulary.choose(self, features, spec, how, gap)

    def _grouped(self, spec: Attention, *inputs: str, **options: int) -> list[str]:
        """GroupQueryAttention takes each row's own length, and so skips padding and idle rows."""
        options |= {"num_heads": spec.num_heads, "kv_num_heads": spec.kv_heads, "outputs": 3}
        return self.ops("GroupQueryAttention", *inputs, domain=CONTRIB, scale=spec.scale, **options)

    def _head_norms(self, projected: str, spec: Attention) -> str:
        """The operator has inputs for these norms, and refuses them on the CPU."""
        if spec.query_norm is None:
            return projected
        parts = self.ops("Split", projected, self.constant(spec.widths), outputs=3, axis=1)
        for at, norm in enumerate((spec.query_norm, spec.key_norm)):
            heads = self.op("Reshape", parts[at], self.constant([-1, spec.head_size]))
            parts[at] = self.op(
                "Reshape", self.norm(heads, norm), self.constant([-1, spec.widths[at]])
            )
        return self.op("Concat", *parts, axis=1)

    def _bias(self, table: Weight, offsets: str) -> str:
        """Looks up [heads, ...] for key minus query positions [...]."""
        radius = table.shape[1] // 2
        shifted = self.op("Add", offsets, self.constant(radius))
        columns = self.op("Clip", shifted, self.constant(0), self.constant(2 * radius))
        return self.op("Gather", self.weight(table), columns, axis=1)

    def _square_bias(self, table: Weight) -> str:
        """Gives [heads, length, length] in runs, since single values take ten times as long."""
        op, constant, columns = self.op, self.constant, self.columns()
        radius, length, zero = table.shape[1] // 2 + RUN, op("Shape", columns), constant([0])
        spans = (-radius, radius + 1, 1), (0, RUN, 1)
        firsts, within = (op("Range", *map(constant, span)) for span in spans)
        runs = self._bias(table, op("Add", self.column(firsts), within))
        starts = op(
            "Add", op("Slice", columns, zero, length, zero, constant([RUN])), constant(radius)
        )
        offsets = op("Sub", starts, self.column(columns))
        found = op("Gather", runs, op("Clip", offsets, constant(0), constant(2 * radius)), axis=1)
        return op("Slice", op("Reshape", found, constant([0, 0, -1])), zero, length, constant([2]))

    def _chunk(self, layout: str) -> str:
        return self.op("Gather", self.op("Shape", layout), self.constant(1))

    def _picked(self, context: str, spec: Attention, picks: str) -> str:
        flat = self.op("Reshape", context, self.constant([-1, spec.output.inputs]))
        return self.op("Gather", flat, picks)
