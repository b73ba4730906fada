"""A decoder layer on `states` [chunk, rows, width]. runtime/gpu/decoder.py makes its inputs."""

from offramp.graphs.generation.padded import blocks
from offramp.graphs.generation.spec import CrossAttention, SelfAttention, Stack
from offramp.graphs.layouts.padded import PaddedGraph


def layer(g: PaddedGraph, x: str, stack: Stack, number: int, capacity: int) -> str:
    block = stack.blocks[number - 1]
    x = _self_attention(g, x, stack, block.attention, number, capacity)
    if block.cross is not None:
        x = _cross_attention(g, x, stack, block.cross, number)
    return blocks.feed_forward(g, x, stack, block.feed_forward)


def positions(g: PaddedGraph) -> str:
    """[rows, chunk]. A token's position is also its slot in the cache."""
    return g.add_input("positions", "int64")


def _self_attention(
    g: PaddedGraph, x: str, stack: Stack, spec: SelfAttention, number: int, capacity: int
) -> str:
    heads = stack.num_heads, stack.kv_heads, stack.kv_heads
    parts = zip(blocks.queries_keys_values(g, x, stack, spec), heads, strict=True)
    query, key, value = (g.split_heads(part, n, stack.head_size, 1) for part, n in parts)
    query, key = g.norm(query, spec.query_norm), g.norm(key, spec.key_norm)
    if stack.rotary is not None:
        angles = g.like(key, stack.rotary.cos), g.like(key, stack.rotary.sin), positions(g)
        query, key = (g.op("RotaryEmbedding", part, *angles) for part in (query, key))
    key = _cached(g, f"key_{number}", key, stack, capacity)
    value = _cached(g, f"value_{number}", value, stack, capacity)
    slots, places, bias = g.add_input("slots"), g.cast(positions(g), "int32"), None
    if stack.distances is not None:  # in an encoder-decoder, all rows are at one position
        bias = blocks.distance_bias(g, stack, slots, g.op("Gather", places, g.constant(0)))
    # Heads that share a key become further queries of one head, so no key is copied for each.
    if (group := stack.num_heads // stack.kv_heads) > 1:
        query = g.op("Reshape", query, g.constant([0, stack.kv_heads, -1, stack.head_size]))
        places = g.op("Concat", *[places] * group, axis=1)
    visible = g.op("LessOrEqual", slots, g.unsqueeze(places, 1, 3))
    context = g.attend_heads(query, key, value, spec.scale, visible, bias)
    if group > 1:
        context = g.op("Reshape", context, g.constant([0, stack.num_heads, -1, stack.head_size]))
    return _add(g, x, context, stack, spec)


def _cached(g: PaddedGraph, name: str, new: str, stack: Stack, capacity: int) -> str:
    """Write into the cache in place, and give its first `span` slots."""
    shape: list[int | str] = ["rows", stack.kv_heads, "span", stack.head_size]
    if not g.fused:  # TensorRT writes in place only where this size is fixed
        shape[2] = capacity
    old, starts = g.input(name, g.dtype, shape), g.add_input("starts", "int64")
    cache = g.op("TensorScatter", old, new, starts)
    g.output(f"next_{name}", cache, shape, g.dtype)
    if g.fused:
        return cache
    start, end = g.constant([0]), g.op("Shape", g.add_input("slots"))
    return g.op("Slice", cache, start, end, g.constant([2]))


def _cross_attention(
    g: PaddedGraph, x: str, stack: Stack, spec: CrossAttention, number: int
) -> str:
    query = g.linear(blocks.before(g, x, stack, spec.norm), spec.query)
    query = g.split_heads(query, stack.num_heads, stack.head_size, 1)
    key, value = (
        g.add_input(f"source_{name}_{number}", g.dtype, stack.kv_heads, stack.head_size)
        for name in ("key", "value")
    )
    context = g.attend_heads(query, key, value, spec.scale, g.key_mask())
    return _add(g, x, context, stack, spec)


def _add(
    g: PaddedGraph, x: str, context: str, stack: Stack, spec: SelfAttention | CrossAttention
) -> str:
    change = g.linear(g.merge_heads(context, spec.output.inputs, 1), spec.output)
    return blocks.after(g, x, change, stack, spec.norm)
