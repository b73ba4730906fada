"""An encoder's own steps around the shared block: attention within each row, and the classifier."""

from functools import partial

from offramp.graphs import block, positions
from offramp.graphs.encoder.pooling import mean_pool, run_modules
from offramp.graphs.layouts.base import Layout
from offramp.graphs.spec import Attention, EncoderSpec, Layer, Modules


def layer(g: Layout, x: str, spec: Layer, truncate: bool = False, memory: str | None = None) -> str:
    """Runs one layer. With `truncate`, its output holds only each row's first token.

    A cross-attention reads `memory`, which has as many tokens as `x`.
    """
    if truncate:
        return block.layer(g, g.truncate(x), spec, partial(_attend_first, g), visible=x)
    return block.layer(g, x, spec, partial(_attend, g), partial(_attend, g, source=memory))


def classify(g: Layout, x: str, spec: EncoderSpec, truncated: bool = False) -> str:
    """Computes the checkpoint's logits in fp32, from the last layer's output."""
    if isinstance(spec.classifier, Modules):
        return run_modules(g, x, spec.classifier, spec.final_norm, truncated)
    if spec.pooling == "first":
        x = g.norm(g.first_token(x, truncated), spec.final_norm)
    elif spec.pooling == "last":
        x = g.norm(g.last_token(x), spec.final_norm)
    elif spec.pooling == "two":
        x = g.first_two_tokens(x, spec.final_norm)
    else:
        x = g.norm(g.upcast(x), spec.final_norm)
    return block.mlp(g, mean_pool(g, x) if spec.pooling == "mean" else x, spec.classifier)


def _attend(g: Layout, x: str, spec: Attention, source: str | None = None) -> str:
    to_query, _, to_value = spec.projections
    key, value = block.keys(g, source or x, spec), g.pad(g.linear(source or x, to_value))
    query = positions.by_head(
        g, g.pad(g.linear(x, to_query)), spec, spec.num_heads, spec.query_norm
    )
    key = positions.by_head(g, key, spec, spec.kv_heads, spec.key_norm)
    if spec.opening:
        key = positions.after_opening(g, spec.opening.keys, key)
        value = positions.after_opening(g, spec.opening.values, value)
    context = g.attention(query, key, value, spec, positions.attention_bias(g, query, key, spec))
    return g.unpad(context, spec.output.inputs)


def _attend_first(g: Layout, x: str, spec: Attention) -> str:
    to_query, _, to_value = spec.projections
    key, value = block.keys(g, x, spec), g.pad(g.linear(x, to_value))
    return g.first_token_attention(g.linear(g.truncate(x), to_query), key, value, spec)
