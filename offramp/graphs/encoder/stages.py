"""An encoder's whole ONNX graphs: a layer, a head, or a stage (layers and the head after them).

A graph that starts at layer 1 takes token ids or patches, and any other takes `hidden`. Its outputs
are among `next_hidden`, `logits` or `token_logits`, and `confidence`. Where tokens are merged,
`next_sizes` and `next_lengths` go with `next_hidden`.
"""

from collections.abc import Callable, Sequence

from offramp.graphs.block import embed
from offramp.graphs.encoder.forward import classify, layer
from offramp.graphs.encoder.heads import exit_head
from offramp.graphs.layouts.base import Layout
from offramp.graphs.layouts.packed import PackedGraph
from offramp.graphs.spec import EncoderSpec, ExitHead, Linear

NewGraph = Callable[[str], Layout]  # makes an empty graph with the given name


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
    g.add_output("next_hidden", _layers(g, spec, depth - 1, depth), spec.hidden_size)
    for number, each in enumerate(maps):
        value = g.op("Identity", g.operand_of(each.weight))
        g.add_output(f"operand_{number}", value, each.inputs)
    return g.serialize()


def head_graph(
    spec: EncoderSpec, head: ExitHead, task: str, measure: str, layout: NewGraph = PackedGraph
) -> bytes:
    g = layout("exit_head")
    _output_head(g, spec, *exit_head(g, g.hidden_input(spec.hidden_size), head, task, measure))
    return g.serialize()


def classifier_graph(spec: EncoderSpec, layout: NewGraph = PackedGraph) -> bytes:
    g = layout("classifier")
    _output_head(g, spec, classify(g, g.hidden_input(spec.hidden_size), spec))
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
    _output_head(g, spec, *exit_head(g, x, head, task, measure))
    return g.serialize()


def last_stage(spec: EncoderSpec, done: int, layout: NewGraph = PackedGraph) -> bytes:
    """The layers after `done`, and the checkpoint's classifier."""
    g = layout(f"layers_{done + 1}_to_end")
    x = _layers(g, spec, done, len(spec.layers) - 1)
    x = layer(g, x, spec.layers[-1], truncate=spec.ends_on_one_token)
    _output_head(g, spec, classify(g, x, spec, truncated=spec.ends_on_one_token))
    return g.serialize()


def gather_graph(spec: EncoderSpec, layout: NewGraph) -> bytes:
    """Writes a GPU's graph that closes the gaps between the states of the rows that stay."""
    g = layout("gather")
    _output_state(g, spec, g.hidden_input(spec.hidden_size))
    return g.serialize()


def _layers(g: Layout, spec: EncoderSpec, done: int, depth: int) -> str:
    x = g.hidden_input(spec.hidden_size) if done else embed(g, spec.embedding)
    if any(one.merge for one in spec.layers[:done]):
        g.sizes = g.add_input("sizes", "float32")
    for one in spec.layers[done:depth]:
        x = layer(g, x, one)
    return x


def _output_state(g: Layout, spec: EncoderSpec, x: str) -> None:
    g.add_output("next_hidden", x, spec.hidden_size)
    if g.sizes:
        g.add_output("next_sizes", g.op("Identity", g.sizes))
        g.add_output("next_lengths", g.op("Identity", g.lengths()))


def _output_head(g: Layout, spec: EncoderSpec, logits: str, confidence: str | None = None) -> None:
    g.add_output("token_logits" if spec.pooling == "tokens" else "logits", logits, spec.num_outputs)
    if confidence is not None:
        g.add_output("confidence", confidence)
