"""Overlapping windows, in which a task reads a text that is longer than the model's limit."""

from offramp.runtime.errors import TooLargeError

MOST_OVERLAP = 128  # tokens
MAX_TOKENS = 10_000_000  # in all of one text's windows


def overlap(max_length: int) -> int:
    return min(max_length // 2, MOST_OVERLAP)


def windows_of(
    count: int, room: int, max_length: int, where: str, shared: int | None = None
) -> list[range]:
    """Which of a text's `count` tokens each window holds, where a row has `room` for so many."""
    shared = min(overlap(max_length), room - 1) if shared is None else shared
    starts = range(0, max(count - shared, 1), room - shared)
    if len(starts) * max_length > MAX_TOKENS:
        raise TooLargeError(
            f"{where} needs {len(starts):,} windows of {max_length} tokens; the limit is "
            f"{MAX_TOKENS:,} tokens"
        )
    return [range(at, min(at + room, count)) for at in starts]


def windowed(ids: list[int], lead: int, room: int, tokens: int, where: str) -> list[list[int]]:
    """Gives windows that each repeat the `lead` first ids, and cost the model so many `tokens`."""
    found = windows_of(len(ids) - lead, room - lead, tokens, where, overlap(room - lead))
    return [ids[:lead] + ids[lead + each.start : lead + each.stop] for each in found]
