"""CALM's table for one bundle: each confidence measure, a static exit and the oracle.

Each is tested from its safest threshold on, as in the paper. See docs/benchmarks-generation.md.
"""

import random
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from time import perf_counter
from typing import TypeVar

import click
import figures
import numpy as np
from generators.scratch import workbench

from offramp.calibrate.generation import replay
from offramp.calibrate.generation.levers.screen import Screened
from offramp.calibrate.generation.levers.static_exit import StaticExit
from offramp.calibrate.generation.losses import TextJudge, texts_of
from offramp.calibrate.generation.quality import quality
from offramp.calibrate.generation.timing import Stopwatch
from offramp.calibrate.generation.workbench import BATCH_SIZE, GeneratorWorkbench
from offramp.calibrate.guarantee.pvalues import p_value, passes
from offramp.calibrate.plan import ORIGINAL, Plan
from offramp.calibrate.settings import Settings
from offramp.data.labels import references_of
from offramp.data.rows import Row, read_rows
from offramp.export.encoder.checkpoint import load_config
from offramp.export.generation.backbone import write_original
from offramp.export.generation.checkpoint import load_checkpoint
from offramp.export.options import ModelOptions
from offramp.runtime.backends.engine import Array
from offramp.runtime.generation.schema import MEASURES, DecodingPolicy
from offramp.runtime.inputs.tokenizer import Tokens
from offramp.runtime.losses.distances import DISTANCES

PROMISES = (("textual", 0.1), ("textual", 0.25), ("risk", 0.02), ("risk", 0.05))
HARMS = (0.05, 0.12, 0.25, 0.5, 0.9, 1.5, 2.5, 4)  # of a path's steps, as `replay` counts them
BASE = Plan("int8").using(Screened())
TUNE_ROWS, TIMED_TOKENS = 100, 2_000

K = TypeVar("K")
Paths = dict[str, list[Plan]]  # by name, the safest plan first


@click.command(help=__doc__)
@click.argument("bundle", type=Path)
@click.option("--heldout", type=Path, required=True, help="The rows that are scored and timed.")
@click.option("--stock", default="google-t5/t5-small", help="The checkpoint before its training.")
@click.option("--threads", default=2)
def main(bundle: Path, heldout: Path, stock: str, threads: int) -> None:
    """The export's `data.jsonl` and `calibration.jsonl` lie beside `heldout`."""
    files = heldout.with_name("data.jsonl"), heldout.with_name("calibration.jsonl"), heldout
    tune, calibration, test = (list(read_rows(file, {})) for file in files)
    with workbench(bundle, threads=threads) as bench:
        paths, losses = paths_from(bench, bench.encode(tune[:TUNE_ROWS])), judge(bench, calibration)
        chosen: dict[str, Plan | None] = {"fine-tuned, fp32": ORIGINAL, "no exits": BASE}
        for consistency, tolerance in PROMISES:
            for name, path in paths.items():
                plan = last_to_pass(path, partial(losses, consistency), tolerance)
                chosen[f"{consistency} {tolerance}, {name}"] = plan
        print_table(bench, chosen, test, stock)


def paths_from(bench: GeneratorWorkbench, rows: Sequence[Tokens]) -> Paths:
    """Each step has the live exits and the threshold that save most on these rows for its harm."""
    depths, paths = tuple(bench.heads["fp32"]), {}
    costs = Stopwatch(bench, rows, bench.decode(BASE, rows, "Decoding")).costs(BASE, depths)
    trace = replay.record(bench, BASE, depths, rows)
    for measure in MEASURES:
        best = replay.frontier(replay.options(trace, BASE, measure, [None, 4], costs, bench.info))
        steps = ([x.plan for x in best if x.harm <= harm][-1:] for harm in HARMS)
        paths[measure] = list(dict.fromkeys(plan for step in steps for plan in step))
    return paths | {"static": [BASE.using(StaticExit(depth)) for depth in depths[::-1]]}


def judge(bench: GeneratorWorkbench, rows: Sequence[Row]) -> Callable[[str, Plan], Array]:
    tokens = bench.encode(rows)
    against = partial(TextJudge, DISTANCES["rouge-l"], bench.texts(bench.original(tokens, "fp32")))
    judges = {"textual": against(), "risk": against(list(map(references_of, rows)))}
    texts = cache(lambda plan: bench.texts(bench.decode(plan, tokens, "Testing")))
    return lambda consistency, plan: judges[consistency].losses(texts(plan))


