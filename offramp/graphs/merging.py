"""Token merging (Bolya et al., 2023), for rows that all have one length, as pictures do.

The tokens are dealt in turn into two sets. Each of the first finds the most like it in the second,
by their keys, and those with the closest match are averaged into it. No row sees another.
"""

from offramp.graphs.layouts.base import Layout
from offramp.graphs.spec import Layer


def merge_tokens(g: Layout, x: str, key: str, layer: Layer) -> str:
    """Merges packed states into fewer, and sets the graph's `sizes` and lengths to theirs."""
    spec, attention = layer.merge, layer.attention
    assert spec is not None
    places = range(spec.leading, spec.tokens)
    firsts, seconds = g.constant(list(places[::2])), g.constant(list(places[1::2]))

    by_head = g.op("Reshape", key, g.constant([0, 0, attention.kv_heads, attention.head_size]))
    keys = g.op("ReduceMean", by_head, g.constant([2]), keepdims=0)
    norms = g.op("Max", g.op("ReduceL2", keys, g.constant([2])), g.like(keys, 1e-12))
    a, b = (g.op("Gather", g.op("Div", keys, norms), each, axis=1) for each in (firsts, seconds))
    likeness = g.op("MatMul", a, g.op("Transpose", b, perm=[0, 2, 1]))
    best = g.op("ReduceMax", likeness, g.constant([2]), keepdims=0)
    _, order = g.ops("TopK", best, g.constant([count := len(places[::2])]), outputs=2)
    g.types[order] = "int64"
    parts = g.constant([spec.merged, count - spec.merged])
    going, staying = g.ops("Split", order, parts, axis=1, outputs=2)
    matches = g.op("GatherElements", g.op("ArgMax", likeness, axis=2, keepdims=0), going, axis=1)
    numbers = g.column(g.constant(list(range(len(places[1::2])))))
    joins = g.upcast(g.op("Equal", numbers, g.column(matches)))  # [rows, seconds, merged]

    starts = g.column(g.op("CumSum", g.lengths(), g.constant(0), exclusive=1))
    sizes = g.sizes or g.op("Expand", g.like(x, 1.0), g.op("Shape", x, end=1))

    def tokens_at(within: str) -> tuple[str, str]:
        """States [rows, n, hidden] and sizes [rows, n, 1]."""
        at = g.op("Add", starts, within)
        return g.op("Gather", x, at), g.op("Gather", g.column(sizes), at)

    gone, gone_sizes = tokens_at(g.op("Gather", firsts, going))
    joined, joined_sizes = tokens_at(seconds)
    totals = g.op("Add", joined_sizes, g.op("MatMul", joins, gone_sizes))
    added = g.op("MatMul", joins, g.op("Mul", gone, gone_sizes))
    means = g.op("Div", g.op("Add", g.op("Mul", joined, joined_sizes), added), totals)
    leading = tokens_at(g.constant(list(range(spec.leading))))
    kept = zip(leading, tokens_at(g.op("Gather", firsts, staying)), (means, totals), strict=True)
    states, new_sizes = (g.op("Concat", *each, axis=1) for each in kept)
    g.sizes = g.op("Reshape", new_sizes, g.constant([-1]))
    g.merged_lengths = g.op("Sub", g.lengths(), g.constant(spec.merged))
    return g.op("Reshape", states, g.constant([-1, attention.output.outputs]))
