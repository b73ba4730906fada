"""Time for each token as a text grows, with stop tokens ignored."""

from functools import partial
from pathlib import Path
from time import perf_counter

import click
import numpy as np

from offramp.runtime.backends.table import CPU
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.generation.decoding_loop import Decoder
from offramp.runtime.generation.packed.runner import PackedDecoding
from offramp.runtime.generation.pipeline import prompter_of
from offramp.runtime.inputs.parsing import Text

TEXT = "The committee met on Tuesday, and agreed to publish its report before the end of the year."
PLACES, AROUND = (20, 400), 10


@click.command(help=__doc__)
@click.argument("bundles", type=Path, nargs=-1, required=True)
@click.option("--rounds", default=7)
@click.option("--threads", default=2)
def main(bundles: tuple[Path, ...], rounds: int, threads: int) -> None:
    for path in bundles:
        bundle = open_bundle(path)
        rules = bundle.info.rules.model_copy(update={"eos_token_id": ()})
        info, policy = bundle.info.model_copy(update={"rules": rules}), bundle.target("cpu")[0]
        runner = PackedDecoding(info, policy, partial(CPU.open, bundle, policy, threads))
        decoder = Decoder(info, policy, runner)
        row, most = prompter_of(bundle).encode(Text(TEXT)), PLACES[-1] + AROUND
        clocks = [[perf_counter() for _ in decoder.steps([row], most)] for _ in range(rounds)]
        ms = np.diff(clocks) * 1000
        early, late = (np.median(ms[:, at - AROUND : at + AROUND].mean(1)) for at in PLACES)
        print(f"{path.name}: {early:.2f} ms at token 20, {late:.2f} at 400 ({late / early:.2f}x)")


if __name__ == "__main__":
    main()
