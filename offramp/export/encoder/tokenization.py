"""How an encoder's bundle reads its input: the limit, the token types and any chat template."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from offramp.data.rows import Row
from offramp.export.families import DECODERS
from offramp.export.options import ModelOptions
from offramp.export.pretrained import LONGEST, needed_length
from offramp.runtime.bundle.schema import Prompt, Tokenization
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.templates import cleaned, tokens_of
from offramp.runtime.tasks import TASKS
from offramp.runtime.tasks.answers import WINDOW
from offramp.runtime.tasks.base import SEQUENCE

LEAST_ROOM = 2  # tokens that a template must leave for a text


def tokenization_of(
    source: str,
    model: Any,
    tokenizer: Any,
    task: str,
    options: ModelOptions,
    pairs: bool,
    rows: Sequence[Row],
) -> Tokenization:
    config, max_length = model.config, options.max_length
    embeddings, typed = (
        getattr(model.base_model, "embeddings", None),
        "token_type_ids" in tokenizer.model_input_names,
    )
    if (padding := getattr(embeddings, "padding_idx", -1)) is None:
        raise OfframpError(f"{source}'s config has no pad_token_id, from which it counts positions")
    usual = config.max_position_embeddings - padding - 1  # as in RoBERTa
    # A model with no table of positions, such as ModernBERT, reads texts of any length.
    tabled = getattr(embeddings, "position_embeddings", None) or config.model_type == "bart"
    positions = usual if tabled else max(usual, LONGEST)
    if config.model_type == "bart" and tokenizer("a").input_ids[-1:] != [config.eos_token_id]:
        raise OfframpError(f"{source}'s tokenizer does not end a text with the token that it reads")
    if typed and (table := getattr(embeddings, "token_type_embeddings", None)) is not None:
        types = max(tokenizer(*["a"] * (1 + pairs)).token_type_ids, default=0) + 1
        if types > table.num_embeddings:
            raise OfframpError(
                f"{source}'s tokenizer gives {types} token types, and its model has embeddings "
                f"for {table.num_embeddings} (type_vocab_size)"
            )
    windows = TASKS[task].objective == "span"  # a question shares each window with its context
    shortest = (tokenizer.num_special_tokens_to_add(pair=pairs) + 2) * (4 if windows else 1)
    if max_length is not None and not shortest <= max_length <= positions:
        raise OfframpError(f"--max-length must be from {shortest} to {positions}, got {max_length}")
    if windows and "left" in (tokenizer.padding_side, tokenizer.truncation_side):
        raise OfframpError(f"{source}'s tokenizer pads or cuts on the left, which is not supported")
    stated = int(tokenizer.model_max_length)
    limit = max_length or min(
        stated if stated <= positions else usual, *[WINDOW] * windows, positions
    )
    if limit < shortest:
        raise OfframpError(f"{source}'s limit of {limit} tokens leaves no room; pass --max-length")
    if config.model_type in DECODERS and not max_length:
        texts = map(_longest, rows if options.long != "windows" else ())
        prompt = (options.system or "") + (options.prompt or "")
        limit = needed_length(tokenizer, texts, limit, prompt)
    skips = config.model_type in DECODERS and type(model).__name__.endswith(SEQUENCE)
    return Tokenization(
        file="tokenizer.json",
        max_length=limit,
        truncation_side=tokenizer.truncation_side,
        token_types=typed,
        split_special_tokens=tokenizer.split_special_tokens,
        unknown_id=tokenizer.unk_token_id if TASKS[task].aggregates else None,
        long="truncate" if TASKS[task].windows else options.long or "truncate",
        unread_id=config.pad_token_id if skips else None,
    )


def with_templates(
    plain: Tokenization, tokenizer: Any, templates: Mapping[str, Prompt], computes: bool
) -> Tokenization:
    """With `computes`, the graphs hold the tokens that stand before the text."""
    if not templates:
        return plain
    opening: tuple[int, ...] = ()
    for prompt in templates.values():
        empty = [cleaned(prompt, prompt.prefix + prompt.suffix)] * (1 + bool(prompt.middle))
        ids, spans = tokens_of(tokenizer.backend_tokenizer, prompt, empty, "the prompt")
        if max(len(ids), len(prompt.ending)) + LEAST_ROOM > plain.max_length:
            raise OfframpError(
                f"the prompt and its template take {len(ids):,} tokens, and leave a text no room "
                f"in {plain.max_length:,}; shorten the prompt or raise --max-length"
            )
        if computes:
            settled = _settled(prompt.opening + prompt.prefix, tokenizer.get_added_vocab())
            count = len(list(takewhile(lambda span: span and span[1] <= settled, spans)))  # noqa: B023
            opening = tuple(ids[: min(count, len(ids) - 1)])
    update = {"templates": dict(templates), "computed": opening, "truncation_side": "right"}
    return plain.model_copy(update=update)


def _settled(before: str, added: Mapping[str, int]) -> int:
    """Counts the characters whose tokens no later text can change.

    They end with a word that a space follows, or with an added token.
    """
    ends = [each.end() for each in re.finditer(r"\S(?= )", before)]
    return max([0, *ends, *(before.rfind(x) + len(x) for x in added if x in before)])


def _longest(row: Row) -> str:
    others = getattr(row.input, "documents", None) or [getattr(row.input, "text_pair", None) or ""]
    return str(row.input.text + max(others, key=len))
