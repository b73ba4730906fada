"""Whole ONNX graphs of a decoder: a run of layers with what follows it, a head, the vocabulary.

A graph that starts at layer 1 takes `input_ids`; any other takes `hidden` and `skipped`. One that
ends at the last layer or in an exit gives `features` for each new token, or for a prompt's last.
"""

from collections.abc import Collection

from offramp.graphs.builder import Graph
from offramp.graphs.generation import blocks
from offramp.graphs.generation.decoder import layer
from offramp.graphs.generation.spec import Exit, GeneratorSpec
from offramp.graphs.generation.vocabulary import Choosing, choose


def stage_graph(
    spec: GeneratorSpec,
    done: int,
    depth: int,
    head: Exit | None = None,
    measures: Collection[str] = (),
) -> bytes:
    """The layers after `done`, up to `depth`. `softmax` comes from the vocabulary's graph."""
    g = Graph(f"layers_{done + 1}_to_{depth}")
    previous, x = _layers(g, spec, done, depth)
    if depth == len(spec.decoder.blocks):
        _output_features(g, spec, _last_features(g, spec, x))
        return g.serialize()
    g.output("next_hidden", x, ["tokens", spec.decoder.width])
    if head is not None:
        _exit(g, spec, _newest(g, spec, x), head, "classifier" in measures)
    if "saturation" in measures:
        units = (g.op("LpNormalization", _newest(g, spec, state)) for state in (previous, x))
        cosine = g.op("ReduceSum", g.op("Mul", *units), g.constant([1]), keepdims=0)
        g.output("saturation", cosine, ["rows"])
    return g.serialize()


def whole_graph(spec: GeneratorSpec, how: Choosing) -> bytes:
    """Every layer and the vocabulary, for a decoder with no exits."""
    g = Graph("decoder")
    _, x = _layers(g, spec, 0, len(spec.decoder.blocks))
    features = _last_features(g, spec, x)
    choose(g, features, spec, how)
    return g.serialize()


def vocabulary_graph(spec: GeneratorSpec, how: Choosing, gap: bool) -> bytes:
    """One engine for all exits, since each engine keeps its own packed copy of a weight."""
    g = Graph("vocabulary")
    features = g.input("features", "float32", ["rows", spec.decoder.width])
    choose(g, features, spec, how, gap)
    return g.serialize()


def head_graph(spec: GeneratorSpec, head: Exit) -> bytes:
    g = Graph("exit_head")
    _exit(g, spec, g.input("hidden", "float32", ["rows", spec.decoder.width]), head, True)
    return g.serialize()


def _layers(g: Graph, spec: GeneratorSpec, done: int, depth: int) -> tuple[str, str]:
    """The states before and after the last of these layers."""
    stack, skipped = spec.decoder, None
    if done:
        x = g.input("hidden", "float32", ["tokens", stack.width])
        skipped = g.input("skipped", "float32", ["skipped_tokens", stack.width])
    else:
        x = blocks.embed(g, stack, lambda _: g.input("positions", "int64", ["tokens"]))
    for number in range(done + 1, depth + 1):
        previous, x = x, layer(g, x, skipped, stack, number)
    return previous, x


def _newest(g: Graph, spec: GeneratorSpec, x: str) -> str:
    """Only a decoder-only model reads a prompt, of which one token is scored."""
    return x if spec.encoder else g.op("Gather", x, g.input("newest", "int64", ["rows"]))


def _last_features(g: Graph, spec: GeneratorSpec, x: str) -> str:
    return blocks.norm(g, _newest(g, spec, x), spec.decoder.last_norm)


def _exit(g: Graph, spec: GeneratorSpec, x: str, head: Exit, classifier: bool) -> None:
    normed = blocks.norm(g, x, head.norm)
    both = g.op("Concat", normed, g.op("Relu", blocks.dense(g, normed, head.up)), axis=1)
    _output_features(g, spec, blocks.dense(g, both, head.features))
    if classifier:
        logit = blocks.dense(g, g.op("Relu", blocks.dense(g, both, head.judge)), head.verdict)
        g.output("classifier", g.op("Reshape", g.op("Sigmoid", logit), g.constant([-1])), ["rows"])


def _output_features(g: Graph, spec: GeneratorSpec, features: str) -> None:
    g.output("features", features, ["rows", spec.decoder.width])
