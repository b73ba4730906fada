"""Operations that depend on where tokens are: rotary embeddings, attention biases, convolutions.

Queries and keys are [rows, length, hidden]. Indices are clamped, since the padded length may exceed
a table's.
"""

from functools import reduce

from offramp.graphs.layouts.base import Layout
from offramp.graphs.spec import Attention, Kernel, Weight

OUTSIDE_WINDOW = -3e4  # fits in fp16


def rotate(g: Layout, x: str, spec: Attention) -> str:
    """Apply the rotary position embedding, if the spec has one."""
    if not (spec.positions and spec.positions.cosines and spec.positions.sines):
        return x
    size, tables = spec.head_size, (spec.positions.cosines, spec.positions.sines)
    indices = g.op("Min", g.columns(), g.like(g.columns(), tables[0].shape[0] - 1))
    cosines, sines = (g.op("Gather", g.like(x, each), g.column(indices)) for each in tables)
    heads = g.op("Reshape", x, g.constant([0, 0, spec.num_heads, size]))
    first, second = g.ops("Split", heads, g.constant([size // 2] * 2), axis=3, outputs=2)
    swapped = g.op("Concat", second, first, axis=3)
    rotated = g.op("Add", g.op("Mul", heads, cosines), g.op("Mul", swapped, sines))
    return g.op("Reshape", rotated, g.constant([0, 0, spec.num_heads * size]))


def attention_bias(g: Layout, query: str, key: str, spec: Attention) -> str | None:
    """The term to add to the scores, if any. It broadcasts to [rows, heads, length, length]."""
    if (positions := spec.positions) is None:
        return None
    terms, query_index, key_index = [], g.column(g.columns()), g.columns()
    distances = g.op("Sub", query_index, key_index)
    if positions.window is not None:
        near = g.op("LessOrEqual", g.op("Abs", distances), g.like(distances, positions.window))
        window = g.op("Where", near, g.like(query, 0.0), g.like(query, OUTSIDE_WINDOW))
        terms.append(g.op("Unsqueeze", window, g.constant([0, 1])))
    if positions.bias:
        bias = g.op("Transpose", _by_distance(g, query, positions.bias, distances), perm=[2, 0, 1])
        terms.append(g.op("Unsqueeze", bias, g.constant([0])))
    if positions.keys:
        terms.append(_relative_scores(g, query, positions.keys, query_index, spec))
    if positions.queries:
        terms.append(_relative_scores(g, key, positions.queries, key_index, spec))
    return reduce(lambda a, b: g.op("Add", a, b), terms) if terms else None


def convolve(g: Layout, x: str, spec: Kernel) -> str:
    """A convolution along each row's tokens, in the graph's layout. Padding counts as zeros."""
    channels, per_group, width = spec.weight.shape
    x = g.pad(x)
    x = g.op("Where", g.op("Unsqueeze", g.mask(), g.constant([2])), x, g.like(x, 0.0))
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
