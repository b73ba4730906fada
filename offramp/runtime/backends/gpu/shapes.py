"""The shapes that a GPU serves. A CUDA graph replays one shape, so each size has few buckets.

Certificates and stored graphs depend on these numbers: changing one needs a migration.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self

from offramp.runtime.bundle.schema import ModelInfo
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.rules import named
from offramp.runtime.generation.schema import GeneratorInfo
from offramp.runtime.inputs.tokenizer import Tokens

ROW_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256)
TIERS = (1, 8, 32, 128, 256)  # the most rows of each optimization profile
GENERATOR_ROWS = 32  # the most
SHORTEST, TUNED_LENGTH, USUAL_LENGTH = 32, 128, 512
MOST_TOKENS = 16_384  # rows times length, in an encoder
MOST_CACHED_TOKENS = 96_000  # of all rows of a batch together
PROMPT_CHUNK = 128  # of a row's prompt in one pass
CATCH_UP = 8  # tokens in a pass that also fills in skipped ones
LEAST_ROOM = 512  # new tokens that a cache holds, however few were certified
SPAN_STEP = 64

Sizes = Mapping[str, int]

# The axes of each tensor, by its name with no layer number. None: the model fixes it.
AXES: dict[str, tuple[str | None, ...]] = {
    **dict.fromkeys(("input_ids", "token_type_ids"), ("rows", "length")),
    **dict.fromkeys(("lengths", "keep", "starts", "newest", "forced"), ("rows",)),
    **dict.fromkeys(("repeated", "banned"), ("rows", "listed")),
    **dict.fromkeys(("confidence", "classifier", "saturation", "softmax"), ("rows",)),
    **dict.fromkeys(("token", "score"), ("rows",)),
    **dict.fromkeys(("logits", "features", "bans", "penalty"), ("rows", None)),
    **dict.fromkeys(("next_hidden", "memory", "patches", "token_logits"), ("rows", "length", None)),
    **dict.fromkeys(("source_key", "source_value"), ("rows", None, "length", None)),
    **dict.fromkeys(("key", "value", "next_key", "next_value"), ("rows", None, "span", None)),
    **dict.fromkeys(("states", "next_states"), ("chunk", "rows", None)),
    **dict.fromkeys(("tokens", "live"), ("chunk", "rows")),
    "hidden": ("held", "length", None),
    "positions": ("rows", "chunk"),
    "columns": ("length",),
    "slots": ("span",),
}


def stem(name: str) -> str:
    return name.rstrip("_0123456789")


def shape_of(name: str, declared: Sequence[int], sizes: Sizes) -> tuple[int, ...]:
    """`declared` has -1 for each size that varies."""
    axes = zip(declared, AXES[stem(name)], strict=True)
    return tuple(size if size >= 0 else sizes[str(axis)] for size, axis in axes)


def row_bucket(rows: int) -> int:
    return ROW_BUCKETS[bisect_left(ROW_BUCKETS, rows)]


def length_bucket(length: int) -> int:
    return 384 if 256 < length <= 384 else max(SHORTEST, 1 << (length - 1).bit_length())


@dataclass(frozen=True)
class ShapeRange:
    """A TensorRT optimization profile: a range of sizes, and those that kernels are chosen for."""

    least: Sizes
    tuned: Sizes
    most: Sizes

    def holds(self, sizes: Sizes) -> bool:
        return all(self.least[axis] <= sizes[axis] <= most for axis, most in self.most.items())


@dataclass(frozen=True)
class Shapes:
    """The shape buckets and profiles of one policy."""

    longest: int  # a length bucket
    new_tokens: int = 0  # as certified; 0 for an encoder
    reads_prompt: bool = False  # a decoder-only model, whose input lies in its cache
    top: int = TIERS[-1]  # the most rows
    always_listed: int = 0  # the most tokens that the rules ban without looking at the text
    fixed_cache: bool = True  # a row always has room for `capacity` tokens, as TensorRT needs

    @classmethod
    def of(cls, info: ModelInfo | GeneratorInfo, top: int | None = None) -> Self:
        longest = length_bucket(info.tokenization.max_length)
        if isinstance(info, ModelInfo):
            return cls(longest, top=top or TIERS[-1])
        top, reads_prompt = top or GENERATOR_ROWS, info.start_token is None
        return cls(longest, info.max_new_tokens, reads_prompt, top, named(info.rules))

    @property
    def batch_classes(self) -> tuple[int, ...]:
        return tuple(tier for tier in TIERS if tier <= self.top)

    @property
    def usual(self) -> int:
        """The length that buffers are planned for, until a longer input comes."""
        return min(self.longest, USUAL_LENGTH)

    @property
    def room(self) -> int:
        return max(self.new_tokens, LEAST_ROOM)

    @property
    def capacity(self) -> int:
        """The tokens that a row can cache. TensorRT updates a cache in place only at one size."""
        return self.span(self.longest, self.room)

    def span(self, length: int, most: int) -> int:
        """Counts the cached tokens that attention reads, for a bucket and `most` new tokens."""
        if most > self.room:
            raise OfframpError(
                f"max_new_tokens is {most}, and on a GPU this bundle has room for {self.room}; "
                "export it with a larger --max-new-tokens"
            )
        new = self.new_tokens if most <= self.new_tokens else self.room
        return -(-(length * self.reads_prompt + new + CATCH_UP) // SPAN_STEP) * SPAN_STEP

    def listed(self, length: int, span: int) -> int:
        """The most tokens that the rules can name for one row."""
        return length + span + self.always_listed

    def most_rows(self, length: int) -> int:
        limit = TIERS[-1] if self.reads_prompt else MOST_TOKENS // length
        if self.new_tokens:
            cached = self.capacity if self.fixed_cache else self.span(length, self.room)
            limit = min(limit, MOST_CACHED_TOKENS // cached)
        return max(tier for tier in self.batch_classes if tier <= max(limit, 1))

    def groups(self, rows: Sequence[Tokens], batch_size: int) -> Iterator[list[int]]:
        """Positions in `rows`. A batch has one length bucket, so no row changes another's."""
        buckets = [length_bucket(len(row.ids)) for row in rows]
        order = sorted(range(len(rows)), key=buckets.__getitem__)
        for length, group in groupby(order, buckets.__getitem__):
            positions, size = list(group), min(batch_size, self.most_rows(length))
            yield from (positions[at : at + size] for at in range(0, len(positions), size))

    def sizes(self, rows: Sequence[Tokens], least_rows: int = 1) -> dict[str, int]:
        """Gives the padded sizes of a batch from `groups`."""
        length = length_bucket(max(len(row.ids) for row in rows))
        held = self.most_rows(length)
        count = row_bucket(max(len(rows), min(least_rows, held)))
        return {"rows": count, "length": length, "held": held}

    def usual_batches(self, batch_size: int, lengths: Iterable[int]) -> list[tuple[int, int]]:
        """Lists all pairs of row and length buckets, largest first, so an arena grows once."""
        pairs = (
            (rows, length)
            for length in lengths
            for rows in ROW_BUCKETS
            if rows <= row_bucket(min(batch_size, self.most_rows(length)))
        )
        return sorted(pairs, key=math.prod, reverse=True)

    def lengths(self, longest: int) -> list[int]:
        return sorted({length_bucket(n) for n in range(SHORTEST, longest + 1, SHORTEST)})

    @property
    def profiles(self) -> list[ShapeRange]:
        """Ranges that hold every size that is served. A size uses the first that holds it.

        Scratch memory follows a profile's largest sizes, so each long bucket has its own.
        """
        every = self.lengths(self.longest)
        shared = self.lengths(self.usual)
        boxes = [
            (rows, fitting)
            for rows in self.batch_classes
            if (fitting := [n for n in shared if self.most_rows(n) >= rows])
        ]
        boxes += [(self.most_rows(n), [n]) for n in every[len(shared) :]]
        chunks = [(1, CATCH_UP), *[(PROMPT_CHUNK, PROMPT_CHUNK)] * self.reads_prompt]
        return [self._profile(*box, *chunk) for box in boxes for chunk in chunks]

    def largest(self, longest: int) -> list[Sizes]:
        """The sizes that buffers must hold, for inputs of at most that length bucket."""
        # A profile lets `held` reach the top at any length, which no batch does.
        return [
            {**each.most, "held": self.most_rows(each.most["length"])}
            for each in self.profiles
            if each.least["length"] <= longest
        ]

    def _profile(self, rows: int, lengths: list[int], chunk: int, widest: int) -> ShapeRange:
        shortest, longest = lengths[0], lengths[-1]
        length = max(shortest, min(TUNED_LENGTH, longest))
        ranges = {
            "rows": (1, rows, rows),
            "length": (shortest, length, longest),
            "held": (1, self.most_rows(length), self.batch_classes[-1]),
        }
        if self.new_tokens:
            most = self.span(longest, self.room)
            ranges["chunk"] = (1, chunk, widest)
            ranges["span"] = (SPAN_STEP, self.span(length, 1), most)
            tuned = self.listed(length, self.span(length, 1))
            ranges["listed"] = (1, tuned, self.listed(longest, most))
        return ShapeRange(*({a: r[i] for a, r in ranges.items()} for i in range(3)))