def last_to_pass(
    path: list[Plan], losses: Callable[[Plan], Array], tolerance: float
) -> Plan | None:
    test = Settings(tolerance=tolerance)

    def passed(plan: Plan) -> bool:
        return passes(p_value("betting", losses(plan), test.epsilon, test.delta), test.delta)

    return [None, *takewhile(passed, path)][-1]


def times(
    bench: GeneratorWorkbench, policies: Mapping[K, DecodingPolicy], rows: Sequence[Tokens]
) -> dict[K, tuple[float, float]]:
    """Milliseconds for a token after the first, and for a whole row. The plans take turns."""
    decoders = {plan: bench.load(policy) for plan, policy in policies.items()}
    plans, rng = list(decoders), random.Random(0)
    totals = {plan: np.zeros(3) for plan in plans}  # seconds to the first token, after it, tokens
    for row in rows:
        for plan in rng.sample(plans, len(plans)):
            began = perf_counter()
            next(steps := decoders[plan].steps([row], bench.info.max_new_tokens))
            first, count = perf_counter(), len(list(steps))
            totals[plan] += first - began, perf_counter() - first, count
    return {p: (1000 * b / n, 1000 * (a + b) / len(rows)) for p, (a, b, n) in totals.items()}


def stock_texts(bench: GeneratorWorkbench, source: str, rows: Sequence[Tokens]) -> list[str | None]:
    checkpoint = load_checkpoint(source, load_config(source), ModelOptions())
    with tempfile.TemporaryDirectory() as folder:
        written = write_original(source, checkpoint, Path(folder), pairs=False)
        decoder = written.decoder(written.reference, bench.threads)
        return texts_of(bench.prompter, decoder.run(rows, BATCH_SIZE, bench.info.max_new_tokens))


def print_table(
    bench: GeneratorWorkbench, chosen: dict[str, Plan | None], rows: Sequence[Row], stock: str
) -> None:
    tokens, references = bench.encode(rows), list(map(references_of, rows))
    plans = list(dict.fromkeys(filter(None, chosen.values())))
    decoded = {plan: bench.decode(plan, tokens, "Judging") for plan in plans}
    against = partial(TextJudge, DISTANCES["rouge-l"], bench.texts(decoded[ORIGINAL]))
    written = np.cumsum([len(each.tokens) for each in decoded[ORIGINAL]])
    policies = {plan: bench.policy(plan) for plan in plans}
    ms = times(bench, policies, tokens[: np.searchsorted(written, TIMED_TOKENS) + 1])

    def judged(texts: list[str | None]) -> list[float]:
        scores = quality(texts, references)
        losses = (each.losses(texts).mean() for each in (against(), against(references)))
        return [*losses, scores["rouge-l"], scores["bleu"]]

    lines = [["stock, fp32", *[None] * 5, *judged(stock_texts(bench, stock, tokens))]]
    for name, plan in chosen.items():
        if plan is None:
            lines.append([name, "none passes", *[None] * 8])
            continue
        layers, (token, row) = np.concatenate([x.depths for x in decoded[plan]]).mean(), ms[plan]
        line = [name, ", ".join(map(str, plan.depths)), layers, token, ms[BASE][0] / token, row]
        lines.append(line + judged(bench.texts(decoded[plan])))
    depths = tuple(bench.heads["fp32"])
    wrong = replay.record(bench, BASE, depths, tokens[:TUNE_ROWS]).wrong
    first_right = np.where(wrong, bench.info.num_layers, depths).min(1)
    lines.append(["oracle", None, first_right.mean(), *[None] * 7])
    title = f"Exits after {bench.info.prompt.prefix!r}, {len(rows)} rows"
    columns = {"exits": "{}", "layers": "{:.2f}", "ms a token": "{:.2f}", "gain": "{:.2f}x"}
    columns |= {"ms a row": "{:.0f}", "distance": "{:.3f}", "added risk": "{:.3f}"}
    figures.table(title, columns | {"ROUGE-L": "{:.1f}", "BLEU": "{:.1f}"}, lines)


if __name__ == "__main__":
    main()
