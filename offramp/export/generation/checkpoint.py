"""Loads a generator in fp32 with its prompt and rules, or refuses it."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, TypeVar

import transformers
from pydantic import ValidationError

from offramp.data.rows import Row
from offramp.export.families import GENERATORS
from offramp.export.generation.languages import check_languages
from offramp.export.options import ModelOptions
from offramp.export.pretrained import LONGEST, load_tokenizer, load_weights, needed_length
from offramp.export.templates import Chat, chat_of
from offramp.runtime.bundle.schema import Document, Prompt, Tokenization
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.prompts import message
from offramp.runtime.generation.schema import MOST_BEAMS, Beams, Rules, stray_token

D = TypeVar("D", bound=Document)

MAX_NEW_TOKENS = 256
MAX_LENGTH = 512  # where neither the tokenizer nor the model states a limit
UNSTATED = 10**9  # transformers' stand-in for no limit is far above this
WINDOWS = ("sliding_window", "attention_chunk_size")
# Settings of a generation config that offramp does not apply, with their off values. These choose
# another search than the greedy or the beam search, so `--beams` replaces them.
OTHER_SEARCHES: dict[str, object] = {
    "do_sample": False,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "num_return_sequences": 1,
}
# These change the text in any search.
UNSUPPORTED: dict[str, object] = {
    "guidance_scale": 1,
    "sequence_bias": None,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "constraints": None,
    "stop_strings": None,
    "max_time": None,
    "token_healing": False,
    "watermarking_config": None,
}
OLD_MAX_LENGTH = 20  # a default that transformers used to write into every config


@dataclass(frozen=True)
class GeneratorCheckpoint:
    model: Any  # its generation config holds `rules` and nothing else, so it decodes greedily
    tokenizer: Any
    tokenization: Tokenization
    prompt: Prompt
    rules: Rules
    ignored: tuple[str, ...]  # the saved settings that `--beams` replaced
    start_token: int | None
    positions: int | None
    max_new_tokens: int
    beams: Beams | None
    settings: Any  # the checkpoint's own generation config, with the `ignored` settings off
    chat: Chat | None


def load_checkpoint(
    source: str, config: Any, options: ModelOptions, rows: Sequence[Row] = ()
) -> GeneratorCheckpoint:
    """`rows` show how much of a long context the inputs use."""
    model = _model(source, config)
    # bart-large-cnn has no embedding for <mask>. The prompter refuses a text that holds it.
    tokenizer, asked = load_tokenizer(source, model, spare_controls=True), model.generation_config
    rules, start = _rules(source, asked, config.vocab_size), None
    if config.is_encoder_decoder:
        start = asked.decoder_start_token_id
        if not isinstance(start := asked.bos_token_id if start is None else start, int):
            raise OfframpError(f"{source} does not name one decoder_start_token_id")
    if stray := stray_token(rules, start, config.vocab_size):
        raise OfframpError(f"{source}'s {stray}")
    if start is not None:
        check_languages(source, tokenizer, (start, rules.forced_bos_token_id))
    beams, ignored = _search(source, asked, options.beams)
    kept = rules.model_dump(mode="json", exclude_defaults=True)
    model.generation_config = transformers.GenerationConfig(decoder_start_token_id=start, **kept)

    if config.model_type == "m2m_100":  # its positions are sines, computed for any length
        saved = int(tokenizer.model_max_length)
        wanted = options.max_length or (saved if saved <= LONGEST else 0)
        model.config.max_position_embeddings = max(config.max_position_embeddings, wanted)
    positions = _positions(model.config, options)
    most = options.max_new_tokens or _default_new_tokens(asked, start, positions)
    if positions is not None and most >= positions:
        raise OfframpError(f"--max-new-tokens must be below {positions}, the model's length")
    room = positions - most if positions is not None and start is None else positions
    if options.max_length is not None and room is not None and options.max_length > room:
        raise OfframpError(f"--max-length must be at most {room}, got {options.max_length}")
    stated = min(room or UNSTATED, int(tokenizer.model_max_length))
    chat, prefix = chat_of(source, tokenizer, options), options.prefix or ""
    prompt = chat.prompt(source, prefix) if chat else Prompt(prefix=prefix)
    limit = options.max_length or (stated if stated < UNSTATED else MAX_LENGTH)
    if not options.max_length:
        texts = (prompt.opening + message(prompt, row.input) + prompt.closing for row in rows)
        limit = needed_length(tokenizer, texts, limit)
    if start is None and not (options.max_new_tokens or asked.max_new_tokens):
        _check_total_length(source, asked, limit + most)
    tokenization = Tokenization(
        file="tokenizer.json",
        max_length=limit,
        # A plain language model continues its input, so the end is what it needs.
        truncation_side="left" if start is None and not prompt.chat else tokenizer.truncation_side,
        token_types=False,
        split_special_tokens=tokenizer.split_special_tokens,
    )
    return GeneratorCheckpoint(
        model,
        tokenizer,
        tokenization,
        prompt,
        rules,
        ignored,
        start,
        positions,
        most,
        beams,
        _applied(asked, beams),
        chat,
    )


def _model(source: str, config: Any) -> Any:
    # Of the generators, only GPT-2 reads `add_cross_attention`.
    for option in ["quantization_config"] + ["add_cross_attention"] * (config.model_type == "gpt2"):
        if getattr(config, option, None):
            raise OfframpError(f"unsupported {config.model_type} option: {option}")
    name = GENERATORS[config.model_type].architectures[0]
    return load_weights(source, name).requires_grad_(False)


def _positions(config: Any, options: ModelOptions) -> int | None:
    """transformers' cache forgets what lies before a window, whatever the model's family."""
    relative = config.model_type in ("t5", "mt5")  # they never read max_position_embeddings
    positions: int | None = None if relative else config.max_position_embeddings
    if "sliding_attention" in (kinds := getattr(config, "layer_types", None) or ()):
        raise OfframpError(f"unsupported {config.model_type} option: sliding-window attention")
    for name in () if kinds else WINDOWS:
        if (window := getattr(config, name, None)) and window < (positions or UNSTATED):
            if (options.max_length or UNSTATED) + (options.max_new_tokens or UNSTATED) > window:
                raise OfframpError(
                    f"unsupported {config.model_type} option: {name}={window}. To stay within it, "
                    f"pass --max-length and --max-new-tokens that add up to {window} or less"
                )
            positions = window
    return positions


def _search(source: str, asked: Any, given: int | None) -> tuple[Beams | None, tuple[str, ...]]:
    """Returns the original's beams, if any, and the saved settings that `given` ones replace."""
    if unsupported := _in_use(asked, UNSUPPORTED):
        raise OfframpError(
            f"{source}'s generation config has {', '.join(unsupported)}, which offramp does not "
            "apply. For the text that the model writes without that, save a copy with no such "
            "setting, and export the copy"
        )
    count = given or asked.num_beams or 1
    replaced = _in_use(asked, OTHER_SEARCHES | {"num_beams": count})
    # A model that samples has no one text to compare with, so its original is the greedy one.
    if given is None and (others := [x for x in replaced if not x.startswith("do_sample")]):
        raise OfframpError(
            f"{source}'s generation config has {', '.join(others)}, and offramp certifies one "
            "text of a greedy or a beam search. Pass --beams 1 for the greedy text, or --beams N"
        )
    if count == 1:
        return None, replaced
    if isinstance(count, int) and count > MOST_BEAMS:
        raise OfframpError(
            f"{source}'s generation config has num_beams={count}; pass --beams {MOST_BEAMS} or less"
        )
    found = {name: getattr(asked, name, None) for name in Beams.model_fields} | {"num_beams": count}
    return _validated(source, Beams, found), replaced


