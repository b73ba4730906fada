"""How far one text is from another, from 0 to 1. docs/generation.md defines each distance."""

import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import regex
from rapidfuzz.distance import Indel
from sacrebleu.metrics.chrf import CHRF

from offramp.runtime.bundle.certificate import OWN
from offramp.runtime.errors import OfframpError
from offramp.runtime.losses.custom import Function, measured, own_function

DEFAULT = "rouge-l"

_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
UNSPACED = "[[" + "".join(rf"\p{{scx={name}}}" for name in _SCRIPTS) + r"]&&[\p{L}\p{N}]]"
_WORD = regex.compile(rf"{UNSPACED}\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}]--{UNSPACED}]+", regex.V1)
_PIECE = regex.compile(rf"{UNSPACED}\p{{M}}*|[\S--{UNSPACED}]+", regex.V1)
_PUNCTUATION = regex.compile(rf"[\p{{P}}{regex.escape(string.punctuation)}]")
_ARTICLE = regex.compile(r"\b(a|an|the)\b")
_CHRF = CHRF()


@dataclass(frozen=True)
class Distance:
    name: str  # as `--distance` takes it
    words: str  # as the promise names it
    function: Callable[[str, str], object]

    def __call__(self, served: str, other: str) -> float:
        return 0.0 if served == other else measured(self.name, self.function, served, other)

    def risk(self, text: str, references: Sequence[str]) -> float:
        return min(self(text, reference) for reference in references)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).lower()


def _rouge_l(served: str, other: str) -> float:
    """The F measure is twice the longest common subsequence over the two lengths."""
    ids: dict[str, int] = {}
    a, b = (
        [ids.setdefault(w, len(ids)) for w in _WORD.findall(_folded(x))] for x in (served, other)
    )
    return Indel.normalized_distance(a, b) if a and b else 1.0


def _f1(served: str, other: str) -> float:
    """Compares words as SQuAD does, without case, punctuation or English articles."""
    plain = (_ARTICLE.sub(" ", _PUNCTUATION.sub("", _folded(x))) for x in (served, other))
    a, b = (Counter(_PIECE.findall(text)) for text in plain)
    return 1 - 2 * (a & b).total() / (a.total() + b.total()) if a or b else 0.0


def _chrf(served: str, other: str) -> float:
    a, b = (unicodedata.normalize("NFC", text) for text in (served, other))
    return max(0.0, 1 - float(_CHRF.sentence_score(a, [b]).score) / 100)


DISTANCES = {
    distance.name: distance
    for distance in (
        Distance("rouge-l", "1 - ROUGE-L", _rouge_l),
        Distance("f1", "1 - token F1", _f1),
        Distance("chrf", "1 - chrF", _chrf),
        Distance("exact", "0 if identical, else 1", lambda *_: 1),
    )
}


def distance_named(given: Function | str) -> Distance:
    """Looks up a built-in distance, or loads the user's function."""
    if isinstance(given, str) and ":" not in given:
        if given.lower() not in DISTANCES:
            raise OfframpError(
                f"unsupported distance {given!r}; supported: {', '.join(DISTANCES)}, "
                "FILE.py:FUNCTION"
            )
        return DISTANCES[given.lower()]
    name, function = own_function(given)
    return Distance(OWN + name, f"by the function {name}", function)
