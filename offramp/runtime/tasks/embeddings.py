"""One vector for a text, as sentence-transformers' `encode` gives it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Kind, Vectors
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.inputs.tokenizer import Tokenizer
from offramp.runtime.tasks.base import OF_RESULTS, Item, Result, Task


@dataclass(frozen=True, kw_only=True)
class Embedding(Result):
    embedding: tuple[float, ...]
    tokens: int  # that were read, with the prompt's and the special ones
    # Only in a test, which asks with each of the model's prompts: the vectors for the others.
    others: tuple[Sequence[float], ...] = field(default=(), repr=False, compare=False)

    unprinted = ("tokens", "others")


def cosines(ones: Array, others: Array) -> Array:
    """Along the last axis. Equal vectors have a cosine of 1, even those that are all zeros."""
    products = (unit(ones) * unit(others)).sum(-1)
    return np.where((ones == others).all(-1), 1.0, products)


def unit(vectors: Array) -> Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12))


class Embed(Task):
    """No head can foresee a vector closely enough, so every row runs all layers."""

    objective = "embedding"
    architecture = ""
    kind = Kind.TEXTS
    outputs = {"embedding": "FP32"} | OF_RESULTS
    exits = False
    row_groups = True  # in a test

    @cached_property
    def vectors(self) -> Vectors:
        assert self.info.vectors is not None
        return self.info.vectors

    def encode(self, given: Text, where: str = "an input") -> Item:
        name, prompts = getattr(given, "prompt_name", None), self.vectors.prompts
        if name is not None and name not in prompts:
            raise OfframpError(
                f"{where}: this model has no prompt {name!r}; it has {', '.join(prompts) or 'none'}"
            )
        prompt = self.vectors.default_prompt if name is None else prompts[name]
        return self._encoded(given, [prompt], where)

    def encode_for_test(self, given: Text, where: str) -> Item:
        return self._encoded(given, self.readers, where)

    @cached_property
    def readers(self) -> dict[str, Tokenizer]:
        """A tokenizer for the text of each prompt, the default one first."""
        prompts = self.vectors.default_prompt, *self.vectors.prompts.values()
        return {prompt: self.tokenizer.with_prefix(prompt) for prompt in prompts}

    def _encoded(self, given: Text, prompts: Iterable[str], where: str) -> Item:
        """Its `details` are the number of windows under each prompt."""
        found = [self.rows_of(self.readers[each], Text(given.text), where) for each in prompts]
        return Item([row for rows in found for row in rows], list(map(len, found)))

    def texts(self, given: Text) -> list[tuple[str, str | None]]:
        return [(prompt + given.text, None) for prompt in self.readers]

    def result(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> Embedding:
        starts = list(accumulate(item.details, initial=0))
        first, *others = (self._joined(logits[a:b]) for a, b in pairwise(starts))
        return Embedding(
            embedding=tuple(first),
            tokens=sum(len(row.ids) for row in item.rows[: starts[1]]),
            others=tuple(others),
            exit_layer=depths[0],
            truncated=item.truncated,
        )

    def _joined(self, windows: Sequence[Any]) -> Any:
        if len(windows) == 1:
            return windows[0]
        mean = np.asarray(np.mean(windows, 0), np.float32)
        return (unit(mean) if self.vectors.normalized else mean).tolist()

    def probed(self, logits: Array) -> Array:
        """A unit vector's numbers are so small that they would hide another int8 arithmetic."""
        return logits * logits.shape[1] ** 0.5 if self.vectors.normalized else logits

    def sureness(self, confidence: Array, active: Array, top_k: int) -> Array:
        return np.zeros_like(confidence)
