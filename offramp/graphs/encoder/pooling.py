"""From a row's tokens to one vector, and sentence-transformers' modules after that, in fp32."""

from offramp.graphs.layouts.base import Layout
from offramp.graphs.ops import activation
from offramp.graphs.spec import Dense, Modules, Norm, PoolingMode


def run_modules(g: Layout, x: str, spec: Modules, final_norm: Norm | None, truncated: bool) -> str:
    """Runs a sentence model's modules on the last layer's output, to [rows, outputs]."""
    parts = [
        g.norm(g.first_token(x, truncated), final_norm)
        if mode == "cls"
        else _pool(g, g.norm(g.upcast(x), final_norm), mode)
        for mode in spec.pooling
    ]
    x = g.op("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]
    for step in spec.steps:
        if isinstance(step, Dense):
            x = _dense(g, x, step)
        else:
            x = g.norm(x, step) if isinstance(step, Norm) else _normalized(g, x)
    return g.op("Slice", x, g.constant([0]), g.constant([spec.outputs]), g.constant([1]))


def mean_pool(g: Layout, x: str) -> str:
    """Gives the mean of each row's tokens, as [rows, width]."""
    x = g.pad(x)
    return g.op("Div", _sum(g, x, g.mask()), _sum(g, g.like(x, 1.0), g.mask()))


def _pool(g: Layout, x: str, mode: PoolingMode) -> str:
    if mode == "mean":
        return mean_pool(g, x)
    if mode == "max":
        return g.max_pool(x)
    if mode == "lasttoken":
        return g.last_token(x)
    x, mask = g.pad(x), g.mask()
    if mode == "mean_sqrt_len_tokens":
        return g.op("Div", _sum(g, x, mask), g.op("Sqrt", _sum(g, g.like(x, 1.0), mask)))
    places = g.op("Add", g.columns(), g.like(g.columns(), 1))  # counted from 1
    weights = g.column(g.upcast(places))
    return g.op("Div", _sum(g, g.op("Mul", x, weights), mask), _sum(g, weights, mask))


def _sum(g: Layout, x: str, mask: str) -> str:
    """Sums over the tokens of `mask` [rows, length]."""
    masked = g.op("Where", g.unsqueeze(mask, 2), x, g.like(x, 0.0))
    return g.op("ReduceSum", masked, g.constant([1]), keepdims=0)


def _dense(g: Layout, x: str, spec: Dense) -> str:
    y = g.linear(x, spec.map)
    y = activation(g, y, spec.activation) if spec.activation else y
    if not spec.residual:
        return y
    return g.op("Add", y, g.linear(x, spec.shortcut) if spec.shortcut else x)


def _normalized(g: Layout, x: str) -> str:
    length = g.op("Sqrt", g.op("ReduceSum", g.op("Mul", x, x), g.constant([1])))
    return g.op("Div", x, g.op("Max", length, g.like(x, 1e-12)))
