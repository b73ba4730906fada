"""An encoder's forward pass, in either layout: its embedding, layers and classifier."""

from offramp.graphs import positions
from offramp.graphs.layouts.base import Layout
from offramp.graphs.merging import merge_tokens
from offramp.graphs.ops import ACTIVATIONS, activation
from offramp.graphs.pooling import mean_pool, run_modules
from offramp.graphs.spec import Attention, Embedding, EncoderSpec, Layer, Linear, Mlp, Modules


def embed(g: Layout, spec: Embedding) -> str:
    if spec.patches is not None:
        x = g.embed_patches(spec.patches)
    else:
        assert spec.words is not None
        words = g.weight(spec.words)
        words = g.downcast(words) if spec.words.dtype == "float32" else words  # never a wider copy
        x = g.downcast(g.op("Gather", words, g.add_input("input_ids")))
    if spec.types is not None:
        x = g.op("Add", x, g.op("Gather", g.like(x, spec.types), g.add_input("token_type_ids")))
    if spec.positions is not None:
        table = g.like(x, spec.positions)
        ids = position_ids(g, spec.positions.shape[0], spec.padding_id)
        x = g.op("Add", x, g.op("Gather", table, ids))
    x = g.norm(x, spec.norm)
    return x if spec.projection is None else g.linear(x, spec.projection)


def layer(g: Layout, x: str, spec: Layer, truncate: bool = False) -> str:
    """One transformer layer. With `truncate`, its output holds only each row's first token."""
    norms = spec.attention_norm, spec.mlp_norm
    pre, post = (norms, (None, None)) if spec.norm_first else ((None, None), norms)
    attended, key = _attention(g, g.norm(x, pre[0]), spec.attention, truncate)
    y = g.norm(g.op("Add", attended, g.truncate(x) if truncate else x), post[0])
    if spec.merge:
        y = merge_tokens(g, y, key, spec)
    y = g.norm(g.op("Add", mlp(g, g.norm(y, pre[1]), spec.mlp), y), post[1])
    if (conv := spec.convolution) is None:
        return y
    convolved = activation(g, positions.convolve(g, x, conv), conv.activation)
    return g.norm(g.op("Add", convolved, y), conv.norm)


def classify(g: Layout, x: str, spec: EncoderSpec, truncated: bool = False) -> str:
    """The checkpoint's logits, computed in fp32 from the last layer's output."""
    if isinstance(spec.classifier, Modules):
        return run_modules(g, x, spec.classifier, spec.final_norm, truncated)
    if spec.pooling == "first":
        x = g.norm(g.first_token(x, truncated), spec.final_norm)
    elif spec.pooling == "two":
        x = g.first_two_tokens(x, spec.final_norm)
    else:
        x = g.norm(g.upcast(x), spec.final_norm)
    return mlp(g, mean_pool(g, x) if spec.pooling == "mean" else x, spec.classifier)


def mlp(g: Layout, x: str, spec: Mlp | Linear) -> str:
    if isinstance(spec, Linear):
        return g.linear(x, spec)
    lowest = ACTIVATIONS[spec.activation].lowest
    inner = g.linear_activation(x, spec.up, spec.activation)
    if spec.gate:
        inner, lowest = g.op("Mul", inner, g.linear(x, spec.gate)), None
    return g.linear(g.norm(inner, spec.norm), spec.down, lowest=lowest)


def _attention(g: Layout, x: str, spec: Attention, truncate: bool) -> tuple[str, str]:
    """The block's update, and the keys [rows, length, width]."""
    # The key's bias adds the same amount to all of a query's scores, so softmax cancels it. That
    # no longer holds when relative or rotary positions are applied to the key.
    key = g.pad(g.linear(x, spec.key, bias=spec.positions is not None))
    value = g.pad(g.linear(x, spec.value))
    if truncate:
        query = g.linear(g.truncate(x), spec.query)
        return g.linear(g.first_token_attention(query, key, value, spec), spec.output), key
    query = g.pad(g.linear(x, spec.query))
    query, key = positions.rotate(g, query, spec), positions.rotate(g, key, spec)
    context = g.attention(query, key, value, spec, positions.attention_bias(g, query, key, spec))
    return g.linear(g.unpad(context, spec.value.weight.shape[1]), spec.output), key


def position_ids(g: Layout, limit: int, padding_id: int | None) -> str:
    """With a `padding_id`, positions start after it and skip tokens of that id, as in RoBERTa."""
    if padding_id is None:
        return g.positions(limit)
    ids = g.add_input("input_ids")
    padding = g.like(ids, padding_id)
    counted = g.op("Where", g.op("Equal", ids, padding), g.like(ids, 0), g.token_ones())
    so_far = g.unpad(g.op("CumSum", g.pad(counted), g.constant(1)))
    return g.op("Add", g.op("Mul", so_far, counted), padding)
