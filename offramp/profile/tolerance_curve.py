"""What the report adds: the speed that other tolerances might buy, and answers to look at."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from offramp.calibrate import search
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.generation.trials import GeneratorTrials
from offramp.calibrate.paths import frontier
from offramp.calibrate.power import Power
from offramp.calibrate.pvalues import expected_tolerance
from offramp.calibrate.trials import Trials
from offramp.data.rows import Row
from offramp.profile.systems import Encoder, Generator
from offramp.runtime.generation.distances import certified_distance
from offramp.runtime.inputs import Text
from offramp.runtime.tasks.embeddings import Embedding
from offramp.runtime.tasks.entities import Entities
from offramp.runtime.tasks.ranking import Ranking

MOST_SHOWN, MOST_OF_DOCUMENT = 50, 120
REACH = 3  # the curve runs to this many times the certified tolerance, or to:
LEAST_REACH = 0.12


class Point(NamedTuple):
    tolerance: float
    gain: float  # over the original in fp32


class Shown(NamedTuple):
    text: Text
    original: str
    served: list[tuple[str, int]]  # pieces, with their exit layers
    loss: float


class Curve(NamedTuple):
    rows: int
    differing: int
    curve: list[Point]
    shown: list[Shown]


def of_encoder(systems: Encoder, rows: Sequence[Row]) -> Curve:
    bench, trials = systems.bench, EncoderTrials(systems.bench, rows, "the rows")
    curve, items, judge = _curve(systems, trials), trials.items, trials.judge
    served = bench.run(bench.load(systems.served), items, 16)
    losses, shown = judge.losses(served), []
    for i in np.argsort(-losses, kind="stable")[
        : min(MOST_SHOWN, np.count_nonzero(losses))
    ].tolist():
        given = rows[i].input
        ours, theirs = (_in_words(x, given) for x in (judge.result(i, served[i]), judge.results[i]))
        text = given if isinstance(given, Text) else Text(getattr(given, "text", rows[i].where))
        shown.append(Shown(text, theirs, [(ours, max(served[i].depths))], float(losses[i])))
    return Curve(len(rows), int(np.count_nonzero(losses)), curve, shown)


def of_generator(systems: Generator, rows: Sequence[Row]) -> Curve:
    bench, certificate = systems.bench, systems.certificate
    distance = certified_distance(certificate, bench.settings.distance)
    trials = GeneratorTrials(bench, rows, "the rows", distance)
    curve, tokens, judge = _curve(systems, trials), trials.items, trials.judge
    originals = bench.texts(trials.originals())
    served = bench.load(systems.served).run(tokens, 32, bench.info.max_new_tokens)
    texts = bench.texts(served)
    losses, shown = judge.losses(texts), []
    for i in np.argsort(-losses, kind="stable")[:MOST_SHOWN]:
        depths = [*served[i].depths, served[i].depths[-1]]
        pieces = list(zip(bench.prompter.pieces(served[i].tokens), depths, strict=True))
        shown.append(Shown(rows[i].input, originals[i] or "", pieces, float(losses[i])))
    differing = sum(a != b for a, b in zip(texts, originals, strict=True))
    return Curve(len(rows), differing, curve, shown)


def reach(tolerance: float) -> float:
    return min(max(REACH * tolerance, LEAST_REACH), (1 + tolerance) / 2)


def _curve(systems: Encoder | Generator, trials: Trials) -> list[Point]:
    """For a calibration with as many rows as the bundle's."""
    certificate, points = systems.certificate, [Point(0.0, 1.0)]
    draws = certificate.sample_size
    power = Power(trials, trials.settings.test(certificate.grouped), draws, for_curve=True)
    for each in frontier(search.estimates(power), trials.least_gain, 1.0):
        needed = expected_tolerance(each.loss, draws, systems.settings.confidence)
        if needed <= reach(certificate.tolerance):
            points.append(Point(needed, 1 / each.time))
    return points


def _in_words(result: Any, given: Any) -> str:
    if result is None:
        return "not finite"
    if isinstance(result, Ranking):
        return "\n".join(given.documents[i][:MOST_OF_DOCUMENT] for i in result.order[:3])
    if isinstance(result, Entities):
        return ", ".join(f"{x.word} ({x.entity_group})" for x in result.entities) or "no entity"
    if isinstance(result, Embedding):
        return ", ".join(f"{x:.3f}" for x in result.embedding[:6]) + ", ..."
    fields = result.to_dict()
    if "labels" in fields:
        return ", ".join(fields["labels"]) or "no label"
    return str(fields.get("label", fields.get("answer", f"{result.score:.3f}")))
