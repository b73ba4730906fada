"""What an encoder-decoder computes once for an input, as in `offramp.graphs.generation.source`."""

from offramp.graphs.encoder import position_ids
from offramp.graphs.generation.padded import blocks
from offramp.graphs.generation.spec import Stack
from offramp.graphs.layouts.padded import Dialect, PaddedGraph


def encoder_graph(dialect: Dialect, stack: Stack) -> bytes:
    g = PaddedGraph("encoder", dialect)
    ids = g.add_input("input_ids")
    x = blocks.embed(g, stack, ids, lambda limit: position_ids(g, limit, stack.padding_id))
    for block in stack.blocks:
        spec = block.attention
        parts = blocks.queries_keys_values(g, x, stack, spec)
        bias = blocks.distance_bias(g, stack, g.columns(), g.columns())
        context = g.attend_rows(parts, stack.num_heads, stack.head_size, spec.scale, bias)
        x = blocks.after(g, x, g.linear(context, spec.output), stack, spec.norm)
        x = blocks.feed_forward(g, x, stack, block.feed_forward)
    g.add_output("memory", g.norm(x, stack.last_norm), stack.width)
    return g.serialize()


def cross_graph(dialect: Dialect, decoder: Stack) -> bytes:
    g = PaddedGraph("cross_attention", dialect)
    memory = g.downcast(g.add_input("memory", "float32", decoder.width))
    shape = decoder.kv_heads, decoder.head_size
    for number, block in enumerate(decoder.blocks, 1):
        assert block.cross is not None
        both = g.linear(memory, block.cross.key_value)
        halves = blocks.halves(g, both, block.cross.key_value.outputs // 2)
        for name, half in zip(("key", "value"), halves, strict=True):
            g.add_output(f"source_{name}_{number}", g.split_heads(half, *shape), *shape)
    return g.serialize()
