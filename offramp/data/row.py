"""One input from a user's data, with what the file says about it."""

from dataclasses import dataclass
from typing import Any

from offramp.runtime.inputs.parsing import Query


@dataclass(frozen=True, slots=True)
class Row:
    input: Any  # a Text, a Query or a Picture
    where: str  # file and line, for messages
    label: Any = None  # for a query, one for each document
    group: str | None = None
    id: Any = None
    references: Any = None
    copies: int = 1  # rows of the file that this one stands for
    padding: bool = False  # an empty row at the end, which `run` answers only if the model can
    # The rest are for reranking.
    listed: bool = False  # the pair is from a list of documents, which is one whole request
    top_k: Any = None  # as the file has it; only `run` follows it
    members: tuple[tuple[int, Any], ...] = ()  # of a query: each document's place and id
    merged: bool = False  # the query was asked several times, and its requests cannot be told apart
    merged_key: tuple[str, str] | None = None  # of its requests as one, as in older ledgers

    @property
    def key(self) -> tuple[str, str]:
        """A key that is equal for rows that give the model the same input."""
        key: tuple[str, str] = self.input.key
        return key

    @property
    def words(self) -> tuple[str, ...]:
        """A key that is equal for rows whose inputs differ at most in white space."""
        first, *others = self.key
        if isinstance(self.input, Query):
            others = list(self.input.documents)
        return " ".join(first.split()), *sorted(" ".join(each.split()) for each in others)
