"""Splits a served row's time into tokenization, each layer, each head and Python."""

from collections.abc import Callable, Sequence
from statistics import fmean, median
from typing import Any

import numpy as np

from offramp.profile.spans import (
    CALL,
    RERUN,
    SOURCE,
    STUDENT,
    TOKENIZATION,
    UNFAMILIAR,
    VOCABULARY,
    Recorder,
    Span,
    parts_of,
)
from offramp.profile.systems import Systems
from offramp.runtime.inputs.parsing import Text

ROUNDS = 3
LEAST = 1e-9  # seconds

Calls = Sequence[Sequence[Text]]
Rounds = list[dict[str, list[float]]]  # the seconds of each round's spans, by name


def split(
    systems: Systems, served: Any, threads: int, calls: Calls
) -> tuple[dict[str, float], list[Span]]:
    """Gives each part's milliseconds a row, and the spans behind them.

    The served stages are timed as they are. Where one merges several layers and a head, its time
    is shared out as they take it when each layer is an engine of its own.
    """
    recorder = systems.recorder(served, systems.served)
    heads = tuple(stage.depth for stage in systems.served.stages[:-1])  # one may only draft
    totals, rounds = _record(recorder, calls), _by_layer(systems, heads, threads, calls)
    # Averages, since a fine-tuned decoder writes other texts than the one with no exits.
    weights = _weights(rounds, heads, fmean)
    if getattr(systems.served, "joined", False):
        steps = _weights(rounds, heads, median)  # no exit spares a prompt's pass
        for part, runs in _runs(systems.served, served, calls).items():
            weights[part] = max(weights[part] - steps[part] * (1 - runs), LEAST)
    python = 2 * totals[CALL] - sum(totals.values())
    seconds = {name: totals[name] for name in (TOKENIZATION, STUDENT, SOURCE) if name in totals}
    for name, parts in parts_of(systems.served).items():
        whole = sum(weights[part] for part in parts)
        seconds |= {part: totals[name] * weights[part] / whole for part in parts}
    seconds |= {name: totals[name] for name in (VOCABULARY, RERUN, UNFAMILIAR) if name in totals}
    rows = sum(map(len, calls))
    return {n: 1000 * s / rows for n, s in (seconds | {"Python": python}).items()}, recorder.spans


def _by_layer(systems: Systems, heads: tuple[int, ...], threads: int, calls: Calls) -> Rounds:
    """Times each layer as an engine of its own, with and without its head."""
    calls = calls[: max(1, systems.weighed_rows // len(calls[0]))]
    policies = [
        systems.policy(systems.base, exits, layered=True) for exits in dict.fromkeys([(), heads])
    ]
    recorders = [systems.recorder(systems.open(p, threads), p) for p in policies]
    rounds = []
    for _ in range(ROUNDS):
        for recorder in recorders:
            recorder.spans.clear()
        for call in calls:
            for recorder in recorders:
                _record(recorder, [call])
        rounds.append(recorders[-1].lengths() | recorders[0].lengths())
    return rounds


def _weights(
    rounds: Rounds, heads: tuple[int, ...], average: Callable[[list[float]], float]
) -> dict[str, float]:
    """A head weighs what it adds to its layer."""
    weights = {name: median(average(each[name]) for each in rounds) for name in rounds[0]}
    for depth in heads:
        added = weights[f"layer {depth}, head {depth}"] - weights[f"layer {depth}"]
        weights[f"head {depth}"] = max(added, LEAST)
    return weights


def _runs(policy: Any, served: Any, calls: Calls) -> dict[str, float]:
    """Says how often each part runs for a token, where a generator's graph takes its own exits."""
    found = (result for call in calls for result in served.predict(call, len(call)))
    depths, exits = np.concatenate([x.exit_layers for x in found]), policy.stages[:-1]
    layers = range(1, policy.stages[-1].depth + 1)
    runs = {f"layer {n}": float(np.mean(depths >= n)) for n in layers}
    runs |= {f"head {x.depth}": runs[f"layer {x.depth}"] for x in exits}
    in_vain = [runs[f"layer {x.depth + 1}"] for x in exits if policy.measure == "softmax"]
    return runs | {VOCABULARY: 1 + sum(in_vain)}


def _record(recorder: Recorder, calls: Calls) -> dict[str, float]:
    for call in calls:
        recorder.timed(CALL, recorder.pipeline.predict)(call, len(call))
    return recorder.totals()
