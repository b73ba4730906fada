"""A generator's whole ONNX graphs: its encoder, a run of decoder layers, an exit, the vocabulary.

A stage that starts at layer 1 takes token ids, and any other takes states. One that ends at the
last layer or in an exit gives `features` for each new token, or for a prompt's last.
"""

from collections.abc import Callable, Collection
from functools import cache, partial

from offramp.graphs.block import embed, layer
from offramp.graphs.generation.layout import Choosing, GeneratorLayout
from offramp.graphs.generation.packed import PackedGenerator
from offramp.graphs.spec import GeneratorSpec, Stack, TokenExit

NewGenerator = Callable[[str], GeneratorLayout]  # makes an empty graph with the given name


def encoder_graph(stack: Stack, layout: NewGenerator = PackedGenerator) -> bytes:
    """The graph from an input's tokens to the encoder's states, `memory`."""
    g = layout("encoder")
    x = embed(g, stack.embedding)
    for each in stack.layers:
        x = layer(g, x, each, g.attend_encoder)
    g.add_output("memory", g.norm(x, stack.final_norm), stack.hidden_size)
    return g.serialize()


def cross_graph(decoder: Stack, layout: NewGenerator = PackedGenerator) -> bytes:
    """The graph from `memory` to `source_key_N` and `source_value_N`, for each decoder layer N."""
    g = layout("cross_attention")
    memory = g.downcast(g.add_input("memory", "float32", decoder.hidden_size))
    for number, each in enumerate(decoder.layers, 1):
        assert each.cross is not None
        halves = g.halves(g.linear(memory, each.cross.projections[1]), each.cross.widths[1])
        for name, half in zip(("key", "value"), halves, strict=True):
            g.output_source(f"source_{name}_{number}", half, each.cross)
    return g.serialize()


def stage_graph(
    spec: GeneratorSpec,
    done: int,
    depth: int,
    head: TokenExit | None = None,
    measures: Collection[str] = (),
    layout: NewGenerator = PackedGenerator,
    features: bool = True,
) -> bytes:
    """The layers after `done`, up to `depth`. `softmax` comes from the vocabulary's graph.

    An exit with no `features` leaves them to a `head_graph`, for the tokens that take it.
    """
    g, width = layout(f"layers_{done + 1}_to_{depth}"), spec.decoder.hidden_size
    previous, x = _layers(g, spec, done, depth)
    if depth == len(spec.decoder.layers):
        g.add_output("features", _last_features(g, spec.decoder, x), width)
        return g.serialize()
    g.add_output(f"next_{g.state}", x, width)
    if head is not None:
        _exit(g, g.newest(x, width), spec.decoder, head, features, "classifier" in measures)
    if "saturation" in measures:
        g.add_output("saturation", g.cosine(g.newest(previous, width), g.newest(x, width)))
    return g.serialize()


def whole_graph(
    spec: GeneratorSpec, how: Choosing, layout: NewGenerator = PackedGenerator
) -> bytes:
    """Writes every layer and the vocabulary as one graph, for a decoder with no exits."""
    g = layout("decoder")
    _, x = _layers(g, spec, 0, len(spec.decoder.layers))
    g.choose(_last_features(g, spec.decoder, x), spec, how, gap=False)
    return g.serialize()


def vocabulary_graph(
    spec: GeneratorSpec, how: Choosing, gap: bool, layout: NewGenerator = PackedGenerator
) -> bytes:
    """Writes one graph for all exits, since each engine packs its own copy of a weight."""
    g = layout("vocabulary")
    g.choose(g.add_input("features", "float32", spec.decoder.hidden_size), spec, how, gap)
    return g.serialize()


def head_graph(
    spec: GeneratorSpec,
    head: TokenExit,
    layout: NewGenerator = PackedGenerator,
    classifier: bool = True,
) -> bytes:
    g = layout("exit_head")
    _exit(g, g.head_input(spec.decoder.hidden_size), spec.decoder, head, True, classifier)
    return g.serialize()


def _layers(g: GeneratorLayout, spec: GeneratorSpec, done: int, depth: int) -> tuple[str, str]:
    """Returns the states before and after the last of these layers."""
    stack, width = spec.decoder, spec.decoder.hidden_size
    g.steps_only = spec.encoder is not None
    x = g.add_input(g.state, "float32", width) if done else g.embed_new(stack.embedding)
    for number in range(done + 1, depth + 1):
        own, source = partial(g.attend_cached, number), partial(g.attend_source, number)
        visible = g.with_skipped(x, width) if done else x
        previous, x = x, layer(g, x, stack.layers[number - 1], own, source, visible)
        x = g.unless_exited(x, previous) if done else x
    return previous, x


def _last_features(g: GeneratorLayout, decoder: Stack, x: str) -> str:
    return g.norm(g.newest(x, decoder.hidden_size), decoder.final_norm)


def _exit(
    g: GeneratorLayout, x: str, decoder: Stack, head: TokenExit, features: bool, classifier: bool
) -> None:
    @cache
    def read(width: int) -> str:
        """Gives the normed state, and beside it the adapter's inner one if `width` has room."""
        if head.up is None or width == head.up.inputs:
            return g.downcast(g.norm(x, head.norm))
        normed = read(head.up.inputs)
        return g.op("Concat", normed, g.op("Relu", g.linear(normed, head.up)), axis=1)

    if features and (adapter := head.features):
        g.add_output("features", g.upcast(g.linear(read(adapter.inputs), adapter)), adapter.outputs)
    elif features:  # a value can be only one output, and the state itself is another
        own = g.norm(x, decoder.final_norm) if decoder.final_norm else g.op("Identity", x)
        g.add_output("features", own, decoder.hidden_size)
    if classifier:
        judged = g.op("Relu", g.upcast(g.linear(read(head.judge.inputs), head.judge)))
        chance = g.op("Sigmoid", g.linear(judged, head.verdict))
        g.add_output("classifier", g.op("Reshape", chance, g.constant([-1])))
