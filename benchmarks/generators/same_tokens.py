"""Counts where a bundle's full model parts from transformers. See docs/benchmarks.md."""

import math
from itertools import islice
from pathlib import Path

import click
import torch
import transformers

import offramp
from offramp.data.rows import read_rows
from offramp.runtime.bundle import open_bundle
from offramp.runtime.generation.pipeline import prompter_of

TIE = 1e-4  # between transformers' scores for the two tokens


@click.command(help=__doc__)
@click.argument("bundle", type=Path)
@click.option("--heldout", type=Path, required=True)
@click.option("--rows", "count", default=64)
@click.option("--batch-size", default=16)
def main(bundle: Path, heldout: Path, count: int, batch_size: int) -> None:
    opened = open_bundle(bundle)
    info, prompter = opened.info, prompter_of(opened)
    rows = [row.input for row in islice(read_rows(heldout, {}), count)]
    results = offramp.load(bundle, full=True).generate(rows, batch_size)

    causal = info.start_token is None
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForSeq2SeqLM
    model = auto.from_pretrained(info.source, dtype=torch.float32)
    gaps = []
    for start in range(0, len(rows), batch_size):
        prompts = [torch.tensor(prompter.encode(x).ids) for x in rows[start : start + batch_size]]
        ids, mask = (
            torch.nn.utils.rnn.pad_sequence(x, True, padding_side="left" if causal else "right")
            for x in (prompts, [torch.ones_like(prompt) for prompt in prompts])
        )
        how = {
            "num_beams": info.num_beams,
            "do_sample": False,
            "max_new_tokens": info.max_new_tokens,
        }
        found = model.generate(
            ids, attention_mask=mask, output_scores=True, return_dict_in_generate=True, **how
        )
        for seat, theirs in enumerate(found.sequences[:, ids.shape[1] if causal else 1 :].tolist()):
            steps = zip(results[start + seat].token_ids, theirs, found.scores, strict=False)
            # A search's scores are by beam, so none of its differences counts as a tie.
            parted = (
                math.inf if info.beams else s[seat, b] - s[seat, a] for a, b, s in steps if a != b
            )
            gaps += map(float, islice(parted, 1))
    tokens, ties = sum(len(result.token_ids) for result in results), sum(x < TIE for x in gaps)
    print(
        f"{info.source}: {len(rows)} rows, {tokens} tokens; {ties} rows part at a tie, "
        f"{len(gaps) - ties} otherwise"
    )


if __name__ == "__main__":
    main()
