"""A generator's trials. Every plan is really decoded, since an exit changes the later tokens."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from time import perf_counter
from typing import Any, Self

import numpy as np

from offramp.calibrate.generation.losses import TextJudge
from offramp.calibrate.generation.promise import notes, promise
from offramp.calibrate.generation.timing import Stopwatch, announce
from offramp.calibrate.generation.workbench import GeneratorWorkbench
from offramp.calibrate.guarantee.sample import Sample
from offramp.calibrate.plan import ORIGINAL, Estimate, Plan
from offramp.calibrate.settings import Settings
from offramp.calibrate.trials import Run, Served, Trials
from offramp.data.labels import references_of
from offramp.data.rows import Row
from offramp.data.splits import Splits
from offramp.progress import say
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.files import GeneratorBundle
from offramp.runtime.generation.schema import Gains, GenerationCertificate
from offramp.runtime.generation.sequence import Decoded
from offramp.runtime.losses.distances import DEFAULT, Distance, distance_named

RUN_ALONE = 8  # of the calibration rows, to show that batching changes nothing
LEAST_PART = 200  # rows between two looks at a test; fewer would make batches of unlike lengths


class GeneratorTrials(Trials):
    least_gain = 1.03
    nothing_tried = (
        "nothing faster than the full model stayed within the tolerance on the tune rows"
    )

    def __init__(
        self, bench: GeneratorWorkbench, rows: Sequence[Row], name: str, distance: Distance
    ) -> None:
        super().__init__(bench.settings, bench.encode(rows), replays=False)
        self.bench, self._name, self._distance = bench, name, distance
        self._originals: list[Decoded] = []  # of as many rows as have been needed
        self._texts: list[str | None] = []
        by_risk = bench.settings.consistency == "risk"
        references = [references_of(row) for row in rows] if by_risk else None
        self.judge = TextJudge(distance, self._texts, references)
        self._runs: dict[Plan, Run] = {}

    @classmethod
    def of_splits(
        cls, bundle: GeneratorBundle, settings: Settings, splits: Splits
    ) -> tuple[Self, Self, Splits]:
        """Makes both trials, and says from the original's speed how long the rest will take."""
        bench, distance = (
            GeneratorWorkbench(bundle, settings),
            distance_named(settings.distance or DEFAULT),
        )
        test = cls(bench, splits.calibration_rows, "the calibration rows", distance)
        tune, began = cls(bench, splits.tune, "the tune rows", distance), perf_counter()
        tune.originals()
        if bench.backend.on_host:  # the original's time says nothing about a GPU's
            announce((perf_counter() - began) / len(splits.tune), splits)
        return tune, test, splits

    def originals(self, count: int | None = None) -> list[Decoded]:
        """What the original makes of the first rows, or of all."""
        if missing := self.items[len(self._originals) : count]:
            decoded = self.bench.original(missing, f"The original on {self._name}")
            self._originals += decoded
            self._texts += self.bench.texts(decoded)
        return self._originals[:count]

    @cached_property
    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self.bench, self.items, self.originals())

    def clock(self, plans: Sequence[Plan], step: str) -> dict[Plan, float]:
        return self.stopwatch.times(plans, step)

    def time(self, plan: Plan, rival: Estimate) -> float:
        time = super().time(plan, rival)
        say(f"  {1 / time:.2f}x the original's speed")
        return time

    def _estimate_losses(self, plan: Plan) -> Array:
        _, losses = self._decoded(plan, slice(0, len(self.items)), "Tuning")
        say(f"  mean loss {losses.mean():.4f}")
        return losses

    def losses(self, plan: Plan) -> Iterator[Array]:
        """Where this machine's kernels round by the batch, a row counts its worse loss of two."""
        run = Run(np.zeros(0), np.zeros(0, int))
        for numbers in np.array_split(range(len(self.items)), len(self.items) // LEAST_PART or 1):
            part = slice(int(numbers[0]), int(numbers[-1]) + 1)
            decoded, losses = self._decoded(plan, part, "Testing")
            dependent = run.batch_dependent if part.start else self._batch_dependent(plan, decoded)
            if dependent:
                alone = self.bench.decode(plan, self.items[part], "Testing rows alone", 1)
                losses = np.maximum(losses, self.judge.losses(self.bench.texts(alone), part.start))
            depths = np.concatenate([run.depths, *(row.depths for row in decoded)])
            run = self._runs[plan] = Run(
                np.r_[run.losses, losses],
                depths,
                dependent,
                drafted=run.drafted + sum(row.drafted for row in decoded),
                accepted=run.accepted + sum(row.accepted for row in decoded),
            )
            yield run.losses

    def run(self, plan: Plan) -> Run:
        if plan not in self._runs:
            list(self.losses(plan))
        return self._runs[plan]

    def _decoded(self, plan: Plan, part: slice, step: str) -> tuple[list[Decoded], Array]:
        """Decodes those rows. On a GPU, each one's loss is its worst over the batch buckets."""
        bench, rows, originals = self.bench, self.items[part], self.originals(part.stop)[part]
        worst = np.zeros(len(rows))
        if plan == ORIGINAL and bench.backend.checked_at_export:
            return originals, self.judge.losses(self._texts[part], part.start)
        for decoded in bench.in_each_size(plan, rows, step):
            worst = np.maximum(worst, self.judge.losses(bench.texts(decoded), part.start))
        return decoded, worst

    def _batch_dependent(self, plan: Plan, decoded: Sequence[Decoded]) -> bool:
        if plan == ORIGINAL or self.bench.backend.row_buckets:
            return False
        alone = self.bench.decode(plan, self.items[:RUN_ALONE], "Testing rows alone", 1)
        return not all(map(_same, alone, decoded))

    def certificate(
        self, served: Served, sample: Sample, splits: Splits, **shared: Any
    ) -> GenerationCertificate:
        settings, info = self.settings, self.bench.info
        run, tokens, gains = served.run, len(served.run.depths), shared["speed"].gains
        return GenerationCertificate(
            promise=promise(info, settings, self._distance, splits),
            loss=self._distance.name,
            consistency="risk" if settings.consistency == "risk" else "textual",
            margin=None,
            gains=Gains(**{name: gains.get(name, 1.0) for name in Gains.model_fields}),
            tokens_a_pass=tokens / (tokens - run.accepted) if run.drafted else None,
            accepted_share=run.accepted / run.drafted if run.drafted else None,
            settings={"max_length": info.tokenization.max_length}
            | {"max_new_tokens": info.max_new_tokens}
            | ({"batch_size": 1} if run.batch_dependent else {}),
            notes=notes(self.bench, served, self._originals) + shared.pop("notes"),
            **shared,
        )


def _same(a: Decoded, b: Decoded) -> bool:
    same_path = (a.tokens, a.depths) == (b.tokens, b.depths)
    return same_path and np.allclose(a.scores, b.scores, rtol=1e-5, atol=1e-5, equal_nan=True)
