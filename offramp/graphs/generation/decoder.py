"""A decoder layer for one pass over a batch. runtime/generation/cache.py makes its inputs.

Matrix products see only the packed tokens of the rows that take part. Attention sees every seat
of the batch, so that the cache stays where it is, and passes over those whose `counts` are 0.
"""

from offramp.graphs.builder import Graph, Shape
from offramp.graphs.generation import blocks
from offramp.graphs.generation.spec import CrossAttention, SelfAttention, Stack


def layer(g: Graph, x: str, skipped: str | None, stack: Stack, number: int) -> str:
    """`skipped` holds the exit states of earlier tokens that have no keys and values here yet."""
    block = stack.blocks[number - 1]
    x = _self_attention(g, x, skipped, stack, block.attention, number)
    if block.cross is not None:
        x = _cross_attention(g, x, stack, block.cross, number)
    return blocks.feed_forward(g, x, stack, block.feed_forward)


def _self_attention(
    g: Graph, x: str, skipped: str | None, stack: Stack, spec: SelfAttention, number: int
) -> str:
    # The skipped tokens share the product with the current ones, whose cost is reading the weight.
    every = x if skipped is None else g.op("Concat", skipped, x, axis=0)
    projected = blocks.dense(g, blocks.before(g, every, stack, spec.norm), spec.query_key_value)
    shape: Shape = ["seats", stack.kv_heads, "capacity", stack.head_size]
    names = [f"key_{number}", f"value_{number}"]
    rotary = ["", ""] if stack.rotary is None else [g.weight(w) for _, w in stack.rotary]
    context, *cache = blocks.attention(
        g,
        stack,
        g.op("Gather", projected, _layout(g)),
        *["", ""],  # keys and values are packed with the queries
        *(g.input(name, "float32", shape) for name in names),
        _last_positions(g),
        _total(g),
        *rotary,
        "",
        "" if stack.distances is None else _bias(g, stack),
        *[""] * 5,
        _counts(g),
        scale=spec.scale,
        do_rotary=int(stack.rotary is not None),
        outputs=3,
    )
    for name, value in zip(names, cache, strict=True):
        g.output(f"next_{name}", value, shape)
    context = _picked(g, context, spec.output.inputs, "picks")
    return blocks.after(g, x, blocks.dense(g, context, spec.output), stack, spec.norm)


def _cross_attention(g: Graph, x: str, stack: Stack, spec: CrossAttention, number: int) -> str:
    query = blocks.dense(g, blocks.before(g, x, stack, spec.norm), spec.query)
    lengths = g.input("source_lengths", "int32", ["seats"])
    taking_part = g.op("Min", _counts(g), g.constant(1, "int32"))
    # With no new keys and one output, the operator reads the source's cache and copies nothing.
    empty = g.constant([0, stack.kv_heads * stack.head_size])
    nothing = g.op("ConstantOfShape", g.op("Concat", g.op("Shape", lengths), empty, axis=0))
    shape: Shape = ["seats", stack.kv_heads, "source", stack.head_size]
    (context,) = blocks.attention(
        g,
        stack,
        g.op("Gather", query, g.input("row_of_seat", "int64", ["seats", 1])),
        nothing,
        nothing,
        *(g.input(f"source_{name}_{number}", "float32", shape) for name in ("key", "value")),
        g.op("Mul", g.op("Sub", lengths, g.constant(1, "int32")), taking_part),
        g.op("ReduceMax", lengths, keepdims=0),
        scale=spec.scale,
        causal=0,
    )
    context = _picked(g, context, spec.output.inputs, "seat_of_row")
    return blocks.after(g, x, blocks.dense(g, context, spec.output), stack, spec.norm)


def _bias(g: Graph, stack: Stack) -> str:
    """[1, heads, chunk, total]. In an encoder-decoder all rows are at one position, and only the
    current token's attention is read, so its bias serves the whole chunk."""
    total = g.cast(_total(g), "int64")
    offsets = g.op("Range", g.op("Sub", g.constant(2), total), g.constant(2), g.constant(1))
    bias = g.op("Unsqueeze", blocks.distance_bias(g, stack, offsets), g.constant([0, 2]))
    chunk = g.op("Concat", g.op("Shape", _layout(g), start=1), g.constant([1]), axis=0)
    return g.op("Expand", bias, chunk)


def _picked(g: Graph, context: str, width: int, indices: str) -> str:
    flat = g.op("Reshape", context, g.constant([-1, width]))
    return g.op("Gather", flat, g.input(indices, "int64", ["tokens"]))


def _layout(g: Graph) -> str:
    return g.input("layout", "int64", ["seats", "chunk"])


def _counts(g: Graph) -> str:
    return g.input("counts", "int32", ["seats"])


def _last_positions(g: Graph) -> str:
    return g.input("last_positions", "int32", ["seats"])


def _total(g: Graph) -> str:
    """One more than the longest row, since it must also reach a chunk's width, which may be 2."""
    return g.op("Add", g.op("ReduceMax", _last_positions(g), keepdims=0), g.constant(2, "int32"))
