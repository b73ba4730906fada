"""An encoder's pipeline: tokenizes checked inputs, runs the exit loop, and makes the results."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from offramp.runtime.backends import Backend
from offramp.runtime.bundle import Bundle
from offramp.runtime.errors import OfframpError, look_up, not_finite
from offramp.runtime.inputs import Parsed, Text
from offramp.runtime.schema import Policy, Terms
from offramp.runtime.tasks import TASKS, Item, Task
from offramp.runtime.tracker import Outcome, outcomes

PROBED_TOKENS = 2  # of a row, where each has logits; a canary has no fewer


class EncoderPipeline:
    def __init__(self, bundle: Bundle, policy: Policy, backend: Backend, threads: int) -> None:
        self.info, self.task = bundle.info, task_of(bundle, policy.top_k, policy)
        self.chain = backend.chain(bundle, policy, threads)
        self.tiers = self.chain.runner.tiers
        # Pictures all have one length, so together they would never reach a GPU's one-row kernels.
        self._probes_alone = policy.most_rows is not None

    def predict(self, inputs: Sequence[Parsed], batch_size: int) -> list[Any]:
        return self.answer(self.encode(inputs), batch_size)

    def encode(self, inputs: Sequence[Parsed]) -> list[Item]:
        return [self.task.encode(given, f"input {i}") for i, given in enumerate(inputs)]

    def answer(self, items: Sequence[Item], batch_size: int) -> list[Any]:
        found = enumerate(
            zip(items, outcomes(self.chain, self.task, items, batch_size), strict=True)
        )
        return [result_of(self.task, item, outcome, f"input {i}") for i, (item, outcome) in found]

    def warm_up(self, batch_size: int) -> None:
        """An input's rows share a batch, however many they are."""
        several = self.task.row_groups and not self.info.vectors
        self.chain.runner.warm_up(max(batch_size, self.tiers[-1] * several))

    def probe(self, rows: Sequence[Text], least_rows: int) -> list[list[float]]:
        tokens = [self.task.encode(self.task.canary(row)).rows[0] for row in rows]
        chains = [self.chain, self.chain.finer()] if self.chain.rerun else [self.chain]
        size = least_rows if self._probes_alone else len(rows)
        stages = [x for chain in chains for x in chain.trace(tokens, size, None, least_rows)]
        stages[-1]["logits"] = self.task.probed(stages[-1]["logits"])
        columns = [s[name] for s in stages for name in ("logits", "confidence") if name in s]
        columns = [
            np.array([row[:PROBED_TOKENS].ravel() for row in x]) if x.dtype == object else x
            for x in columns
        ]
        return list(np.column_stack(columns).tolist())


def task_of(bundle: Bundle, top_k: int | None = None, terms: Terms | None = None) -> Task:
    """With no `terms`, those that were certified last."""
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
    return replace(result, rerun=True) if outcome.rerun else result
