"""Counts where a bundle in fp32 parts from transformers. See docs/benchmarks-generation.md."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import click
import figures
import torch
import transformers
from generators.scratch import workbench

from offramp.calibrate.generation.levers.drafts import Copying
from offramp.calibrate.plan import ORIGINAL
from offramp.data.rows import read_rows
from offramp.runtime.generation.schema import GeneratorInfo

TIE = 1e-4  # between transformers' scores for the two tokens
COPIED = (2, 4, 8, 16)  # long drafts, so that many are wrong


@click.command(help=__doc__)
@click.argument("bundle", type=Path)
@click.option("--heldout", type=Path, required=True)
@click.option("--rows", "count", default=64)
@click.option("--batch-size", default=16)
def main(bundle: Path, heldout: Path, count: int, batch_size: int) -> None:
    with workbench(bundle) as bench:
        info = bench.info
        rows = [bench.prompter.encode(row.input) for row in islice(read_rows(heldout, {}), count)]
        plans = {"full": ORIGINAL}
        if not info.beams:
            plans["copied drafts"] = ORIGINAL.using(Copying(COPIED))
        ours = {name: bench.decode(x, rows, "Decoding", batch_size) for name, x in plans.items()}

    gaps: dict[str, list[float]] = {name: [] for name in ours}
    for number, (theirs, scores) in enumerate(written(info, [x.ids for x in rows], batch_size)):
        for name, decoded in ours.items():
            steps = zip(decoded[number].tokens, theirs, scores, strict=False)
            # A search's scores are by beam, so none of its differences counts as a tie.
            parted = (math.inf if info.beams else s[b] - s[a] for a, b, s in steps if a != b)
            gaps[name] += map(float, islice(parted, 1))
    lines = []
    for name, decoded in ours.items():
        counts = [sum(len(x.tokens) for x in decoded), sum(x.drafted for x in decoded)]
        ties = sum(gap < TIE for gap in gaps[name])
        lines.append(
            [name, *counts, sum(x.accepted for x in decoded), ties, len(gaps[name]) - ties]
        )
    columns = ("tokens", "drafted", "accepted", "rows that part at a tie", "otherwise")
    figures.table(f"{info.source}, {len(rows)} rows", dict.fromkeys(columns, "{}"), lines)


def written(
    info: GeneratorInfo, prompts: list[list[int]], batch_size: int
) -> Iterator[tuple[list[int], list[Any]]]:
    """For each prompt, the new tokens of transformers, and its scores before each."""
    causal = info.start_token is None
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForSeq2SeqLM
    model = auto.from_pretrained(info.source, dtype=torch.float32)
    how = {"num_beams": info.num_beams, "do_sample": False, "max_new_tokens": info.max_new_tokens}
    for start in range(0, len(prompts), batch_size):
        rows = [torch.tensor(ids) for ids in prompts[start : start + batch_size]]
        ids, mask = (
            torch.nn.utils.rnn.pad_sequence(x, True, padding_side="left" if causal else "right")
            for x in (rows, list(map(torch.ones_like, rows)))
        )
        found = model.generate(
            ids, attention_mask=mask, output_scores=True, return_dict_in_generate=True, **how
        )
        for slot, tokens in enumerate(found.sequences[:, ids.shape[1] if causal else 1 :].tolist()):
            yield tokens, [scores[slot] for scores in found.scores]


if __name__ == "__main__":
    main()
