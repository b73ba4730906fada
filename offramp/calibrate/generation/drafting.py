"""Shortlists drafts, by replaying them on texts that are already written."""

from collections.abc import Sequence
from itertools import product, takewhile

import numpy as np

from offramp.calibrate.generation.replay import Trace
from offramp.calibrate.generation.timing import Costs
from offramp.runtime.engine import Array
from offramp.runtime.generation.copying import LONGEST_MATCH, Copier
from offramp.runtime.generation.schema import MOST_DRAFTED
from offramp.runtime.loop import leaves

# A token is drafted if it is this likely to be kept. Which is best depends on what a check costs.
CHANCES = (0.2, 0.4, 0.65)
DOUBT = 3  # wrong drafts that each length of match is taken to have made, for the rare ones
CONFIDENCES = (0.3, 0.5, 0.7, 0.8, 0.9)
EXTRA_TOKEN = 0.2  # of a pass, is about what one more token in it costs


def copy_runs(source: Sequence[int], written: Sequence[int]) -> Array:
    """[tokens, 2]: the length of the match before each, and the tokens that a copy gets right."""
    copier, found = Copier(source), np.zeros((len(written), 2), int)
    for at in range(1, len(written)):
        copier.extend(written[at - 1 : at])
        length, start = copier.match()
        pairs = zip(
            copier.following(start, MOST_DRAFTED * bool(length)), written[at:], strict=False
        )
        found[at] = length, len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return found


def copy_lengths(runs: Sequence[Array], least_gain: float) -> list[tuple[int, ...]]:
    """Values for `Drafts.copied` that write at least `least_gain` tokens a pass."""
    matches, right = np.concatenate(runs).T
    by_match = (right[matches == length, None] for length in range(1, LONGEST_MATCH + 1))
    kept = np.array([(x > range(MOST_DRAFTED)).sum(0) / (len(x) + DOUBT) for x in by_match])
    choices = dict.fromkeys(tuple((kept >= chance).sum(1).tolist()) for chance in CHANCES)
    return [x for x in choices if len(matches) >= least_gain * sum(passes(r, x) for r in runs)]


def passes(runs: Array, lengths: Sequence[int]) -> int:
    """That a text takes, given its `copy_runs`."""
    steps = 1 + np.minimum(np.r_[0, lengths][runs[:, 0]], runs[:, 1])
    at = count = 0
    while at < len(steps):
        at, count = at + steps[at], count + 1
    return count


def best_head(
    trace: Trace, costs: Costs, num_layers: int, least_gain: float
) -> tuple[int, float] | None:
    """The depth and the confidence at which a head's drafts should save most, if enough."""

    def saved(choice: tuple[int, float]) -> float:
        depth, confidence = choice
        column = trace.depths.index(depth)
        sure = leaves(trace.confidence["classifier"][:, column], confidence)
        rest = (num_layers - depth) * costs.layer + costs.vocabulary  # of a pass, after the head
        # A wrong guess is taken through the first layers for nothing.
        wasted = np.count_nonzero(sure & trace.wrong[:, column])
        change = (np.count_nonzero(sure) - wasted) * rest - wasted * (
            depth * costs.layer + costs.head
        )
        change -= np.count_nonzero(sure) * (costs.vocabulary + EXTRA_TOKEN * rest)
        return float(change - len(sure) * costs.head) / trace.tokens

    best = max(product(trace.depths, CONFIDENCES), key=saved)
    return best if (costs.whole - saved(best)) * least_gain <= costs.whole else None
