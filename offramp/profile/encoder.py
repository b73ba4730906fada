"""An encoder under the profiler."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from offramp.calibrate.encoder.conditions.criteria import Criterion
from offramp.calibrate.encoder.conditions.selection import Conditions
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.encoder.workbench import EncoderWorkbench
from offramp.calibrate.plan import PRECISION, Plan
from offramp.calibrate.settings import Settings
from offramp.data.rows import Row
from offramp.profile.schema import EXITS_ALONE
from offramp.profile.spans import RERUN, STUDENT, TOKENIZATION, UNFAMILIAR, Patched, Recorder
from offramp.profile.systems import Systems, unsplit
from offramp.profile.tolerance_curve import MOST_SHOWN, Outlook, Shown, estimated
from offramp.runtime.bundle.certificate import OWN
from offramp.runtime.bundle.files import Bundle
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.losses.table import certified_loss
from offramp.runtime.tasks.embeddings import Embedding
from offramp.runtime.tasks.entities import Entities
from offramp.runtime.tasks.ranking import Ranking

MOST_OF_DOCUMENT = 120  # characters that are shown


class EncoderSystems(Systems):
    timed_rows, weighed_rows = 256, 32
    bench: EncoderWorkbench

    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        super().__init__(bundle, settings)
        self.bench = EncoderWorkbench(
            bundle, replace(settings, measure=self.served.measure, margin=self.certificate.margin)
        )
        if self.certificate.answer_only and not self.certificate.loss.startswith(OWN):
            self.bench.loss = certified_loss(bundle.info.task, self.certificate, settings.distance)
        if narrowing := [str(each) for each in self.base.settings if each.narrows]:
            self.without_exits = unsplit(" and ".join(narrowing))

    def rival(self, precision: str) -> Plan:
        return (
            self.base.before(PRECISION + 1) if precision == self.base.precision else Plan(precision)
        )

    def by_lever(self) -> dict[str, Any]:
        found = {self.without_exits: self.policy(self.base)}
        alone = self.served.model_copy(update=dict.fromkeys(("student", "rerun", "gate")))
        if alone != self.served:
            found[EXITS_ALONE] = alone
        return found

    def watch(self, recorder: Recorder, pipeline: Any) -> None:
        runner, names = pipeline.chain.runner, recorder.names
        by_graph = {s.graph: name for s, name in zip(pipeline.chain.stages, names, strict=True)}
        for stage in pipeline.chain.finest:
            by_graph.setdefault(stage.graph, RERUN if pipeline.chain.rerun else UNFAMILIAR)

        def batch(*arguments: Any) -> Any:
            made = runner.batch(*arguments)
            return Patched(
                made, run=lambda graph: recorder.timed(by_graph[graph], made.run, True)(graph)
            )

        encode = recorder.timed(TOKENIZATION, pipeline.task.encode)
        pipeline.task, pipeline.chain = Patched(pipeline.task, encode=encode), copy(pipeline.chain)
        pipeline.chain.runner = Patched(runner, batch=batch)
        if student := pipeline.chain.student:
            pipeline.chain.student = Patched(student, run=recorder.timed(STUDENT, student.run))

    def curve(self, rows: Sequence[Row]) -> Outlook:
        bench, trials = self.bench, EncoderTrials(self.bench, rows, "the rows")
        certificate = self.certificate
        criteria = tuple(Criterion(x.test, x.labels, x.cut) for x in certificate.conditions)
        scales = np.array(
            [certificate.tolerance / each.tolerance for each in certificate.conditions]
        )
        trials.require(Conditions(criteria), scales)  # so they loosen with the tolerance
        curve, items, judge = estimated(certificate, trials), trials.items, trials.judge
        served = bench.run(bench.load(self.served), items, 16)
        losses, shown = judge.losses(served), []
        differing = int(np.count_nonzero(losses))
        for i in np.argsort(-losses, kind="stable")[: min(MOST_SHOWN, differing)].tolist():
            given = rows[i].input
            ours, theirs = (
                _in_words(x, given) for x in (judge.result(i, served[i]), judge.results[i])
            )
            text = given if isinstance(given, Text) else Text(getattr(given, "text", rows[i].where))
            shown.append(Shown(text, theirs, [(ours, max(served[i].depths))], float(losses[i])))
        return Outlook(len(rows), differing, curve, shown)


def _in_words(result: Any, given: Any) -> str:
    if result is None:
        return "not finite"
    if isinstance(result, Ranking):
        return "\n".join(given.documents[i][:MOST_OF_DOCUMENT] for i in result.order[:3])
    if isinstance(result, Entities):
        named = (f"{x.word} ({x.entity_group}, {x.score:.2f})" for x in result.entities)
        return ", ".join(named) or "no entity"
    if isinstance(result, Embedding):
        return ", ".join(f"{x:.3f}" for x in result.embedding[:6]) + ", ..."
    fields = result.to_dict()
    if (answer := fields.get("label", fields.get("answer"))) is None:
        return f"{result.score:.3f}"
    scored = f"{answer} ({result.score:.2f})"
    return (
        f"{', '.join(fields['labels']) or 'no label'}; {scored}" if "labels" in fields else scored
    )
