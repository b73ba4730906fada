"""The student's graph. It runs on the host for every backend, so it has one layout."""

from offramp.graphs.encoder.heads import CONFIDENCES, read_out
from offramp.graphs.layouts.packed import PackedGraph
from offramp.graphs.spec import StudentSpec
from offramp.runtime.tasks import TASKS


def student_graph(spec: StudentSpec, task: str, measure: str) -> bytes:
    """Writes a graph from token ids to `logits` and `confidence`, for each row."""
    g = PackedGraph("student")
    x = g.upcast(g.op("Gather", g.weight(spec.words), g.add_input("input_ids")))
    if spec.types:
        x = g.op("Add", x, g.op("Gather", g.weight(spec.types), g.add_input("token_type_ids")))
    state = g.op("Gelu", read_out(g, x, spec))
    logits = g.linear(state, spec.output)
    objective = "softmax" if spec.terms.labels else TASKS[task].objective
    confidence = CONFIDENCES[measure](g, spec, objective, state, logits)
    if spec.terms.labels:  # it has learned only their differences, and a guard reads each alone
        logits = g.op("LogSoftmax", logits)
    g.add_output("logits", logits, spec.output.outputs)
    g.add_output("confidence", g.op("Reshape", confidence, g.constant([-1])))
    return g.serialize()
