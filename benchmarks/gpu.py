"""One unsplit engine against a chain of stages, at forced depths. See docs/gpu.md.

Weights and tokens are random, which is fair only because the depths are forced.
"""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click
import figures
import numpy as np

from offramp.calibrate.encoder.workbench import EncoderWorkbench
from offramp.calibrate.plan import Plan
from offramp.calibrate.settings import Settings
from offramp.calibrate.timing import interleaved
from offramp.doctor.model import HEAD_SIZE, random_bundle
from offramp.runtime.backends.engine import Array
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.schema import Stage
from offramp.runtime.encoder.exit_loop import Chain, ExitLoop
from offramp.runtime.inputs.tokenizer import Tokens

SHAPES = {"BERT-base": (12, 768), "BERT-large": (24, 1024), "tiny": (6, 128)}  # layers, width
WORDS, LONGEST = 30_522, 128

# Of the SST-2 DistilBERT at 2%, in `pruned-40`, on 991 held-out rows.
# A deeper shape has each of its 6 layers several times.
# The counts are of rows: by the layer that they left after, and by length bucket.
LEAVING = {1: 166, 2: 183, 3: 230, 4: 210, 6: 202}
LENGTHS = {32: 753, 64: 237, 128: 1}
# Each layer's share of the attention heads and of the neurons, in that level.
PRUNED = np.divide([(7, 960), (6, 1152), (7, 960), (8, 576), (5, 128), (4, 64)], (12, 3072))

Row = tuple[Tokens, int]  # and the depth at which it is to leave


@click.command(help=__doc__)
@click.option("--backend", default="tensorrt")
@click.option("--precision", default="fp16")
@click.option("--shape", "shapes", type=click.Choice(SHAPES), multiple=True, default=[*SHAPES][:2])
@click.option("--batch-size", "batch_sizes", multiple=True, default=[1, 32, 256])
@click.option("--rows", "count", default=4096, help="Timed in each of three rounds.")
def main(
    backend: str, precision: str, shapes: tuple[str, ...], batch_sizes: tuple[int, ...], count: int
) -> None:
    settings = Settings(backend=backend, precision=precision, measure="softmax")
    print(", ".join(f"{name} {x}" for name, x in BACKENDS[backend].environment().items()))
    lines = []
    for shape in shapes:
        layers, width = SHAPES[shape]
        rows, whole = drawn(count, layers), np.ones_like(PRUNED)
        # A stage's threshold is its depth, by which `run` tells whose turn it is to leave.
        exits = {d: float(d) for d in sorted({depth for _, depth in rows} - {layers})}
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            wide, narrow = (
                bench_of(Path(root), layers, width, shares, settings)
                for root, shares in ((first, whole), (second, PRUNED))
            )
            unsplit, chain, pruned = (
                bench.load(bench.policy(Plan(precision).with_exits(own)))
                for bench, own in ((wide, {}), (wide, exits), (narrow, exits))
            )
            systems = [(unsplit, False), (chain, False), (chain, True), (pruned, True)]
            for each, _ in systems:
                each.runner.warm_up(max(batch_sizes))
            for size in batch_sizes:
                assert run(chain, True, size, rows) == [depth for _, depth in rows]
                runs = {n: partial(run, *system, size) for n, system in enumerate(systems)}
                ms = interleaved(runs, rows, size, f"{shape} at batch {size}", turn=8 * size)
                cells = [(1000 * ms[n], ms[0] / ms[n]) for n in (1, 2, 3)]
                lines.append([shape, size, 1000 * ms[0], *cells])
    columns = dict.fromkeys(("no exit taken", "SST-2's depths", "pruned too"), "{:.1f} ({:.2f}x)")
    figures.table(f"{precision}, µs a row", {"batch": "{}", "unsplit": "{:.1f}"} | columns, lines)


def drawn(count: int, layers: int) -> list[Row]:
    rng = np.random.default_rng(0)

    def draw(counts: dict[int, int]) -> list[int]:
        shares = np.divide(list(counts.values()), sum(counts.values()))
        return list(rng.choice(list(counts), count, p=shares).tolist())

    return [
        (Tokens(rng.integers(WORDS, size=n).tolist(), [0] * n), depth * layers // len(PRUNED))
        for n, depth in zip(draw(LENGTHS), draw(LEAVING), strict=True)
    ]


def bench_of(
    root: Path, layers: int, width: int, shares: Array, settings: Settings
) -> EncoderWorkbench:
    sizes = [
        (max(1, round(heads * width / HEAD_SIZE)), 64 * max(1, round(neurons * 4 * width / 64)))
        for heads, neurons in np.repeat(shares, layers // len(shares), axis=0)
    ]
    return EncoderWorkbench(random_bundle(root, width, sizes, WORDS, LONGEST), settings)


def run(chain: Chain, leave: bool, batch_size: int, rows: Sequence[Row]) -> list[int]:
    """The runtime's own loop, with each head's confidence computed and read. Returns the depths."""
    depths = [0] * len(rows)

    def rule(tickets: list[int], outputs: dict, stage: Stage) -> list[bool]:
        return [leave and rows[ticket][1] == stage.threshold for ticket in tickets]

    def answer(ticket: int, logits: object, depth: int) -> None:
        depths[ticket] = depth

    loop = ExitLoop(chain, batch_size, answer, rule=rule)
    loop.start(range(len(rows)), [tokens for tokens, _ in rows])
    loop.finish()
    return depths


if __name__ == "__main__":
    main()
