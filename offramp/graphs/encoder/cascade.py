"""An encoder's whole cascade as one graph. It decides as `runtime.encoder.cascade` does.

Each tier answers all of its rows. The rows that go on are gathered into a branch, which runs only
if there are any, and their answers are then written over the tier's.
"""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import onnx

from offramp.graphs.branches import Branching, Copies
from offramp.runtime.bundle.schema import Curves, GateRule, Policy, Stage, StudentExit
from offramp.runtime.encoder.curves import logit
from offramp.runtime.encoder.gate import read_table
from offramp.runtime.errors import OfframpError
from offramp.runtime.tasks import Task
from offramp.runtime.tasks.labels import Classify

MOST_BYTES = 2**31 - 2**24  # of weights in one protobuf message, which holds the nodes too
BY_ROW = ("lengths", "unfamiliar")  # the other values of a state are by token
State = Mapping[str, str]
Answer = tuple[str, str]  # logits [rows, outputs], and exit layers [rows]


def cascade_graph(folder: Path, policy: Policy, task: Task) -> onnx.ModelProto:
    """Writes a graph from padded token ids to logits, or a vector, and `exit_layer`."""
    sources, info = Copies(folder, policy.all_graphs), task.info
    if sources.size > MOST_BYTES:
        raise OfframpError(f"its weights take {sources.size / 1e9:.1f} GB; one ONNX file holds 2.1")
    g, padded = Branching(sources), ["batch_size", "sequence_length"]
    ids, mask = (g.input(name, "int64", padded) for name in ("input_ids", "attention_mask"))
    typed = info.pairs and info.tokenization.token_types
    types = g.input("token_type_ids", "int64", padded) if typed else g.op("Sub", ids, ids)
    real, limit = g.op("Greater", mask, g.constant(0)), info.tokenization.max_length
    lengths = g.op("ReduceSum", g.cast(real, "int64"), g.constant([1]), keepdims=0)
    # A row that is empty or past the limit is not certified, and fails at this look-up.
    places = g.op("Mod", g.op("Sub", lengths, g.constant(1)), g.constant(2**40))
    lengths = g.op("Gather", g.constant(range(1, limit + 1)), places)
    state = {"lengths": g.named(lengths, f"each_row_must_have_1_to_{limit}_tokens")}
    for name, value in (("input_ids", ids), ("token_type_ids", types)):
        state[name] = g.op("Compress", value, _flat(g, real))
    if policy.gate:
        state["unfamiliar"] = _unfamiliar(g, folder, policy.gate, ids, real, lengths)
    logits, layers = Tiers(policy, task).whole(g, state)
    name = "sentence_embedding" if info.vectors else "logits"
    g.output(name, g.op("Identity", logits), [padded[0], info.num_outputs])
    g.output("exit_layer", g.op("Identity", layers), padded[:1], "int64")
    return g.model()


class Tiers:
    def __init__(self, policy: Policy, task: Task) -> None:
        self._policy, self._task, finest = policy, task, policy.rerun or policy.gate
        self._outputs = task.info.num_outputs
        # With no graph for the finest tier, an unfamiliar row runs the stages and takes no exit.
        self._finest = finest.graph if finest else None

    def whole(self, g: Branching, state: State) -> Answer:
        policy, gated = self._policy, state.get("unfamiliar")
        apart, onward = gated if self._finest else None, None
        if student := policy.student:
            found = g.copy_in(student.graph, state)
            answer = found["logits"], _filled(g, state, 0)
            onward = self._staying(g, state, found, student)
        elif apart:
            shape = g.op("Concat", g.op("Shape", apart), g.constant([self._outputs]), axis=0)
            answer = g.op("ConstantOfShape", shape), _filled(g, state, 0)
        else:
            return self._rerun(g, state, self._stage(0, g, state), None)
        if apart:
            familiar = g.op("Not", apart)
            onward = g.op("And", onward, familiar) if onward else familiar
        assert onward is not None
        answer = _passed_on(g, state, onward, answer, partial(self._stage, 0))
        return self._rerun(g, state, answer, apart)

    def _stage(self, number: int, g: Branching, state: State) -> Answer:
        stage = self._policy.stages[number]
        found = g.copy_in(stage.graph, state)
        answer = found["logits"], _filled(g, state, stage.depth)
        if stage.threshold is None:
            return answer
        passed = {name: state[name] for name in BY_ROW if name in state}
        passed |= {name: found[name] for name in ("hidden", "sizes", "lengths") if name in found}
        staying = self._staying(g, state, found, stage)
        return _passed_on(g, passed, staying, answer, partial(self._stage, number + 1))

    def _finest_tier(self, g: Branching, state: State) -> Answer:
        assert self._finest is not None
        logits = g.copy_in(self._finest, state)["logits"]
        return logits, _filled(g, state, self._task.info.num_layers)

    def _rerun(self, g: Branching, state: State, answer: Answer, apart: str | None) -> Answer:
        """The finest tier takes the rows that ended in doubt, and those that the gate set apart."""
        onward, task = apart, self._task
        if (rerun := self._policy.rerun) and isinstance(task, Classify):
            clear = g.op("GreaterOrEqual", _gap(g, answer[0], task), _double(g, rerun.gap))
            last = g.op("Equal", answer[1], g.constant(task.info.num_layers))
            doubtful = g.op("And", last, g.op("Not", clear))
            onward = g.op("Or", doubtful, apart) if apart else doubtful
        return _passed_on(g, state, onward, answer, self._finest_tier) if onward else answer

    def _staying(self, g: Branching, state: State, found: State, rule: Stage | StudentExit) -> str:
        assert rule.threshold is not None
        logits, confidence = g.cast(found["logits"], "float64"), found["confidence"]
        if rule.curves:
            by_curves = _confidence(g, logits, rule.curves, self._outputs)
            confidence = g.op("Mul", confidence, g.cast(by_curves, "float32"))
        leaving = g.op("Greater", g.cast(confidence, "float64"), _double(g, rule.threshold))
        if rule.ceilings:
            scores = g.op("LogSoftmax", logits) if self._task.one_label else logits
            limits = g.constant(self._task.by_column(rule.ceilings, self._outputs), "float64")
            below = g.cast(g.op("LessOrEqual", scores, limits), "float32")
            leaving = g.op("And", leaving, g.cast(_across(g, "ReduceMin", below), "bool"))
        staying = g.op("Not", leaving)
        return g.op("Or", staying, state["unfamiliar"]) if "unfamiliar" in state else staying


