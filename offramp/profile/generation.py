"""A generator under the profiler."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import numpy as np

from offramp.calibrate.generation.levers.drafts import Copying
from offramp.calibrate.generation.levers.precision import EncoderPrecision, in_precisions
from offramp.calibrate.generation.levers.screen import Screened
from offramp.calibrate.generation.levers.static_exit import StaticExit
from offramp.calibrate.generation.losses import certified_distance
from offramp.calibrate.generation.trials import GeneratorTrials
from offramp.calibrate.generation.workbench import GeneratorWorkbench
from offramp.calibrate.plan import Plan
from offramp.calibrate.settings import Settings
from offramp.data.rows import Row
from offramp.profile.schema import EXITS_ALONE
from offramp.profile.spans import SOURCE, TOKENIZATION, VOCABULARY, Patched, Recorder
from offramp.profile.systems import Systems
from offramp.profile.tolerance_curve import MOST_SHOWN, Outlook, Shown, estimated
from offramp.runtime.bundle.files import GeneratorBundle


class GeneratorSystems(Systems):
    timed_rows, weighed_rows = 32, 4
    bench: GeneratorWorkbench

    def __init__(self, bundle: GeneratorBundle, settings: Settings) -> None:
        super().__init__(bundle, settings)
        self.bench, self.base = (
            GeneratorWorkbench(bundle, settings),
            self.base.before(Copying.order),
        )

    def rival(self, precision: str) -> Plan:
        if precision == self.certificate.precision:
            return self.base
        dropped = (EncoderPrecision, *[Screened] * (precision == "fp32"))
        plan = Plan().using(*(each for each in self.base.settings if not isinstance(each, dropped)))
        return in_precisions(plan, precision, precision if self.served.encoder else "fp32")

    def by_lever(self) -> dict[str, Any]:
        static = StaticExit.of(self.served, self.bench.reference)
        if not (static and self.served.drafts):
            return {}
        return {EXITS_ALONE: self.policy(self.base.using(static))}

    def watch(self, recorder: Recorder, pipeline: Any) -> None:
        runner, prompter = pipeline.decoder.runner, pipeline.prompter

        @contextmanager
        def slots(*arguments: Any) -> Iterator[Any]:
            with ExitStack() as stack:
                start = recorder.timed(
                    SOURCE, lambda: stack.enter_context(runner.slots(*arguments)), True
                )
                made = start()
                yield Patched(
                    made,
                    run=lambda at, *rest: recorder.timed(recorder.names[at], made.run, True)(
                        at, *rest
                    ),
                    vocabulary=recorder.timed(VOCABULARY, made.vocabulary, True),
                    admit=lambda *given: recorder.timed(SOURCE, made.admit, True)(*given),
                )

        both = {n: recorder.timed(TOKENIZATION, getattr(prompter, n)) for n in ("encode", "decode")}
        pipeline.prompter, pipeline.decoder = Patched(prompter, **both), copy(pipeline.decoder)
        pipeline.decoder.runner = Patched(runner, slots=slots)

    def curve(self, rows: Sequence[Row]) -> Outlook:
        bench, certificate = self.bench, self.certificate
        distance = certified_distance(certificate, bench.settings.distance)
        trials = GeneratorTrials(bench, rows, "the rows", distance)
        curve, tokens, judge = estimated(certificate, trials), trials.items, trials.judge
        originals = bench.texts(trials.originals())
        served = bench.load(self.served).run(tokens, 32, bench.info.max_new_tokens)
        texts = bench.texts(served)
        losses, shown = judge.losses(texts), []
        for i in np.argsort(-losses, kind="stable")[:MOST_SHOWN]:
            depths = [*served[i].depths, served[i].depths[-1]]
            pieces = list(zip(bench.prompter.pieces(served[i].tokens), depths, strict=True))
            shown.append(Shown(rows[i].input, originals[i] or "", pieces, float(losses[i])))
        differing = sum(a != b for a, b in zip(texts, originals, strict=True))
        return Outlook(len(rows), differing, curve, shown)