def _in_use(asked: Any, off: dict[str, object]) -> tuple[str, ...]:
    found = {name: getattr(asked, name, None) for name in off}
    return tuple(f"{name}={x!r}" for name, x in found.items() if x not in (None, off[name]))


def _check_total_length(source: str, asked: Any, total: int) -> None:
    """A decoder-only model's `max_length` counts its prompt, and offramp's limit does not."""
    if asked.max_length not in (None, OLD_MAX_LENGTH) and asked.max_length < total:
        raise OfframpError(
            f"{source}'s generation config has max_length={asked.max_length}, which counts the "
            "prompt too. offramp limits the new tokens alone, so pass --max-new-tokens"
        )


def _validated(source: str, kind: type[D], found: dict[str, Any]) -> D:
    try:
        return kind.model_validate({name: x for name, x in found.items() if x is not None})
    except ValidationError as error:
        field = error.errors()[0]["loc"][0]
        raise OfframpError(f"{source}'s generation config has an unsupported {field}") from None


def _applied(asked: Any, beams: Beams | None) -> Any:
    applied = deepcopy(asked)
    for name, off in (OTHER_SEARCHES | {"cache_implementation": None}).items():
        if getattr(applied, name, None) is not None:
            setattr(applied, name, off)
    applied.num_beams = beams.num_beams if beams else 1
    return applied


def _rules(source: str, asked: Any, size: int) -> Rules:
    found = {name: getattr(asked, name, None) for name in Rules.model_fields}
    if isinstance(found["eos_token_id"], int):
        found["eos_token_id"] = [found["eos_token_id"]]
    if isinstance(found["forced_eos_token_id"], list):  # they tie, and argmax takes the lowest
        found["forced_eos_token_id"] = min(found["forced_eos_token_id"])
    if found["min_new_tokens"] is not None:  # it takes precedence
        found["min_length"] = None
    for name in ("eos_token_id", "suppress_tokens", "begin_suppress_tokens"):
        found[name] = [token for token in found[name] or () if 0 <= token < size]
    return _validated(source, Rules, found)


def _default_new_tokens(asked: Any, start: int | None, positions: int | None) -> int:
    if asked.max_new_tokens:
        return int(asked.max_new_tokens)
    if start is not None and asked.max_length not in (None, OLD_MAX_LENGTH):
        return int(asked.max_length) - 1
    return min(MAX_NEW_TOKENS, (positions or UNSTATED) // 2)
