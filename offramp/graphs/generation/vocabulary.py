"""From features to the next token: under the checkpoint's rules, exactly or through the screen."""

from collections.abc import Callable

from offramp.graphs.builder import Graph, Shape
from offramp.graphs.generation.layout import Choosing
from offramp.graphs.layouts.base import Layout
from offramp.graphs.spec import GeneratorSpec, Vocabulary
from offramp.runtime.generation.schema import Rules


def choose(g: Layout, features: str, spec: GeneratorSpec, how: Choosing, gap: bool) -> None:
    """Outputs the best token or, for beams, as many as a search can need."""
    rules, beams, screen = how.rules, how.beams, spec.screen if how.screen else None
    size = spec.vocabulary.weight.shape[0]
    # Enough for a full set of beams, even if every stop token is among them.
    wanted = min(size, (1 + max(1, len(rules.eos_token_id))) * beams.num_beams) if beams else 1
    ids = None

    def among(whole: str) -> str:
        return whole if ids is None else g.op("GatherElements", whole, ids, axis=1)

    if screen is None:
        scores = _all_scores(g, features, spec.vocabulary)
        scores = g.op("LogSoftmax", scores) if beams else scores
    else:
        rough = g.linear(g.linear(features, screen.reduce), screen.expand)
        count = min(size, max(screen.candidates, 4 * wanted))
        ids = _highest(g, ruled(g, rough, rules, size, among), count)
        scores = _some_scores(g, features, spec.vocabulary, ids)
        if beams:  # the screen says what share the candidates have, of forbidden tokens too
            # A sum and a logarithm would round by the number of rows.
            share = g.op("Sub", among(g.op("LogSoftmax", rough)), g.op("LogSoftmax", among(rough)))
            scores = g.op("Add", g.op("LogSoftmax", scores), share)
    scores = ruled(g, scores, rules, size, among)
    scores = g.op("LogSoftmax", scores) if beams and beams.renormalize_logits else scores
    score, token = g.ops("TopK", scores, g.constant([wanted]), outputs=2)
    token = token if ids is None else g.op("GatherElements", ids, token, axis=1)
    shape: Shape = ["rows", wanted] if beams else ["rows"]
    for name, value, dtype in (("score", score, "float32"), ("token", token, "int64")):
        g.output(name, value if beams else g.op("Reshape", value, g.constant([-1])), shape, dtype)
    if gap:
        output_gap(g, scores)


def _highest(g: Graph, scores: str, count: int) -> str:
    """Gives each row's `count` tokens with the highest scores, in any order."""
    return g.ops("TopK", scores, g.constant([count]), outputs=2, sorted=0)[1]


def output_gap(g: Graph, scores: str) -> None:
    top = g.op("TopK", g.op("Softmax", scores), g.constant([2]), outputs=2)
    first, second = (g.op("Gather", top, g.constant(i), axis=1) for i in (0, 1))
    g.output("softmax", g.op("Sub", first, second), ["rows"])


def _all_scores(g: Graph, features: str, spec: Vocabulary) -> str:
    scores = g.op("Gemm", features, g.weight(spec.weight), transB=1)
    return scores if spec.bias is None else g.op("Add", scores, g.weight(spec.bias))


def _some_scores(g: Graph, features: str, spec: Vocabulary, ids: str) -> str:
    last = g.constant([2])
    rows = g.op("Gather", g.weight(spec.weight), ids)  # [rows, candidates, width]
    scores = g.op("Squeeze", g.op("MatMul", rows, g.op("Unsqueeze", features, last)), last)
    if spec.bias is None:
        return scores
    return g.op("Add", scores, g.op("Gather", g.weight(spec.bias), ids))


def penalized(g: Graph, scores: str, penalty: str) -> str:
    """Applies transformers' repetition penalty, which lowers a score of either sign."""
    negative = g.op("Less", scores, g.constant(0.0, "float32"))
    return g.op("Where", negative, g.op("Mul", scores, penalty), g.op("Div", scores, penalty))


def ruled(g: Graph, scores: str, rules: Rules, size: int, among: Callable[[str], str]) -> str:
    """`among` takes a value for every token to the tokens that `scores` is about."""
    if rules.penalizes:
        scores = penalized(g, scores, among(g.input("penalty", "float32", ["rows", size])))
    if rules.bans:
        scores = g.op("Add", scores, among(g.input("bans", "float32", ["rows", size])))
    return scores
