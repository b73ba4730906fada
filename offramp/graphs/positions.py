"""Operations that depend on where tokens are: rotary embeddings, attention biases, convolutions.

Queries and keys are [rows, length, hidden]. Indices are clamped, since the padded length may exceed
a table's.
"""

from functools import reduce

from offramp.graphs.layouts.base import Layout
from offramp.graphs.spec import Attention, Kernel, Norm, Positions, Weight

UNSEEN = -3e4  # added to the score of a key that is masked; it fits in fp16


def position_ids(g: Layout, limit: int, padding_id: int | None) -> str:
    """With a `padding_id`, positions start after it and skip tokens of that id, as in RoBERTa."""
    if padding_id is None:
        return g.positions(limit)
    ids = g.add_input("input_ids")
    padding = g.like(ids, padding_id)
    counted = g.op("Where", g.op("Equal", ids, padding), g.like(ids, 0), g.token_ones())
    so_far = g.unpad(g.op("CumSum", g.pad(counted), g.constant(1)))
    return g.op("Add", g.op("Mul", so_far, counted), padding)


def by_head(g: Layout, x: str, spec: Attention, heads: int, norm: Norm | None) -> str:
    """Normalizes and rotates each head of the queries or the keys, where the spec asks for it."""
    size, tables = spec.head_size, spec.positions or Positions()
    if not (norm or tables.cosines):
        return x
    x = g.norm(g.op("Reshape", x, g.constant([0, 0, heads, size])), norm)
    if tables.cosines and tables.sines:
        indices = g.op("Min", g.columns(), g.like(g.columns(), tables.cosines.shape[0] - 1))
        cosines, sines = (
            g.op("Gather", g.like(x, each), g.column(indices))
            for each in (tables.cosines, tables.sines)
        )
        if tables.cosines.shape[1] < size:
            cosines = g.op("Concat", cosines, cosines, axis=2)
            sines = g.op("Concat", g.op("Neg", sines), sines, axis=2)
        first, second = g.ops("Split", x, g.constant([size // 2] * 2), axis=3, outputs=2)
        swapped = g.op("Concat", second, first, axis=3)
        x = g.op("Add", g.op("Mul", x, cosines), g.op("Mul", swapped, sines))
    return g.op("Reshape", x, g.constant([0, 0, heads * size]))


def after_opening(g: Layout, opening: Weight, own: str) -> str:
    """Puts the opening's keys or values before each row's own."""
    by_row = g.like(own, g.upcast(g.unsqueeze(g.op("Sub", g.lengths(), g.lengths()), 1, 2)))
    return g.op("Concat", g.op("Add", g.like(own, opening), by_row), own, axis=1)


def shifted_ids(g: Layout, start_token: int) -> str:
    """Moves each row's tokens one place on, behind the `start_token`."""
    ids, columns = g.pad(g.add_input("input_ids")), g.columns()
    zero = g.like(columns, 0)
    earlier = g.op("Gather", ids, g.op("Max", g.op("Sub", columns, g.like(ids, 1)), zero), axis=1)
    return g.unpad(g.op("Where", g.op("Equal", columns, zero), g.like(ids, start_token), earlier))


def attention_bias(g: Layout, query: str, key: str, spec: Attention) -> str | None:
    """The term to add to the scores, if any. It broadcasts to [rows, heads, length, keys]."""
    if (positions := spec.positions) is None:
        return None
    terms, query_index, key_index = [], g.column(g.columns()), g.key_columns(spec)
    distances = g.op("Sub", query_index, key_index)
    seen = [g.op("LessOrEqual", key_index, query_index)] if positions.causal else []
    if positions.window is not None:
        seen += [g.op("LessOrEqual", g.op("Abs", distances), g.like(distances, positions.window))]
    for mask in seen:
        term = g.op("Where", mask, g.like(query, 0.0), g.like(query, UNSEEN))
        terms.append(g.unsqueeze(term, 0, 1))
    if positions.head_bias:
        terms.append(g.like(query, head_bias(g, positions.head_bias, key_index, key_index)))
    if positions.bias:
        bias = g.op("Transpose", _by_distance(g, query, positions.bias, distances), perm=[2, 0, 1])
        terms.append(g.unsqueeze(bias, 0))
    if positions.keys:
        terms.append(_relative_scores(g, query, positions.keys, query_index, spec))
    if positions.queries:
        terms.append(_relative_scores(g, key, positions.queries, key_index, spec))
    return reduce(lambda a, b: g.op("Add", a, b), terms) if terms else None


def head_bias(g: Layout, table: Weight, keys: str, queries: str) -> str:
    """Looks up T5's bias [1, heads, queries, keys] by the positions of both."""
    radius = table.shape[1] // 2
    offsets = g.op("Sub", g.op("Add", keys, g.like(keys, radius)), g.column(queries))
    clipped = g.op("Min", g.op("Max", offsets, g.like(keys, 0)), g.like(keys, 2 * radius))
    return g.unsqueeze(g.op("Gather", g.weight(table), clipped, axis=1), 0)


def convolve(g: Layout, x: str, spec: Kernel) -> str:
    """A convolution along each row's tokens, in the graph's layout. Padding counts as zeros."""
    channels, per_group, width = spec.weight.shape
    x = g.pad(x)
    x = g.op("Where", g.unsqueeze(g.mask(), 2), x, g.like(x, 0.0))
    inputs = g.op("Transpose", x, perm=[0, 2, 1]), g.like(x, spec.weight), g.like(x, spec.bias)
    y = g.op("Conv", *inputs, pads=[width // 2] * 2, group=channels // per_group)
    return g.unpad(g.op("Transpose", y, perm=[0, 2, 1]), channels)


def _relative_scores(g: Layout, x: str, table: Weight, index: str, spec: Attention) -> str:
    """DeBERTa's content-to-position scores for queries, or position-to-content scores for keys.

    Each token of `x` is scored against every distance, and each pair of tokens gathers the score of
    its own distance. `index` is the position of the pair's token in `x`.
    """
    columns = g.columns()
    length = g.op("Add", g.op("ReduceMax", columns), g.like(columns, 1))
    every = g.op("Concat", g.op("Sub", columns, length), columns, axis=0)
    by_head = [spec.num_heads, spec.head_size]
    vectors = g.op("Reshape", _by_distance(g, x, table, every), g.constant([1, -1, *by_head]))
    tokens = g.op("Transpose", g.op("Reshape", x, g.constant([0, 0, *by_head])), perm=[0, 2, 1, 3])
    scores = g.op("MatMul", tokens, g.for_each_row(g.op("Transpose", vectors, perm=[0, 2, 3, 1])))
    within = g.op("Add", g.op("Sub", g.column(columns), columns), length)
    picks = g.op("Add", g.op("Mul", index, g.op("Add", length, length)), within)
    return g.op("Gather", g.op("Reshape", scores, g.constant([0, 0, -1])), picks, axis=2)


def _by_distance(g: Layout, like: str, table: Weight, distances: str) -> str:
    """Look up `distances` in a table whose middle entry is distance 0, in the type of `like`."""
    last = table.shape[0] - 1
    indices = g.op("Add", distances, g.like(distances, last // 2))
    indices = g.op("Max", g.op("Min", indices, g.like(indices, last)), g.like(indices, 0))
    return g.op("Gather", g.like(like, table), indices)