def _passed_on(
    g: Branching,
    state: State,
    onward: str,
    answer: Answer,
    tier: Callable[[Branching, State], Answer],
) -> Answer:
    """Lets `tier` answer the rows that are marked `onward`."""

    def then() -> list[str]:
        lengths = state["lengths"]
        columns = g.op("ReduceMax", lengths, keepdims=0)
        columns = g.op("Range", g.constant(0), columns, g.constant(1))
        real = g.op("Less", columns, _column(g, lengths))
        staying = g.op("And", real, _column(g, onward))
        tokens = _flat(g, g.op("NonZero", g.op("Compress", staying, _flat(g, real))))
        rows = _flat(g, g.op("NonZero", onward))
        own = {n: g.op("Gather", x, rows if n in BY_ROW else tokens) for n, x in state.items()}
        pairs = zip(answer, tier(g, own), strict=True)
        return [g.op("ScatterND", old, _column(g, rows), new) for old, new in pairs]

    some = g.cast(g.op("ReduceMax", g.cast(onward, "int64"), keepdims=0), "bool")
    logits, layers = g.either(some, then, lambda: answer)
    return logits, layers


def _unfamiliar(
    g: Branching, folder: Path, rule: GateRule, ids: str, real: str, lengths: str
) -> str:
    table = g.constant(list(read_table(folder / rule.table)), "float32")
    looked_up = g.op("Gather", table, g.op("Where", real, ids, g.constant(0)))
    total = _across(
        g, "ReduceSum", g.op("Where", real, g.cast(looked_up, "float64"), _double(g, 0))
    )
    count = g.cast(lengths, "float64")
    beyond = g.op("Sub", total, g.op("Mul", _double(g, rule.mean), count))
    return g.op("Greater", g.op("Div", beyond, g.op("Sqrt", count)), _double(g, rule.limit))


def _confidence(g: Branching, logits: str, curves: Curves, outputs: int) -> str:
    chance = _double(g, 1)
    for curve in curves.factors:
        odds = _log_odds(g, logits, curves.activation, curve.output, outputs)
        past = g.op("Sub", odds, _double(g, curve.boundary))
        odds = g.op("Add", g.op("Mul", past, _double(g, curve.slope)), _double(g, curve.intercept))
        sided = g.op("Where", g.op("Less", past, _double(g, 0)), g.op("Neg", odds), odds)
        chance = g.op("Mul", chance, g.op("Sigmoid", sided))
    return chance


def _gap(g: Branching, logits: str, task: Classify) -> str:
    logits, outputs = g.cast(logits, "float64"), task.info.num_outputs
    if not task.thresholds:
        best = g.op("TopK", logits, g.constant([2]), outputs=2)
        return g.op("Sub", _across(g, "ReduceMax", best), _across(g, "ReduceMin", best))
    odds = {x: _log_odds(g, logits, task.info.activation, x, outputs) for x in task.thresholds}
    gaps = (g.op("Sub", odds[x], _double(g, logit(score))) for x, score in task.thresholds.items())
    return g.op("Min", *(g.op("Abs", each) for each in gaps))


def _log_odds(g: Branching, logits: str, activation: str, output: int | None, outputs: int) -> str:
    """Does what `curves.log_odds` does."""
    if output is None:
        if activation == "sigmoid":
            return _across(g, "ReduceMin", g.op("Abs", logits))
        falling = g.op("TopK", logits, g.constant([outputs]), outputs=2)
        return g.op("Abs", _log_odds(g, falling, activation, 0, outputs))
    own = g.op("Gather", logits, g.constant(output), axis=1)
    if activation == "sigmoid":
        return own
    others = g.op("Gather", logits, g.constant([x for x in range(outputs) if x != output]), axis=1)
    return g.op("Sub", own, _across(g, "ReduceLogSumExp", others))


def _filled(g: Branching, state: State, value: int) -> str:
    return g.op("Expand", g.constant(value), g.op("Shape", state["lengths"]))


def _across(g: Branching, reduction: str, x: str) -> str:
    return g.op(reduction, x, g.constant([1]), keepdims=0)


def _flat(g: Branching, x: str) -> str:
    return g.op("Reshape", x, g.constant([-1]))


def _column(g: Branching, x: str) -> str:
    return g.op("Unsqueeze", x, g.constant([1]))


def _double(g: Branching, value: float) -> str:
    return g.constant(value, "float64")
