"""Zero-shot classification with an NLI model, as transformers' pipeline does it.

A text makes one row with each label's hypothesis. The graphs give only the logit of entailment, so
the labels compete as a reranker's candidates do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.inputs.tokenizer import Tokens
from offramp.runtime.tasks.base import OF_SCORES, Item, log_softmax, scores_of
from offramp.runtime.tasks.labels import Classification
from offramp.runtime.tasks.ranking import Compete, falling, order_of

HYPOTHESIS = "This example is {}."  # the pipeline's
MOST_LABELS = 1_000


@dataclass(frozen=True, kw_only=True)
class ZeroShot(Classification):
    unprinted = ()


def check_label_list(labels: Sequence[object], task: str) -> None:
    if not all(isinstance(label, str) and label.strip() for label in labels):
        raise OfframpError("a label must be a text that is not empty")
    if not 2 <= len(labels) <= MOST_LABELS:
        raise OfframpError(
            f"{task} needs from 2 to {MOST_LABELS:,} labels, and has {len(labels):,}; give "
            "--label once for each"
        )
    if twice := [label for label in labels if labels.count(label) > 1]:
        raise OfframpError(f"the label {twice[0]!r} is given twice")


def check_terms(labels: Sequence[object], hypothesis: object) -> None:
    check_label_list(labels, "zero-shot")
    around = hypothesis.split("{}") if isinstance(hypothesis, str) else []
    if len(around) != 2 or set("{}") & set("".join(around)):
        raise OfframpError(
            f"a hypothesis needs one {{}} for the label and no other brace, got {hypothesis!r}"
        )


class ClassifyZeroShot(Compete):
    kind = Kind.TEXTS
    outputs = {"label": "BYTES", "scores": "FP32"} | OF_SCORES
    labelled = one_label = has_student = True

    def open(self, path: Path) -> None:
        super().open(path)
        check_terms(self.labels, template := self.terms.hypothesis or "")
        self._hypotheses = [template.replace("{}", label) for label in self.labels]
        limit = self.info.tokenization.max_length
        room = limit - self.tokenizer.pair.specials
        for label, hypothesis in zip(self.labels, self._hypotheses, strict=True):
            if len(self.tokenizer.first_ids(hypothesis, room)) == room:
                raise OfframpError(
                    f"the hypothesis for {label[:80]!r} leaves a text no room in {limit} tokens"
                )

    @property
    def labels(self) -> tuple[str, ...]:
        return self.terms.labels

    def encode(self, given: Text, where: str = "an input") -> Item:
        """The rows lie window by window, with one for each label."""
        rows = list(self.tokenizer.pairs(given.text, self._hypotheses, where))
        if any(row.truncated for row in rows) and self.reads_on(where):
            rows = self.tokenizer.windows(given.text, self._hypotheses, where)
        return Item(rows, top_k=1)

    def distinct_rows(self, item: Item) -> Sequence[Tokens]:
        return item.rows[:: len(self.labels)]

    def texts(self, given: Text) -> list[tuple[str, str | None]]:
        return [(given.text, each) for each in self._hypotheses]

    def log_scores(self, logits: Sequence[Any] | Array, rows: Sequence[int]) -> Array:
        """A row speaks for its own label alone, by its logit of entailment."""
        found = np.full((len(rows), len(self.labels)), -np.inf)
        found[np.arange(len(rows)), np.mod(rows, len(self.labels))] = np.ravel(logits)
        return found

    def nearness(self, logits: Sequence[Any]) -> Array:
        return super().nearness(
            list(log_softmax(np.reshape(logits, (-1, len(self.labels)))).ravel())
        )

    def canary(self, text: Text) -> Text:
        return text

    def result(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> ZeroShot:
        """In a window, no label that left early scores above one that went on."""
        raw, count, windows = [float(each[0]) for each in logits], len(self.labels), []
        for at in range(0, len(raw), count):
            order = order_of(own := raw[at : at + count], depths[at : at + count])
            windows.append(falling(own, order))
        scores = scores_of(np.array(windows), "softmax").mean(0).tolist()
        best = order[0] if len(windows) == 1 else scores.index(max(scores))
        return ZeroShot(
            label=self.labels[best],
            score=scores[best],
            scores=dict(zip(self.labels, scores, strict=True)),
            exit_layer=max(depths),
            truncated=item.truncated,
        )
