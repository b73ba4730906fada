"""Scores texts against their references: BLEU, ROUGE-L and F1, from 0 to 100."""

from collections.abc import Sequence

import numpy as np
import regex
from sacrebleu.metrics.bleu import BLEU

from offramp.runtime.losses.distances import DISTANCES, UNSPACED

_UNSPACED = regex.compile(rf"{UNSPACED}\p{{M}}*", regex.V1)


def quality(texts: Sequence[str | None], references: Sequence[Sequence[str]]) -> dict[str, float]:
    if not texts:
        return {}
    pairs = [(text or "", wanted) for text, wanted in zip(texts, references, strict=True)]
    # One stream for each reference. Repeating a row's last one changes no count.
    streams = [
        [_spaced(wanted[min(index, len(wanted) - 1)]) for _, wanted in pairs]
        for index in range(max(map(len, references)))
    ]
    scores = {"bleu": BLEU(force=True).corpus_score([_spaced(x) for x, _ in pairs], streams).score}
    for name in ("rouge-l", "f1"):
        scores[name] = 100 * (1 - float(np.mean([DISTANCES[name].risk(*pair) for pair in pairs])))
    return scores


def _spaced(text: str) -> str:
    """BLEU counts words, which in a script without spaces are its characters."""
    return _UNSPACED.sub(r" \g<0> ", text)
