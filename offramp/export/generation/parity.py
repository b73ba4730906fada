"""Compares the exported prompts, layers and greedy texts with transformers, on the user's rows."""

from collections.abc import Sequence

import numpy as np
import torch

from offramp.data.rows import Row
from offramp.export.generation.checkpoint import Checkpoint, render
from offramp.export.generation.forcing import forced
from offramp.export.parity import LIMIT, TOKENIZED_ROWS, compare
from offramp.progress import bar
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.loop import Decoder
from offramp.runtime.generation.prompts import Prompter, message
from offramp.runtime.tokenizer import Tokens

DECODED_ROWS = 5  # and the longest of the tokenized ones
DECODED_TOKENS = 16


def check_parity(
    checkpoint: Checkpoint,
    prompter: Prompter,
    reference: Decoder,
    layers: Decoder,
    rows: Sequence[Row],
) -> float:
    """Return the largest relative difference in a state, or raise and name what differs."""
    rows = rows[:TOKENIZED_ROWS]
    tokens = [prompter.encode(row.input, row.where) for row in rows]
    for row, ours in zip(rows, tokens, strict=True):
        if not ours.truncated and ours.ids != _encode(checkpoint, row):
            raise OfframpError(f"{row.where}: the exported prompt differs from transformers'")

    longest = max(range(len(rows)), key=lambda i: len(tokens[i].ids))
    chosen = sorted({*range(min(DECODED_ROWS, len(rows))), longest})
    most = min(DECODED_TOKENS, checkpoint.max_new_tokens)
    texts = reference.run([tokens[i] for i in chosen], len(chosen), most)
    worst = 0.0
    with bar("Comparing with transformers", len(chosen)) as progress, torch.inference_mode():
        for index, text in zip(chosen, texts, strict=True):
            worst = max(worst, _compare_states(checkpoint, layers, tokens[index], most))
            _compare_text(checkpoint, tokens[index], text.tokens, most, rows[index].where)
            progress.update()
    return worst


def _encode(checkpoint: Checkpoint, row: Row) -> list[int]:
    tokenizer, prompt = checkpoint.tokenizer, checkpoint.prompt
    text = message(prompt, row.input)
    text = render(tokenizer, text) if prompt.chat else text
    return list(tokenizer(text, add_special_tokens=not prompt.chat)["input_ids"])


def _compare_states(checkpoint: Checkpoint, layers: Decoder, row: Tokens, most: int) -> float:
    steps = list(layers.steps([row], most))
    output = [step.choices[0].token for step in steps]
    states, features = forced(checkpoint.model, checkpoint.start_token, [(row.ids, output)])
    worst = 0.0
    if seen := [step.outputs for step in steps if step.outputs]:
        for index, theirs in enumerate([*states[:-1], features]):
            name = "features" if theirs is features else "hidden"
            ours = np.concatenate([outputs[index][name] for outputs in seen])
            difference = compare(f"layer {index + 1}", ours, theirs)
            worst = max(worst, difference / max(1, float(theirs.abs().max())))
    return worst


def _compare_text(
    checkpoint: Checkpoint, row: Tokens, ours: list[int], most: int, where: str
) -> None:
    ids = torch.tensor([row.ids])
    result = checkpoint.model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=most,
        # transformers 5.27 sizes a T5's cache by its encoder, which may have fewer layers.
        use_cache=checkpoint.start_token is None,
        output_scores=True,
        return_dict_in_generate=True,
    )
    theirs = result.sequences[0, -len(result.scores) :].tolist()
    for token, expected, scores in zip(ours, theirs, result.scores, strict=False):
        if token != expected:
            best = float(scores[0, expected])
            if best - float(scores[0, token]) <= LIMIT * max(1, abs(best)):
                return  # a tie within rounding, after which the texts have nothing in common
            break
    if ours != theirs:
        raise OfframpError(f"{where}: the exported model's greedy text differs from transformers'")
