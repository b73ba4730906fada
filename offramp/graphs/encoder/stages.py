"""An encoder's whole ONNX graphs: a layer, a head, or a stage (layers and the head after them).

A graph that starts at layer 1 takes token ids or patches, and any other takes `hidden`. Its outputs
are among `next_hidden`, `logits` or `token_logits`, and `confidence`. Where tokens are merged,
`next_sizes` and `next_lengths` go with `next_hidden`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from offramp.graphs.block import embed
from offramp.graphs.encoder.forward import classify, layer
from offramp.graphs.encoder.heads import exit_head
from offramp.graphs.layouts.base import Layout
from offramp.graphs.layouts.packed import PackedGraph
from offramp.graphs.positions import shifted_ids
from offramp.graphs.spec import EncoderSpec, ExitHead, Linear

NewGraph = Callable[[str], Layout]  # makes an empty graph with the given name


class Hidden(NamedTuple):
    """The tokens' states between two layers. In `hidden`, the two parts lie side by side."""

    own: str
    # BART's other stack: the decoder's embedding in its encoder, and then the encoder's output.
    beside: str | None = None


def layer_graph(spec: EncoderSpec, depth: int, layout: NewGraph = PackedGraph) -> bytes:
    g = layout(f"layer_{depth}")
    _output_state(g, spec, _layers(g, spec, depth - 1, depth))
    return g.serialize()


def embedding_graph(spec: EncoderSpec) -> bytes:
    """Packed, for an export that runs the layers in torch."""
    g = PackedGraph("embedding")
    g.add_output("next_hidden", embed(g, spec.embedding), spec.hidden_size)
    return g.serialize()


def tapped_graph(spec: EncoderSpec, depth: int, maps: Sequence[Linear]) -> bytes:
    """A packed fp32 layer that also outputs the input of each of `maps`, to fit int8 on."""
    g = PackedGraph(f"layer_{depth}")
    _output_state(g, spec, _layers(g, spec, depth - 1, depth))
    for number, each in enumerate(maps):
        value = g.op("Identity", g.operand_of(each.weight))
        g.add_output(f"operand_{number}", value, each.inputs)
    return g.serialize()


def head_graph(
    spec: EncoderSpec, head: ExitHead, task: str, measure: str, layout: NewGraph = PackedGraph
) -> bytes:
    g = layout("exit_head")
    _output_head(g, spec, *exit_head(g, _input_state(g, spec).own, head, task, measure))
    return g.serialize()


def classifier_graph(spec: EncoderSpec, layout: NewGraph = PackedGraph) -> bytes:
    g = layout("classifier")
    _output_head(g, spec, classify(g, _input_state(g, spec).own, spec))
    return g.serialize()


def exit_stage(
    spec: EncoderSpec,
    done: int,
    depth: int,
    head: ExitHead,
    task: str,
    measure: str | None,
    layout: NewGraph = PackedGraph,
) -> bytes:
    """The layers after `done`, up to `depth`, and that depth's exit head.

    With no `measure`, every row is to leave, and no confidence is worked out.
    """
    g = layout(f"layers_{done + 1}_to_{depth}")
    x = _layers(g, spec, done, depth)
    _output_state(g, spec, x)
    _output_head(g, spec, *exit_head(g, x.own, head, task, measure))
    return g.serialize()


def last_stage(spec: EncoderSpec, done: int, layout: NewGraph = PackedGraph) -> bytes:
    """The layers after `done`, and the checkpoint's classifier."""
    g = layout(f"layers_{done + 1}_to_end")
    x = _layers(g, spec, done, len(spec.layers), spec.ends_on_one_token)
    _output_head(g, spec, classify(g, x.own, spec, truncated=spec.ends_on_one_token))
    return g.serialize()


def gather_graph(spec: EncoderSpec, layout: NewGraph) -> bytes:
    """Writes a GPU's graph that closes the gaps between the states of the rows that stay."""
    g = layout("gather")
    _output_state(g, spec, Hidden(g.hidden_input(spec.state_size)))
    return g.serialize()


def _layers(g: Layout, spec: EncoderSpec, done: int, depth: int, truncate: bool = False) -> Hidden:
    """With `truncate`, the last of these layers computes only each row's first token."""
    x, beside = _input_state(g, spec) if done else _embedded(g, spec)
    if any(one.merge for one in spec.layers[:done]):
        g.sizes = g.add_input("sizes", "float32")
    x = g.share_prefixes(x, spec.hidden_size) if spec.shares_prefixes else x
    for number, one in enumerate(spec.layers[done:depth], done):
        if beside and one.cross and not spec.layers[number - 1].cross:  # the decoder begins
            x, beside = beside, x
        x = layer(g, x, one, truncate and number == depth - 1, beside)
    return Hidden(g.unshare(x, spec.hidden_size) if spec.shares_prefixes else x, beside)


def _embedded(g: Layout, spec: EncoderSpec) -> Hidden:
    own, decoder = embed(g, spec.embedding), spec.decoder_input
    if decoder is None:
        return Hidden(own)
    return Hidden(own, embed(g, decoder.embedding, partial(shifted_ids, g, decoder.start_token)))


def _input_state(g: Layout, spec: EncoderSpec) -> Hidden:
    x = g.hidden_input(spec.state_size)
    return Hidden(*g.halves(x, spec.hidden_size)) if spec.decoder_input else Hidden(x)


def _output_state(g: Layout, spec: EncoderSpec, x: Hidden) -> None:
    both = g.op("Concat", x.own, x.beside, axis=-1) if x.beside else x.own
    g.add_output("next_hidden", both, spec.state_size)
    if g.sizes:
        g.add_output("next_sizes", g.op("Identity", g.sizes))
        g.add_output("next_lengths", g.op("Identity", g.lengths()))


def _output_head(g: Layout, spec: EncoderSpec, logits: str, confidence: str | None = None) -> None:
    g.add_output("token_logits" if spec.pooling == "tokens" else "logits", logits, spec.num_outputs)
    if confidence is not None:
        g.add_output("confidence", confidence)
