"""The parts that encoder and decoder share, on packed tokens [tokens, width]."""

from collections.abc import Callable

from onnx import helper

from offramp.graphs.builder import CONTRIB, Graph
from offramp.graphs.generation.spec import Dense, FeedForward, Norm, Stack
from offramp.graphs.ops import ACTIVATIONS, int8_product, stepped_product

INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy level
RUN = 16  # columns


def dense(g: Graph, x: str, spec: Dense, lowest: float | None = None) -> str:
    """`lowest` is a bound below `x`, if it is near zero."""
    bias = None if spec.bias is None else g.weight(spec.bias)
    x = x if spec.factor is None else g.op("Mul", x, g.weight(spec.factor))
    x = x if spec.shift is None else g.op("Add", x, g.weight(spec.shift))
    if spec.scale is not None and spec.step is not None:
        return stepped_product(g, x, spec.weight, spec.scale, spec.step, bias)
    if spec.scale is None or spec.weight.dtype == "int8":
        if spec.scale is None:
            product = g.op("MatMul", x, g.weight(spec.weight))
        else:
            product = int8_product(g, x, spec.weight, spec.scale, lowest)
        return product if bias is None else g.op("Add", product, bias)
    return g.op(
        "MatMulNBits",
        x,
        g.weight(spec.weight),
        g.weight(spec.scale),
        *(() if bias is None else ("", "", bias)),
        domain=CONTRIB,
        K=spec.inputs,
        N=spec.outputs,
        bits=8,
        block_size=spec.weight.shape[2],
        accuracy_level=INT8_ACTIVATIONS,
    )


def norm(g: Graph, x: str, spec: Norm | None) -> str:
    if spec is None:
        return x
    if spec.bias is None:
        return g.op("RMSNormalization", x, g.weight(spec.weight), epsilon=spec.epsilon)
    weights = g.weight(spec.weight), g.weight(spec.bias)
    return g.op("LayerNormalization", x, *weights, epsilon=spec.epsilon)


def embed(g: Graph, stack: Stack, positions: Callable[[int], str]) -> str:
    """`positions` is given the size of their table."""
    x = g.op("Gather", g.weight(stack.words), g.input("input_ids", "int64", ["tokens"]))
    if stack.word_scale != 1:
        x = g.op("Mul", x, g.constant(stack.word_scale, "float32"))
    if (table := stack.positions) is not None:
        x = g.op("Add", x, g.op("Gather", g.weight(table), positions(table.shape[0])))
    return norm(g, x, stack.first_norm)


def before(g: Graph, x: str, stack: Stack, spec: Norm) -> str:
    """What a sublayer reads."""
    if not stack.norm_first:
        return x
    # One node for the residual sum and the norm saves 5% of a step of one token. It is slower for
    # many tokens, so only a decoder that never reads a prompt gets it.
    total = g.producer(x)
    if stack.blocks[0].cross and spec.bias is None and total and total.op_type == "Add":
        total.op_type, total.domain = "SkipSimplifiedLayerNormalization", CONTRIB
        total.input.append(g.weight(spec.weight))
        total.output[:] = [f"{x}_normed", "", "", x]
        total.attribute.append(helper.make_attribute("epsilon", spec.epsilon))
        g.types[f"{x}_normed"] = g.types[x]
        return f"{x}_normed"
    return norm(g, x, spec)


def after(g: Graph, x: str, change: str, stack: Stack, spec: Norm) -> str:
    """The state once a sublayer has added its `change`."""
    x = g.op("Add", x, change)
    return x if stack.norm_first else norm(g, x, spec)


def feed_forward(g: Graph, x: str, stack: Stack, spec: FeedForward) -> str:
    inner = dense(g, before(g, x, stack, spec.norm), spec.up)
    if spec.gated:
        gate, linear = g.ops("Split", inner, outputs=2, axis=1, num_outputs=2)
        inner = g.op("Mul", _activated(g, gate, spec.activation), linear)
    else:
        inner = _activated(g, inner, spec.activation)
    lowest = None if spec.gated else ACTIVATIONS[spec.activation].lowest
    return after(g, x, dense(g, inner, spec.down, lowest), stack, spec.norm)


def attention(
    g: Graph, stack: Stack, *inputs: str, outputs: int = 1, **options: float
) -> list[str]:
    """GroupQueryAttention: it takes each row's own length, and so skips padding and idle rows."""
    heads = {"num_heads": stack.num_heads, "kv_num_heads": stack.kv_heads}
    return g.ops(
        "GroupQueryAttention", *inputs, domain=CONTRIB, outputs=outputs, **heads, **options
    )


def distance_bias(g: Graph, stack: Stack, offsets: str) -> str:
    """[heads, ...] for key minus query positions [...]."""
    assert stack.distances is not None
    reach = stack.distances.shape[1] // 2
    shifted = g.op("Add", offsets, g.constant(reach))
    columns = g.op("Clip", shifted, g.constant(0), g.constant(2 * reach))
    return g.op("Gather", g.weight(stack.distances), columns, axis=1)


def square_distance_bias(g: Graph, stack: Stack, columns: str) -> str:
    """[heads, length, length]. A row is copied in runs, as single values take ten times as long."""
    assert stack.distances is not None
    reach, length = stack.distances.shape[1] // 2 + RUN, g.op("Shape", columns)
    firsts, within = (
        g.op("Range", *map(g.constant, (*span, 1))) for span in ((-reach, reach + 1), (0, RUN))
    )
    runs = distance_bias(g, stack, g.op("Add", g.op("Unsqueeze", firsts, g.constant([1])), within))
    zero, run = g.constant([0]), g.constant([RUN])
    starts = g.op("Add", g.op("Slice", columns, zero, length, zero, run), g.constant(reach))
    offsets = g.op("Sub", starts, g.op("Unsqueeze", columns, g.constant([1])))
    found = g.op(
        "Gather", runs, g.op("Clip", offsets, g.constant(0), g.constant(2 * reach)), axis=1
    )
    return g.op(
        "Slice", g.op("Reshape", found, g.constant([0, 0, -1])), zero, length, g.constant([2])
    )


def _activated(g: Graph, x: str, name: str) -> str:
    if name == "gelu":
        return g.op("Gelu", x)
    activation = ACTIVATIONS[name]
    return g.op(activation.op, x, domain=CONTRIB if activation.fuses_bias else "")
