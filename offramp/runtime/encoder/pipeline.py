"""An encoder's pipeline: tokenizes checked inputs, runs the exit loop, and makes the results."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from offramp.runtime.backends.table import Backend
from offramp.runtime.bundle.certificate import Certificate
from offramp.runtime.bundle.files import Bundle
from offramp.runtime.bundle.schema import ModelInfo, Policy, Terms
from offramp.runtime.encoder.cascade import outcomes, tiers_of
from offramp.runtime.encoder.gate import RiseWatch
from offramp.runtime.encoder.tracker import Outcome
from offramp.runtime.errors import OfframpError, look_up, not_finite
from offramp.runtime.inputs.parsing import Parsed, Text
from offramp.runtime.pipeline import Pipeline
from offramp.runtime.tasks import TASKS, Item, Task

PROBED_TOKENS = 2  # of a row, where each has logits; a canary has no fewer


class EncoderPipeline(Pipeline):
    info: ModelInfo
    task: Task
    audit_backlog = 256

    def __init__(self, bundle: Bundle, policy: Policy, backend: Backend, threads: int) -> None:
        self.info, self.task = bundle.info, task_of(bundle, policy.top_k, policy)
        self.chain = backend.chain(bundle, policy, threads)
        self.batch_classes = self.chain.runner.batch_classes
        # Pictures all have one length, so together they would never reach a GPU's one-row kernels.
        self._probes_alone = policy.most_rows is not None

    def encode(self, given: Parsed, where: str, max_new_tokens: int | None = None) -> Item:
        return self.task.encode(given, where)

    def answer(
        self, items: Sequence[Item], batch_size: int, places: Sequence[int] = ()
    ) -> list[Any]:
        ended = outcomes(self.chain, self.task, items, batch_size)
        found = zip(places or range(len(items)), items, ended, strict=True)
        return [result_of(self.task, item, outcome, f"input {i}") for i, item, outcome in found]

    def warm_up(self, batch_size: int) -> None:
        """An input's rows share a batch, however many they are."""
        task = self.task
        several = (
            task.windows or task.long == "windows" or (task.row_groups and not self.info.vectors)
        )
        self.chain.runner.warm_up(max(batch_size, self.batch_classes[-1] * several))

    def probe(self, rows: Sequence[Text], least_rows: int) -> list[list[float]]:
        items = [self.task.cutting().encode(self.task.canary(row)) for row in rows]
        tokens, stages = [item.rows[0] for item in items], []
        size = least_rows if self._probes_alone else len(rows)
        for tier in tiers_of(self.chain, self.task):
            stages += tier.chain.trace(tokens, size, None, least_rows)
            stages[-1]["logits"] = self.task.probed(stages[-1]["logits"])
        columns = [s[name] for s in stages for name in ("logits", "confidence") if name in s]
        columns = [
            np.array([row[:PROBED_TOKENS].ravel() for row in x]) if x.dtype == object else x
            for x in columns
        ]
        if student := self.chain.student:
            logits, sure = (x.reshape(len(items), -1) for x in student.run(self.task, items))
            columns += [logits, sure[:, 0]]
        if gate := self.chain.gate:
            columns.append(np.array([gate.strangeness([row]) for row in tokens]))
        return list(np.column_stack(columns).tolist())

    def go_live(self, certificate: Certificate) -> None:
        if gate := self.chain.gate:
            gate.watch = RiseWatch(certificate.unfamiliar_share or 0)

    def meaning(self) -> dict[str, Any]:
        task, info = self.task, self.info
        found: dict[str, Any] = task.terms.terms | {
            "activation": info.activation,
            "long": task.long,
        }
        if task.aggregates:
            found |= {"labels": sorted(task.labels), "aggregation": info.aggregation}
        elif task.scored:  # in order, since the inference protocol's `scores` have no names
            found["labels"] = task.labels
        if info.task == "choice":
            prompt = info.tokenization.templates[""]  # its template may hold the day of the export
            found |= {"prompt": prompt.as_given, "system message": prompt.system}
        if info.vectors:
            found |= {f"vectors' {name}": x for name, x in info.vectors.model_dump().items()}
        return found


def task_of(bundle: Bundle, top_k: int | None = None, terms: Terms | None = None) -> Task:
    """Opens a bundle's task, under the `terms` or those that were certified last."""
    info, terms = bundle.info, terms or bundle.newest_terms()
    path = bundle.path(info.tokenization.file)
    return look_up(TASKS, info.task, "task")(info, path, top_k, terms)


def result_of(task: Task, item: Item, outcome: Outcome, where: str) -> Any:
    named = task.info.num_outputs
    for logits in outcome.logits:
        if (outputs := len(logits) if isinstance(logits, list) else logits.shape[-1]) != named:
            raise OfframpError(f"damaged bundle: it names {named} labels for {outputs} outputs")
        if not math.isfinite(sum(logits) if isinstance(logits, list) else logits.sum()):
            raise not_finite(where)
    result = task.result(item, outcome.logits, outcome.depths)
    if outcome.rerun or outcome.unfamiliar:
        return replace(result, rerun=outcome.rerun, unfamiliar=outcome.unfamiliar)
    return result
