"""Compares what a generator's bundle writes with its reference, on a file."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from offramp.calibrate.generation.losses import TextJudge, certified_distance, texts_of
from offramp.calibrate.generation.quality import quality
from offramp.data.labels import references_of
from offramp.data.rows import Row
from offramp.evaluate.check import Judged
from offramp.evaluate.comparison import Comparison, Evaluation, Lines
from offramp.graphs.flops import generator_flops, served_generator_flops
from offramp.graphs.spec import GeneratorSpec, TokenExits
from offramp.runtime.bundle.files import GeneratorBundle
from offramp.runtime.bundle.schema import Document
from offramp.runtime.generation.schema import DecodingPolicy, GenerationCertificate
from offramp.runtime.generation.sequence import Decoded
from offramp.runtime.losses.custom import Given


class Both(Document):
    served: float
    original: float


class TextEvaluation(Evaluation):
    metric: str  # the name of the distance
    distance: float  # mean, from the original's text
    identical: float  # share of the rows
    consistency: str
    loss: float | None  # the certified one; None for risk consistency with no references
    flops_per_token: Both
    referenced: int  # rows that have references
    quality: dict[str, Both]  # against those, from 0 to 100

    def lines(self) -> Lines:
        standing = (
            " ({}), {}".format(*self.standing(".4f", f"{self.tolerance:g}"))
            if self.interval
            else ""
        )
        distance, flops = (
            f"{self.distance:.4f} from the original by {self.metric}",
            self.flops_per_token,
        )
        found = [("Distance", distance + standing * (self.consistency == "textual"))]
        if self.consistency == "risk":
            risk = "needs references" if self.loss is None else f"{self.loss:.4f}{standing}"
            found.append(("Added risk", risk))
        found += [
            ("Identical", f"{self.identical:.1%} of {self.rows:,} texts"),
            ("Mean depth", f"{self.mean_depth:.2f} of {self.num_layers} layers a token"),
            (
                "MFLOPs",
                f"{flops.served / 1e6:,.1f} served, {flops.original / 1e6:,.1f} original, a token",
            ),
        ]
        for name, each in self.quality.items():
            scores = f"{each.served:.2f} served, {each.original:.2f} original"
            found.append((name.upper(), f"{scores}, on {self.referenced:,} rows"))
        return found


class TextComparison(Comparison):
    def __init__(
        self,
        bundle: GeneratorBundle,
        policy: DecodingPolicy,
        certificate: GenerationCertificate,
        rows: list[Row],
        distance: Given,
    ) -> None:
        super().__init__()
        self._bundle, self._policy, self._rows, specs = bundle, policy, rows, bundle.manifest.specs
        served = specs.get(f"{policy.weights}.{policy.precision}", specs["fp32"])
        self._specs = [bundle.read(name, GeneratorSpec) for name in (served, specs["fp32"])]
        self._heads = bundle.read(bundle.info.heads, TokenExits).by_precision["fp32"]
        self._distance, self._consistency = (
            certified_distance(certificate, distance),
            certificate.consistency,
        )
        self.loss_name = self._distance.name
        self._references = {i: found for i, row in enumerate(rows) if (found := references_of(row))}
        if self._consistency == "risk" and not self._references:
            self.lacking = "references"
        self._sources: list[int] = []  # the length of each input
        self._decoded: tuple[list[Decoded], ...] = [], []  # this and the next: served, and original
        self._texts: tuple[list[str | None], ...] = [], []

    def add(self, served: Any, original: Any, rows: Sequence[Row], batch_size: int) -> None:
        tokens = [served.prompter.encode(row.input, row.where) for row in rows]
        for side, pipeline in enumerate((served, original)):
            decoded = pipeline.decoder.run(tokens, batch_size, served.info.max_new_tokens)
            self._decoded[side].extend(decoded)
            self._texts[side].extend(texts_of(served.prompter, decoded))
        self.depths += [depth for row in self._decoded[0][-len(rows) :] for depth in row.depths]
        self._sources += [len(row.ids) for row in tokens]
        self.truncated += sum(row.truncated for row in tokens)

    def losses(self) -> tuple[list[float], list[Judged]]:
        (served, original), rows = self._texts, self._rows
        self.differing = [x for x in zip(rows, served, original, strict=True) if x[1] != x[2]]
        self._distances = self._losses = TextJudge(self._distance, original).losses(served)
        if self._consistency == "risk":
            served, original = ([side[i] for i in self._references] for side in self._texts)
            self._losses = TextJudge(self._distance, original, [*self._references.values()]).losses(
                served
            )
            rows = [rows[i] for i in self._references]
        return self._losses.tolist(), list(map(Judged, rows, self._losses.tolist()))

    def evaluation(self, **shared: Any) -> TextEvaluation:
        info, (ours, theirs), wanted = self._bundle.info, self._decoded, self._references
        scores = [quality([side[i] for i in wanted], [*wanted.values()]) for side in self._texts]
        sources, lengths = np.array(self._sources), np.array([len(row.tokens) for row in theirs])
        run = [np.r_[x.depths, np.full(x.drafted - x.accepted, self._policy.depth)] for x in ours]
        with self._bundle.using_specs():
            served = served_generator_flops(self._specs[0], self._policy, self._heads, sources, run)
            original = generator_flops(self._specs[1], sources, lengths, info.num_beams)
        return TextEvaluation(
            **shared,
            metric=self.loss_name,
            distance=float(self._distances.mean()),
            identical=float(np.mean([a == b for a, b in zip(*self._texts, strict=True)])),
            consistency=self._consistency,
            loss=float(self._losses.mean()) if len(self._losses) else None,
            flops_per_token=Both(
                served=served / len(self.depths), original=original / lengths.sum()
            ),
            referenced=len(wanted),
            quality={
                name: Both(served=x, original=scores[1][name]) for name, x in scores[0].items()
            },
        )
