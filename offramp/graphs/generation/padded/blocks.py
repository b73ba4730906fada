"""The parts that a generator's encoder and decoder share. The state between layers is in fp32."""

from collections.abc import Callable

from offramp.graphs.generation.spec import FeedForward, Norm, SelfAttention, Stack
from offramp.graphs.layouts.padded import PaddedGraph
from offramp.graphs.ops import activation


def embed(g: PaddedGraph, stack: Stack, ids: str, positions: Callable[[int], str]) -> str:
    """`positions` is given the size of their table."""
    x = g.upcast(g.op("Gather", g.downcast(g.weight(stack.words)), ids))
    if stack.word_scale != 1:
        x = g.op("Mul", x, g.like(x, stack.word_scale))
    if (table := stack.positions) is not None:
        x = g.op("Add", x, g.op("Gather", g.weight(table), positions(table.shape[0])))
    return g.norm(x, stack.first_norm)


def before(g: PaddedGraph, x: str, stack: Stack, spec: Norm) -> str:
    """What a sublayer reads."""
    return g.downcast(g.norm(x, spec) if stack.norm_first else x)


def after(g: PaddedGraph, x: str, change: str, stack: Stack, spec: Norm) -> str:
    """The state once a sublayer has added its `change`."""
    x = g.op("Add", x, g.upcast(change))
    return x if stack.norm_first else g.norm(x, spec)


def queries_keys_values(g: PaddedGraph, x: str, stack: Stack, spec: SelfAttention) -> list[str]:
    projected = g.linear(before(g, x, stack, spec.norm), spec.query_key_value)
    sizes = [heads * stack.head_size for heads in (stack.num_heads, *[stack.kv_heads] * 2)]
    return g.ops("Split", projected, g.constant(sizes), outputs=3, axis=2)


def halves(g: PaddedGraph, x: str, size: int) -> list[str]:
    return g.ops("Split", x, g.constant([size, size]), outputs=2, axis=2)


def feed_forward(g: PaddedGraph, x: str, stack: Stack, spec: FeedForward) -> str:
    inner = g.linear(before(g, x, stack, spec.norm), spec.up)
    # Only T5 has relative distances, and what follows passes fp16's largest value in it.
    # transformers keeps its last product in fp32 too.
    if stack.distances is not None:
        inner = g.upcast(inner)
    if spec.gated:
        gate, linear = halves(g, inner, spec.down.inputs)
        inner = g.op("Mul", activation(g, gate, spec.activation), linear)
    else:
        inner = activation(g, inner, spec.activation)
    return after(g, x, g.linear(inner, spec.down), stack, spec.norm)


def distance_bias(g: PaddedGraph, stack: Stack, keys: str, queries: str) -> str | None:
    """[1, heads, queries, keys], from the positions of both."""
    if stack.distances is None:
        return None
    reach = stack.distances.shape[1] // 2
    offsets = g.op("Sub", g.op("Add", keys, g.like(keys, reach)), g.unsqueeze(queries, 1))
    clipped = g.op("Min", g.op("Max", offsets, g.like(keys, 0)), g.like(keys, 2 * reach))
    return g.unsqueeze(g.op("Gather", g.weight(stack.distances), clipped, axis=1), 0)
