"""The embedding and the transformer layer, for encoders and decoders and in every layout."""

from collections.abc import Callable

from offramp.graphs import positions
from offramp.graphs.layouts.base import Layout
from offramp.graphs.merging import merge_tokens
from offramp.graphs.ops import ACTIVATIONS, activation
from offramp.graphs.spec import Attention, InputEmbedding, Layer, Linear, Mlp, Norm

# From the states that an attention reads to its heads' contexts, side by side.
Attend = Callable[[str, Attention], str]


def embed(
    g: Layout,
    spec: InputEmbedding,
    ids: Callable[[], str] | None = None,
    places: Callable[[], str] | None = None,
) -> str:
    """Embeds `input_ids`, or other `ids`. A generator gives their `places`; an encoder counts."""
    if spec.patches is not None:
        x = g.embed_patches(spec.patches)
    else:
        assert spec.words is not None
        words = g.weight(spec.words)
        words = g.downcast(words) if spec.words.dtype == "float32" else words  # never a wider copy
        x = g.cast(g.op("Gather", words, ids() if ids else g.add_input("input_ids")), g.state_dtype)
    if spec.word_scale != 1:
        x = g.op("Mul", x, g.like(x, spec.word_scale))
    if spec.types is not None:
        x = g.op("Add", x, g.op("Gather", g.like(x, spec.types), g.add_input("token_type_ids")))
    if (table := spec.positions) is not None:
        at = places() if places else positions.position_ids(g, table.shape[0], spec.padding_id)
        x = g.op("Add", x, g.op("Gather", g.like(x, table), at))
    x = g.norm(x, spec.norm)
    return x if spec.projection is None else g.linear(x, spec.projection)


def layer(
    g: Layout,
    x: str,
    spec: Layer,
    attend: Attend,
    attend_source: Attend | None = None,
    visible: str | None = None,
) -> str:
    """Updates the states `x`. Attention reads `visible`, where that has more tokens than `x`."""

    def before(state: str, norm: Norm | None) -> str:
        return g.block_input(state, norm if spec.norm_first else None)

    def after(state: str, change: str, norm: Norm | None) -> str:
        return g.norm(g.residual(state, change), None if spec.norm_first else norm)

    read = before(visible or x, spec.attention_norm)
    attended = g.linear(attend(read, spec.attention), spec.attention.output)
    y = after(x, g.norm(attended, spec.attention.output_norm), spec.attention_norm)
    if spec.merge:
        y = merge_tokens(g, y, keys(g, read, spec.attention), spec)
    if spec.cross:
        assert attend_source is not None
        context = attend_source(before(y, spec.cross_norm), spec.cross)
        y = after(y, g.linear(context, spec.cross.output), spec.cross_norm)
    y = after(y, mlp(g, before(y, spec.mlp_norm), spec.mlp), spec.mlp_norm)
    if (conv := spec.convolution) is None:
        return y
    convolved = activation(g, positions.convolve(g, x, conv), conv.activation)
    return g.norm(g.op("Add", convolved, y), conv.norm)


def mlp(g: Layout, x: str, spec: Mlp | Linear) -> str:
    if isinstance(spec, Linear):
        return g.linear(x, spec)
    if spec.joined_gate:
        both = g.linear(x, spec.up)
        inner, gate = g.halves(g.upcast(both) if spec.overflows else both, spec.down.inputs)
        inner = g.op("Mul", g.activation(inner, spec.activation), gate)
    else:
        inner = g.linear_activation(x, spec.up, spec.activation, upcast=spec.overflows)
        inner = g.op("Mul", inner, g.linear(x, spec.gate)) if spec.gate else inner
    lowest = None if spec.gated else ACTIVATIONS[spec.activation].lowest
    return g.norm(g.linear(g.norm(inner, spec.norm), spec.down, lowest=lowest), spec.output_norm)


def keys(g: Layout, x: str, spec: Attention) -> str:
    """Gives the keys [rows, length, width] of an attention whose projections are separate."""
    # The key's bias adds the same amount to all of a query's scores, so softmax cancels it. That
    # no longer holds when the key is normalized, or has relative or rotary positions applied.
    return g.pad(g.linear(x, spec.projections[1], bias=bool(spec.positions or spec.key_norm)))
