"""An exit head, in either layout: its logits, and one confidence per row. Higher is surer."""

from collections.abc import Callable

from offramp.graphs.block import mlp
from offramp.graphs.encoder.pooling import mean_pool
from offramp.graphs.layouts.base import Layout
from offramp.graphs.positions import convolve
from offramp.graphs.spec import ExitHead, Readout
from offramp.runtime.tasks import TASKS


def exit_head(g: Layout, x: str, head: ExitHead, task: str, measure: str | None) -> tuple[str, str]:
    """The logits of each row or each token, and the confidence [rows], all in fp32."""
    (state, logits), objective = predict(g, x, head), TASKS[task].objective
    if measure is None:
        return logits, g.op("Sign", g.upcast(g.lengths()))
    if objective in ("ranking", "span"):
        # These logits compete within a query or a row, so a measure cannot score one alone.
        confidence = _scaled(g, logits, head)
    else:
        confidence = CONFIDENCES[measure](g, head, objective, state, logits)
    if head.pooling is None:
        confidence = _row_confidence(g, objective, g.pad(confidence))
    return logits, g.op("Reshape", confidence, g.constant([-1]))


def predict(g: Layout, x: str, head: ExitHead) -> tuple[str, str]:
    """The head's own state and its logits, for each row or each token."""
    x = g.norm(x, head.norm)
    if head.tokens:
        pooled = read_out(g, g.linear_activation(x, head.tokens, "gelu"), head)
        token = g.last_token(x) if head.reads_last else g.first_token(x)
        state = g.op("Gelu", g.op("Add", pooled, g.linear(token, head.first)))
    else:
        state = g.linear_activation(x, head.first, "gelu", upcast=True)
        if head.neighbours:
            state = g.op("Add", state, g.op("Gelu", convolve(g, state, head.neighbours)))
    logits = g.linear(state, head.output)
    if head.skip is None:
        return state, logits
    summary = g.first_token(x)
    if head.mean_share is not None:
        to_mean = g.op("Sub", mean_pool(g, g.upcast(x)), summary)
        summary = g.op("Add", summary, g.op("Mul", to_mean, g.constant(head.mean_share, "float32")))
    return state, g.op("Add", logits, g.linear(summary, head.skip))


def read_out(g: Layout, x: str, head: Readout) -> str:
    """Convolves narrow tokens, pools them, and maps the pools to the state, not yet activated."""
    assert head.pooling and head.pooled  # noqa: PT018
    for number, each in enumerate(head.context):
        x = g.op("Add", x, g.linear_activation(g.with_neighbours(x, 2**number), each, "gelu"))
    pools = g.attention_pool(x, head.pooling)
    if head.context:
        pools = g.op("Concat", pools, g.max_pool(x), axis=1)
    return g.linear(pools, head.pooled)


def _row_confidence(g: Layout, objective: str, scores: str) -> str:
    """The chance that a row's whole answer is right, from its tokens' scores [rows, length, n]."""
    mask, axis = g.unsqueeze(g.mask(), 2), g.constant([1])
    if objective == "span":  # the likeliest start, times the likeliest end
        chances = g.op("Softmax", g.op("Where", mask, scores, g.like(scores, -1e30)), axis=1)
        return g.op("ReduceProd", g.op("ReduceMax", chances, axis, keepdims=0), axis)
    return g.op("ReduceProd", g.op("Where", mask, scores, g.like(scores, 1.0)), axis)


def _meta(g: Layout, head: Readout, objective: str, state: str, logits: str) -> str:
    """CATs' meta consistency classifier: the chance that this exit agrees with the original."""
    if objective == "regression":
        features = [state, logits]
    elif objective == "sigmoid":
        gap = _least_margin(g, logits)
        features = [state, g.op("Sigmoid", logits), g.op("Sigmoid", gap), gap]
    else:
        probabilities = g.op("Softmax", logits)
        best_two = g.op("TopK", logits, g.constant([2]), outputs=2)
        gap = g.op("Sub", _largest(g, best_two), g.op("ReduceMin", best_two, g.constant([-1])))
        features = [state, probabilities, _largest(g, probabilities), gap]
    assert head.meta is not None
    return g.op("Sigmoid", mlp(g, g.op("Concat", *features, axis=-1), head.meta))


def _softmax(g: Layout, head: Readout, objective: str, state: str, logits: str) -> str:
    """The top probability after temperature scaling; for multi-label, the least sure label's."""
    scaled = _scaled(g, logits, head)
    if objective == "sigmoid":
        return g.op("Sigmoid", _least_margin(g, scaled))
    return _largest(g, g.op("Softmax", scaled))


def _scaled(g: Layout, logits: str, head: Readout) -> str:
    assert head.temperature is not None
    return g.op("Div", logits, g.constant(head.temperature, "float32"))


def _largest(g: Layout, x: str) -> str:
    return g.op("ReduceMax", x, g.constant([-1]))


def _least_margin(g: Layout, logits: str) -> str:
    """The smallest distance of any label's logit from the decision boundary at 0."""
    return g.op("ReduceMin", g.op("Abs", logits), g.constant([-1]))


CONFIDENCES: dict[str, Callable[[Layout, Readout, str, str, str], str]] = {
    "meta": _meta,
    "softmax": _softmax,
}
