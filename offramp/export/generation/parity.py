"""Compares the exported prompts, layers and texts with transformers, on the user's rows
and on awkward ones."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from offramp.data.rows import Row
from offramp.export.encoder.parity import TOKENIZED_ROWS, compare
from offramp.export.generation.checkpoint import GeneratorCheckpoint
from offramp.export.generation.forcing import forced
from offramp.export.probes import COMPUTED_TOKENS, LIMIT, probes
from offramp.progress import Bar
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.decoding_loop import Decoder
from offramp.runtime.generation.prompts import Prompter, message
from offramp.runtime.generation.sequence import Decoded
from offramp.runtime.inputs.tokenizer import Tokens

DECODED_ROWS = 5  # and the longest of the tokenized ones
DECODED_TOKENS = 16


def check_parity(
    checkpoint: GeneratorCheckpoint,
    prompter: Prompter,
    reference: Decoder,
    layers: Decoder,
    rows: Sequence[Row],
) -> float:
    """Return the largest relative difference in a state, or raise and name what differs."""
    rows = rows[:TOKENIZED_ROWS]
    encoded = [(row, prompter.encode(row.input, row.where)) for row in rows]
    longest = max(encoded, key=lambda pair: len(pair[1].ids))
    chosen = [*encoded[:DECODED_ROWS], longest]
    limits = checkpoint.tokenization.max_length, checkpoint.model.config.vocab_size
    for row in probes(rows, checkpoint.tokenizer, *limits):
        with suppress(OfframpError):  # such as an empty prompt, which serving refuses too
            encoded.append((row, ours := prompter.encode(row.input, row.where)))
            if len(ours.ids) > COMPUTED_TOKENS:  # the cut takes the shared start with it
                ours = ours._replace(ids=ours.ids[-COMPUTED_TOKENS:], shared=0)
            chosen.append((row, ours))
    for row, ours in encoded:
        if _encode(checkpoint, row, ours.truncated) not in (None, ours.ids):
            raise OfframpError(f"{row.where}: the exported prompt differs from transformers'")

    most = min(DECODED_TOKENS, checkpoint.max_new_tokens)
    texts = reference.run([tokens for _, tokens in chosen], len(chosen), most)
    worst, compare_tokens = 0.0, _compare_beams if checkpoint.beams else _compare_greedy
    with Bar("Comparing with transformers", len(chosen)) as progress, torch.inference_mode():
        for (row, tokens), text in zip(chosen, texts, strict=True):
            worst = max(worst, _compare_states(checkpoint, layers, tokens, most))
            compare_tokens(checkpoint, tokens, text, most, row.where)
            _compare_text(checkpoint, prompter, text.tokens, row.where)
            progress.update()
    return worst


def _encode(checkpoint: GeneratorCheckpoint, row: Row, truncated: bool) -> list[int] | None:
    """Gives transformers' ids, or None where it would cut the prefix or the template."""
    tokenizer, prompt, settings = checkpoint.tokenizer, checkpoint.prompt, checkpoint.tokenization
    text = message(prompt, row.input)
    if truncated and (prompt.chat or (prompt.prefix and settings.truncation_side == "left")):
        return None
    if checkpoint.chat:
        return checkpoint.chat.ids(text)
    tokenizer.truncation_side = settings.truncation_side
    return list(tokenizer(text, truncation=True, max_length=settings.max_length).input_ids)


def _compare_text(
    checkpoint: GeneratorCheckpoint, prompter: Prompter, ids: list[int], where: str
) -> None:
    """A continuation keeps its first space, where transformers does not."""
    theirs = checkpoint.tokenizer.decode(
        ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    if prompter.decode(ids).lstrip(" ") != theirs.lstrip(" "):
        raise OfframpError(f"{where}: the exported tokenizer decodes other text than transformers'")


def _compare_states(
    checkpoint: GeneratorCheckpoint, layers: Decoder, row: Tokens, most: int
) -> float:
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


def _generate(checkpoint: GeneratorCheckpoint, row: Tokens, most: int) -> Any:
    ids, config = torch.tensor([row.ids]), checkpoint.model.config
    # transformers 5.27 sizes a T5's cache by its encoder, which may have fewer layers.
    misfit = getattr(config, "num_decoder_layers", 0) > config.num_hidden_layers
    with warnings.catch_warnings():  # `most` may be below the checkpoint's min_length, on purpose
        warnings.filterwarnings("ignore", "Unfeasible length constraints")
        return checkpoint.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            generation_config=checkpoint.settings,
            max_new_tokens=most,
            use_cache=not misfit,
            output_scores=True,
            return_dict_in_generate=True,
        )


def _compare_beams(
    checkpoint: GeneratorCheckpoint, row: Tokens, ours: Decoded, most: int, where: str
) -> None:
    """Another text is a tie within rounding if it has the same score."""
    assert checkpoint.beams is not None
    result = _generate(checkpoint, row, most)
    best = float(result.sequences_scores[0])
    score = sum(ours.scores) / len(ours.scores) ** checkpoint.beams.length_penalty
    if not abs(score - best) <= LIMIT * max(1, abs(best)):
        raise OfframpError(f"{where}: the exported model's beam search differs from transformers'")


def _compare_greedy(
    checkpoint: GeneratorCheckpoint, row: Tokens, decoded: Decoded, most: int, where: str
) -> None:
    ours, result = decoded.tokens, _generate(checkpoint, row, most)
    theirs = result.sequences[0, -len(result.scores) :].tolist()
    for token, expected, scores in zip(ours, theirs, result.scores, strict=False):
        if token != expected:
            best = float(scores[0, expected])
            if best - float(scores[0, token]) <= LIMIT * max(1, abs(best)):
                return  # a tie within rounding, after which the texts have nothing in common
            break
    if ours != theirs:
        raise OfframpError(f"{where}: the exported model's greedy text differs from transformers'")
