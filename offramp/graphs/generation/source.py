"""What an encoder-decoder computes once for each input: the encoder, and its keys and values."""

from offramp.graphs.encoder import position_ids
from offramp.graphs.generation import blocks
from offramp.graphs.generation.spec import SelfAttention, Stack
from offramp.graphs.layouts.packed import PackedGraph


def encoder_graph(stack: Stack) -> bytes:
    """`input_ids` and `lengths` to `memory`."""
    g = PackedGraph("encoder")
    x = blocks.embed(g, stack, lambda limit: position_ids(g, limit, stack.padding_id))
    for block in stack.blocks:
        x = _attention(g, x, stack, block.attention)
        x = blocks.feed_forward(g, x, stack, block.feed_forward)
    g.output("memory", blocks.norm(g, x, stack.last_norm), ["tokens", stack.width])
    return g.serialize()


def cross_graph(decoder: Stack) -> bytes:
    """`memory` and `lengths` to `source_key_N` and `source_value_N`, for each decoder layer N."""
    g = PackedGraph("cross_attention")
    memory = g.input("memory", "float32", ["tokens", decoder.width])
    by_head = g.constant([0, 0, decoder.kv_heads, decoder.head_size])
    for number, block in enumerate(decoder.blocks, 1):
        assert block.cross is not None
        both = blocks.dense(g, memory, block.cross.key_value)
        halves = g.ops("Split", both, outputs=2, axis=1, num_outputs=2)
        for name, half in zip(("key", "value"), halves, strict=True):
            padded = g.op("Reshape", g.pad(half), by_head)
            g.output(
                f"source_{name}_{number}",
                g.op("Transpose", padded, perm=[0, 2, 1, 3]),
                ["rows", decoder.kv_heads, "source", decoder.head_size],
            )
    return g.serialize()


def _attention(g: PackedGraph, x: str, stack: Stack, spec: SelfAttention) -> str:
    projected = blocks.dense(g, blocks.before(g, x, stack, spec.norm), spec.query_key_value)
    lengths = g.cast(g.lengths(), "int32")
    bias = []
    if stack.distances is not None:
        by_head = blocks.square_distance_bias(g, stack, g.columns())
        bias = ["", "", "", g.op("Unsqueeze", by_head, g.constant([0]))]
    context, *_ = blocks.attention(
        g,
        stack,
        g.pad(projected),
        *[""] * 4,  # keys and values are packed with the queries, and there is no cache
        g.op("Sub", lengths, g.constant(1, "int32")),
        g.op("ReduceMax", lengths, keepdims=0),
        *bias,
        scale=spec.scale,
        causal=0,
        outputs=3,
    )
    context = g.unpad(context, spec.output.inputs)
    return blocks.after(g, x, blocks.dense(g, context, spec.output), stack, spec.norm)
