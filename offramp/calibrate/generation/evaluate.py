"""Compares what a generator's bundle writes with its reference, on a file."""

from collections.abc import Sequence

import numpy as np
import regex
from sacrebleu.metrics.bleu import BLEU

from offramp.calibrate.check import Check, Judged, monitored
from offramp.calibrate.generation.losses import Judge, texts_of
from offramp.calibrate.pvalues import mean_interval
from offramp.data.labels import references_of
from offramp.data.ledger import Ledger
from offramp.data.rows import Row
from offramp.data.units import SEED
from offramp.graphs.generation.flops import original_flops, served_flops
from offramp.graphs.generation.spec import Exits, GeneratorSpec
from offramp.progress import bar
from offramp.runtime import canaries
from offramp.runtime.backends import BACKENDS, CPU
from offramp.runtime.bundle import GeneratorBundle
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.distances import DISTANCES, UNSPACED, certified_distance
from offramp.runtime.generation.pipeline import DecoderPipeline
from offramp.runtime.losses import Given
from offramp.runtime.schema import Document

CONFIDENCE = 0.95
_UNSPACED = regex.compile(rf"{UNSPACED}\p{{M}}*", regex.V1)


class Both(Document):
    served: float
    original: float


class TextEvaluation(Document):
    rows: int
    metric: str  # the name of the distance
    distance: float  # mean, from the original's text
    identical: float  # share of the rows
    consistency: str
    loss: float | None  # the certified one; None for risk consistency with no references
    interval: tuple[float, float] | None  # of `loss`, with rows taken as independent
    interval_confidence: float
    tolerance: float
    comparable: bool  # False: the tolerance bounds another average than that over these rows
    num_layers: int
    mean_depth: float  # of a token
    exits: dict[int, int]  # tokens by exit layer
    flops_per_token: Both
    truncated: int
    seen: int  # rows that the bundle was fitted or calibrated on
    referenced: int  # rows that have references
    quality: dict[str, Both]  # against those, from 0 to 100
    check: Check | None


def evaluate_texts(
    bundle: GeneratorBundle,
    rows: Sequence[Row],
    backend: str,
    threads: int,
    batch_size: int,
    distance_name: Given,
    check: bool,
) -> TextEvaluation:
    info, (policy, certificate) = bundle.info, bundle.target(backend)
    ledger = bundle.read(bundle.manifest.ledger, Ledger)  # now, as a writer may replace the files
    spec = bundle.read(bundle.manifest.specs["fp32"], GeneratorSpec)
    level = bundle.manifest.specs.get(f"{policy.weights}.{policy.precision}")
    served_spec = bundle.read(level, GeneratorSpec) if level else spec
    heads = bundle.read(info.heads, Exits)
    distance = certified_distance(certificate, distance_name)
    references = [references_of(row) for row in rows]
    if check and distance.name != certificate.loss:
        raise OfframpError(f"--check tests the promise, whose distance is {certificate.loss}")
    if check and certificate.consistency == "risk" and not any(references):
        raise OfframpError(
            "no row has references, and this bundle's promise needs them for --check"
        )
    pipeline = DecoderPipeline.open(bundle, policy, BACKENDS[backend], threads)
    canaries.checked(certificate, pipeline, bundle)
    prompter, decoders = pipeline.prompter, [pipeline.decoder]
    decoders.append(CPU.decoder(bundle, bundle.reference, threads))
    tokens = [prompter.encode(row.input, row.where) for row in rows]
    with bar("Running both models", 2 * len(rows)) as progress:
        ours, theirs = (
            d.run(tokens, batch_size, info.max_new_tokens, progress.update) for d in decoders
        )
    served, original = texts_of(prompter, ours), texts_of(prompter, theirs)

    losses = distances = Judge(distance, original).losses(served)
    known = [index for index, found in enumerate(references) if found]
    served_known, original_known = ([side[i] for i in known] for side in (served, original))
    wanted = [references[i] for i in known]
    if certificate.consistency == "risk":
        losses = Judge(distance, original_known, wanted).losses(served_known)
    counted = [rows[i] for i in known] if certificate.consistency == "risk" else rows
    judged = list(map(Judged, counted, losses.tolist()))
    scores = [quality(side, wanted) for side in (served_known, original_known)]

    sources, lengths = np.array(
        [(len(a.ids), len(b.tokens)) for a, b in zip(tokens, theirs, strict=True)]
    ).T
    by_row = [np.r_[x.depths, np.full(x.drafted - x.accepted, info.num_layers)] for x in ours]
    depths = np.concatenate([row.depths for row in ours])
    shuffled = np.random.default_rng(SEED).permutation(losses)
    with bundle.using_specs():
        flops = Both(
            served=served_flops(served_spec, policy, heads.by_precision["fp32"], sources, by_row)
            / len(depths),
            original=original_flops(spec, sources, lengths, info.num_beams) / lengths.sum(),
        )
    return TextEvaluation(
        rows=len(rows),
        metric=distance.name,
        distance=float(distances.mean()),
        identical=float(np.mean([a == b for a, b in zip(served, original, strict=True)])),
        consistency=certificate.consistency,
        loss=float(losses.mean()) if len(losses) else None,
        interval=mean_interval(shuffled, CONFIDENCE) if len(losses) else None,
        interval_confidence=CONFIDENCE,
        tolerance=certificate.tolerance,
        comparable=certificate.bounds_row_mean and distance.name == certificate.loss,
        num_layers=info.num_layers,
        mean_depth=float(depths.mean()),
        exits={stage.depth: int((depths == stage.depth).sum()) for stage in policy.stages},
        flops_per_token=flops,
        truncated=sum(row.truncated for row in tokens),
        seen=ledger.count_seen(rows),
        referenced=len(known),
        quality={name: Both(served=x, original=scores[1][name]) for name, x in scores[0].items()},
        check=monitored(certificate, ledger, judged) if check else None,
    )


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
