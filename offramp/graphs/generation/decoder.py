"""A decoder layer for one pass over a batch. `cache.py` and `sources.py` make its inputs.

Matrix products see only the packed tokens of the rows that take part. Attention sees every seat
of the batch, so that the cache stays where it is, and passes over those whose `counts` are 0.
"""

from offramp.graphs.builder import Graph, Shape
from offramp.graphs.generation import blocks
from offramp.graphs.generation.spec import CrossAttention, SelfAttention, Stack

MASKED = -1e30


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
    projected = _head_norms(g, projected, stack, spec)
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


def _head_norms(g: Graph, projected: str, stack: Stack, spec: SelfAttention) -> str:
    """The operator has inputs for these, and refuses them on the CPU."""
    if spec.query_norm is None:
        return projected
    sizes = [heads * stack.head_size for heads in (stack.num_heads, *[stack.kv_heads] * 2)]
    *parts, value = g.ops("Split", projected, g.constant(sizes), outputs=3, axis=1)
    for index, norm in enumerate((spec.query_norm, spec.key_norm)):
        by_head = blocks.norm(
            g, g.op("Reshape", parts[index], g.constant([-1, stack.head_size])), norm
        )
        parts[index] = g.op("Reshape", by_head, g.constant([-1, sizes[index]]))
    return g.op("Concat", *parts, value, axis=1)


def _cross_attention(g: Graph, x: str, stack: Stack, spec: CrossAttention, number: int) -> str:
    """The operator takes ragged chunks only as causal ones that bring keys of their own. So each
    query brings a blank one, which is written after the input's and masked."""
    query = blocks.dense(g, blocks.before(g, x, stack, spec.norm), spec.query)
    layout = g.input("source_layout", "int64", ["places", "source_chunk"])
    lengths = g.input("source_lengths", "int32", ["places"])
    counts = g.input("source_counts", "int32", ["places"])
    sizes, zero, one = g.op("Shape", layout), g.constant(0, "int32"), g.constant(1, "int32")
    width = g.constant([stack.kv_heads * stack.head_size])
    blank = g.op("ConstantOfShape", g.op("Concat", sizes, width, axis=0))
    chunk = g.op("Gather", sizes, g.constant(1))
    total = g.op("Add", g.op("ReduceMax", lengths, keepdims=0), g.cast(chunk, "int32"))
    own = g.op("Less", g.op("Range", zero, total, one), _spread(g, lengths, 1, 2, 3))
    mask = g.op("Where", own, g.constant(0.0, "float32"), g.constant(MASKED, "float32"))
    shape: Shape = ["places", stack.kv_heads, "source", stack.head_size]
    names = [f"source_key_{number}", f"source_value_{number}"]
    context, *buffers = blocks.attention(
        g,
        stack,
        g.op("Gather", query, layout),
        blank,
        blank,
        *(g.input(name, "float32", shape) for name in names),
        g.op("Sub", g.op("Add", lengths, counts), one),
        total,
        *[""] * 3,
        g.op("Expand", mask, g.op("Concat", _spread(g, chunk, 0), g.constant([1]), axis=0)),
        *[""] * 5,
        counts,
        scale=spec.scale,
        outputs=3,
    )
    for name, value in zip(names, buffers, strict=True):
        g.output(f"next_{name}", value, shape)
    context = _picked(g, context, spec.output.inputs, "source_picks")
    return blocks.after(g, x, blocks.dense(g, context, spec.output), stack, spec.norm)


def _bias(g: Graph, stack: Stack) -> str:
    """[seats, heads, chunk, total]"""
    zero, one = g.constant(0, "int32"), g.constant(1, "int32")
    chunk = g.cast(g.op("Gather", g.op("Shape", _layout(g)), g.constant(1)), "int32")
    starts = g.op("Sub", g.op("Add", _last_positions(g), one), _counts(g))
    queries = g.op("Add", _spread(g, starts, 1), g.op("Range", zero, chunk, one))
    offsets = g.op("Sub", g.op("Range", zero, _total(g), one), _spread(g, queries, 2))
    by_head = blocks.distance_bias(g, stack, g.cast(offsets, "int64"))
    return g.op("Transpose", by_head, perm=[1, 0, 2, 3])


def _spread(g: Graph, x: str, *axes: int) -> str:
    return g.op("Unsqueeze", x, g.constant(axes))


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
