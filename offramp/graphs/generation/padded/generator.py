"""A decoder's whole graphs, as in `offramp.graphs.generation.stages`. They have no screen."""

import math
from collections.abc import Collection

from offramp.graphs.generation.padded import blocks, decoder
from offramp.graphs.generation.spec import Exit, GeneratorSpec, Vocabulary
from offramp.graphs.generation.vocabulary import Choosing, output_gap, penalized
from offramp.graphs.layouts.padded import Dialect, PaddedGraph
from offramp.runtime.generation.schema import Rules


def stage_graph(
    dialect: Dialect,
    capacity: int,
    spec: GeneratorSpec,
    done: int,
    depth: int,
    head: Exit | None = None,
    measures: Collection[str] = (),
) -> bytes:
    g = PaddedGraph(f"layers_{done + 1}_to_{depth}", dialect)
    previous, x = _layers(g, spec, done, depth, capacity)
    if depth == len(spec.decoder.blocks):
        g.add_output("features", _last_features(g, spec, x), spec.decoder.width)
        return g.serialize()
    g.add_output("next_states", x, spec.decoder.width)
    if head is not None:
        _exit(g, _newest(g, spec, x), head, "classifier" in measures)
    if "saturation" in measures:
        a, b = (_newest(g, spec, state) for state in (previous, x))
        ab, aa, bb = (_sum(g, g.op("Mul", *pair)) for pair in ((a, b), (a, a), (b, b)))
        g.add_output("saturation", g.op("Div", ab, g.op("Mul", g.op("Sqrt", aa), g.op("Sqrt", bb))))
    return g.serialize()


def whole_graph(dialect: Dialect, capacity: int, spec: GeneratorSpec, how: Choosing) -> bytes:
    assert how == Choosing(how.rules)  # no screen and no beams
    g = PaddedGraph("decoder", dialect)
    _, x = _layers(g, spec, 0, len(spec.decoder.blocks), capacity)
    _choose(g, _last_features(g, spec, x), spec.vocabulary, how.rules, gap=False)
    return g.serialize()


def vocabulary_graph(dialect: Dialect, spec: GeneratorSpec, how: Choosing, gap: bool) -> bytes:
    assert how == Choosing(how.rules)  # no screen and no beams
    g = PaddedGraph("vocabulary", dialect)
    _choose(
        g, g.add_input("features", "float32", spec.decoder.width), spec.vocabulary, how.rules, gap
    )
    return g.serialize()


def head_graph(dialect: Dialect, spec: GeneratorSpec, head: Exit) -> bytes:
    g = PaddedGraph("exit_head", dialect)
    _exit(g, _newest(g, spec, g.add_input("states", "float32", spec.decoder.width)), head, True)
    return g.serialize()


def _layers(
    g: PaddedGraph, spec: GeneratorSpec, done: int, depth: int, capacity: int
) -> tuple[str, str]:
    """The states before and after the last of these layers."""
    stack = spec.decoder
    if done:
        x = g.add_input("states", "float32", stack.width)
    else:
        x = blocks.embed(
            g, stack, g.add_input("tokens"), lambda _: g.op("Transpose", decoder.positions(g))
        )
    for number in range(done + 1, depth + 1):
        previous, x = x, decoder.layer(g, x, stack, number, capacity)
        if done:
            x = g.op("Where", g.unsqueeze(g.add_input("live", "bool"), 2), x, previous)
    return previous, x


def _newest(g: PaddedGraph, spec: GeneratorSpec, x: str) -> str:
    flat = g.op("Reshape", x, g.constant([-1, spec.decoder.width]))
    return g.op("Gather", flat, g.add_input("newest"))


def _last_features(g: PaddedGraph, spec: GeneratorSpec, x: str) -> str:
    return g.norm(_newest(g, spec, x), spec.decoder.last_norm)


def _exit(g: PaddedGraph, x: str, head: Exit, classifier: bool) -> None:
    normed = g.downcast(g.norm(x, head.norm))
    both = g.op("Concat", normed, g.op("Relu", g.linear(normed, head.up)), axis=1)
    g.add_output("features", g.upcast(g.linear(both, head.features)), head.features.outputs)
    if classifier:
        logit = g.linear(g.op("Relu", g.upcast(g.linear(both, head.judge))), head.verdict)
        g.add_output("classifier", g.op("Reshape", g.op("Sigmoid", logit), g.constant([-1])))


def _choose(g: PaddedGraph, features: str, spec: Vocabulary, rules: Rules, gap: bool) -> None:
    narrow = g.downcast(features)
    scores = g.upcast(g.op("Gemm", narrow, g.like(narrow, spec.weight), transB=1))
    if spec.bias is not None:
        scores = g.op("Add", scores, g.weight(spec.bias))
    scores = _ruled(g, scores, rules, spec.weight.shape[0])
    token = g.op("ArgMax", scores, axis=1)
    g.add_output("token", g.op("Reshape", token, g.constant([-1])))
    # A GPU's maximum may pass over NaN. This is 0 where the features are finite, and else NaN.
    total = _sum(g, g.upcast(narrow))
    best = g.op("ReduceMax", scores, g.constant([1]), keepdims=0)
    g.add_output("score", g.op("Add", best, g.op("Sub", total, total)))
    if gap:
        output_gap(g, scores)


def _ruled(g: PaddedGraph, scores: str, rules: Rules, size: int) -> str:
    """The rules come as `rules.lists`, whose spare places name a column that is added here."""
    if not (rules.penalizes or rules.bans):
        return scores

    def at(x: str, tokens: str) -> str:
        return g.op("GatherElements", x, tokens, axis=1)

    def with_values(x: str, tokens: str, values: str) -> str:
        return g.op("ScatterElements", x, tokens, values, axis=1)

    x = g.op("Concat", scores, g.op("Gather", scores, g.constant([0]), axis=1), axis=1)
    if rules.penalizes:
        repeated, penalty = g.add_input("repeated"), g.like(x, rules.repetition_penalty)
        x = with_values(x, repeated, penalized(g, at(x, repeated), penalty))
    if rules.bans:
        zero, never = g.like(x, 0.0), g.like(x, -math.inf)
        banned, forced = g.add_input("banned"), g.unsqueeze(g.add_input("forced"), 1)
        others = g.op("Where", g.op("Equal", forced, g.like(forced, size)), zero, never)
        allowed = with_values(g.op("Add", x, others), banned, g.op("Add", at(x, banned), never))
        x = with_values(allowed, forced, at(x, forced))
    return g.op("Slice", x, g.constant([0]), g.constant([size]), g.constant([1]))


def _sum(g: PaddedGraph, x: str) -> str:
    return g.op("ReduceSum", x, g.constant([1]), keepdims=0)
