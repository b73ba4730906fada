"""A generator's whole ONNX graphs: its encoder, a run of decoder layers, an exit, the vocabulary.

A stage that starts at layer 1 takes token ids, and any other takes states. One that ends at the
last layer or in an exit gives `features` for each new token, or for a prompt's last.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import pairwise

from offramp.graphs.block import embed, layer
from offramp.graphs.generation.joined import JoinedGenerator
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
) -> bytes:
    """The layers after `done`, up to `depth`. `softmax` comes from the vocabulary's graph."""
    g, width = layout(f"layers_{done + 1}_to_{depth}"), spec.decoder.hidden_size
    previous, x = _layers(g, spec, done, depth)
    if depth == len(spec.decoder.layers):
        g.add_output("features", _last_features(g, spec.decoder, x), width)
        return g.serialize()
    g.add_output(f"next_{g.state}", x, width)
    if head is not None:
        g.add_output("features", _features(g, g.newest(x, width), spec.decoder, head), width)
        for measure in ("classifier", "saturation"):
            if measure in measures:
                g.add_output(measure, _confidence(g, measure, previous, x, head, width))
    return g.serialize()


def joined_graph(
    spec: GeneratorSpec, heads: Mapping[int, TokenExit], measure: str, how: Choosing
) -> bytes:
    """Writes every layer, the exits with these heads, and the vocabulary as one graph."""
    g, stack, width = JoinedGenerator("decoder"), spec.decoder, spec.decoder.hidden_size
    after = dict(pairwise([0, *sorted(heads), len(stack.layers)]))

    def stage(done: int, x: str | None = None) -> None:
        previous, x = _layers(g, spec, done, depth := after[done], x)
        head = heads.get(depth)
        if head or measure != "softmax":
            g.add_output("next_hidden", x, width)
        if measure == "softmax":  # its check needs the token, so each stage chooses one
            g.choose(_features(g, g.newest(x, width), stack, head), spec, how, gap=bool(head))
        if head:
            read = partial(_confidence, g, measure, previous, x, head, width)
            sure = g.results[measure] if measure == "softmax" else read()
            g.exit(sure, depth, after[depth])

    stage(0)
    for depth in sorted(heads):
        g.if_any_stays(depth, partial(stage, depth))
    if measure != "softmax":
        states = g.newest(g.results["next_hidden"], width)
        features = g.norm(states, stack.final_norm)
        for depth, head in heads.items():
            if head.features:  # an adapter, which runs for those that left there
                left = g.indices(g.op("Equal", g.results["depth"], g.constant(depth)))
                adapted = _features(g, g.op("GatherND", states, left), stack, head)
                features = g.op("ScatterND", features, left, adapted)
        g.choose(features, spec, how, gap=False)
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
    spec: GeneratorSpec, head: TokenExit, layout: NewGenerator = PackedGenerator
) -> bytes:
    g, width = layout("exit_head"), spec.decoder.hidden_size
    x = g.head_input(width)
    g.add_output("features", _features(g, x, spec.decoder, head), width)
    g.add_output("classifier", _chance(g, x, head))
    return g.serialize()


def _layers(
    g: GeneratorLayout, spec: GeneratorSpec, done: int, depth: int, x: str | None = None
) -> tuple[str, str]:
    """Returns the states before and after the last of these layers."""
    stack, width = spec.decoder, spec.decoder.hidden_size
    g.steps_only = spec.encoder is not None
    x = x or (g.add_input(g.state, "float32", width) if done else g.embed_new(stack.embedding))
    for number in range(done + 1, depth + 1):
        own, source = partial(g.attend_cached, number), partial(g.attend_source, number)
        visible = g.with_skipped(x, width) if done else x
        previous, x = x, layer(g, x, stack.layers[number - 1], own, source, visible)
        x = g.unless_exited(x, previous) if done else x
    return previous, x


def _last_features(g: GeneratorLayout, decoder: Stack, x: str) -> str:
    return g.norm(g.newest(x, decoder.hidden_size), decoder.final_norm)


def _features(g: GeneratorLayout, x: str, decoder: Stack, head: TokenExit | None) -> str:
    if head and (adapter := head.features):
        return g.upcast(g.linear(_read(g, x, head, adapter.inputs), adapter))
    # A value can be only one output, and the state itself is another.
    return g.norm(x, decoder.final_norm) if decoder.final_norm else g.op("Identity", x)


def _confidence(
    g: GeneratorLayout, measure: str, previous: str, x: str, head: TokenExit, width: int
) -> str:
    if measure == "saturation":
        return g.cosine(g.newest(previous, width), g.newest(x, width))
    return _chance(g, g.newest(x, width), head)


def _chance(g: GeneratorLayout, x: str, head: TokenExit) -> str:
    """Gives the exit classifier's chance [rows] that the exit names the last layer's token."""
    judged = g.op("Relu", g.upcast(g.linear(_read(g, x, head, head.judge.inputs), head.judge)))
    return g.op("Reshape", g.op("Sigmoid", g.linear(judged, head.verdict)), g.constant([-1]))


def _read(g: GeneratorLayout, x: str, head: TokenExit, width: int) -> str:
    """Gives the normed state, and beside it the adapter's inner one if `width` has room."""
    normed = g.downcast(g.norm(x, head.norm))
    if head.up is None or width == head.up.inputs:
        return normed
    return g.op("Concat", normed, g.op("Relu", g.linear(normed, head.up)), axis=1)
