"""Loads a generator in fp32 with its prompt and rules, or refuses it."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, TypeVar

import transformers
from pydantic import ValidationError

from offramp.data.rows import Row
from offramp.export.generation.families import GENERATORS
from offramp.export.generation.templates import prompt_of
from offramp.export.options import ModelOptions
from offramp.export.pretrained import load_tokenizer, load_weights
from offramp.progress import say
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.prompts import message
from offramp.runtime.generation.schema import Beams, Prompt, Rules, stray_token
from offramp.runtime.schema import Document, Tokenization

D = TypeVar("D", bound=Document)

MAX_NEW_TOKENS = 256
MAX_LENGTH = 512  # where neither the tokenizer nor the model states a limit
LONG_CONTEXT = 2048  # past this, the default limit goes by the rows, as it sizes a GPU's caches
UNSTATED = 10**9  # transformers' stand-in for no limit is far above this
WINDOWS = ("sliding_window", "attention_chunk_size")
# Settings that change transformers' output and that offramp does not apply, with their off values.
NOT_APPLIED: dict[str, object] = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "do_sample": False,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "sequence_bias": None,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "stop_strings": None,
    "max_time": None,
    "token_healing": False,
    "watermarking_config": None,
}


@dataclass(frozen=True)
class Checkpoint:
    model: Any  # its generation config holds `rules` and nothing else, so it decodes greedily
    tokenizer: Any
    tokenization: Tokenization
    prompt: Prompt
    rules: Rules
    ignored: tuple[str, ...]
    start_token: int | None
    positions: int | None
    max_new_tokens: int
    beams: Beams | None
    settings: Any  # the checkpoint's own generation config, with the `ignored` settings off


def load_checkpoint(
    source: str, config: Any, options: ModelOptions, rows: Sequence[Row] = ()
) -> Checkpoint:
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
    kept = rules.model_dump(mode="json", exclude_defaults=True)
    model.generation_config = transformers.GenerationConfig(decoder_start_token_id=start, **kept)

    positions = _positions(config, options)
    most = options.max_new_tokens or _default_new_tokens(asked, start, positions)
    if positions is not None and most >= positions:
        raise OfframpError(f"--max-new-tokens must be below {positions}, the model's length")
    room = positions - most if positions is not None and start is None else positions
    if options.max_length is not None and room is not None and options.max_length > room:
        raise OfframpError(f"--max-length must be at most {room}, got {options.max_length}")
    stated = min(room or UNSTATED, int(tokenizer.model_max_length))
    prompt = prompt_of(source, tokenizer, options)
    limit = options.max_length or (stated if stated < UNSTATED else MAX_LENGTH)
    generous = not options.max_length and limit > LONG_CONTEXT
    if generous and (needed := _needed_length(tokenizer, prompt, rows)) < limit:
        say(f"Inputs are cut at {needed:,} tokens; --max-length allows up to {limit:,}")
        limit = needed
    tokenization = Tokenization(
        file="tokenizer.json",
        max_length=limit,
        # A plain language model continues its input, so the end is what it needs.
        truncation_side="left" if start is None and not prompt.chat else tokenizer.truncation_side,
        token_types=False,
        split_special_tokens=tokenizer.split_special_tokens,
    )
    beams = _beams(source, asked, options.beams)
    used = {"num_beams": beams.num_beams} if beams else {}
    ignored = tuple(
        f"{name}={getattr(asked, name)!r}"
        for name, off in NOT_APPLIED.items()
        if getattr(asked, name, None) not in (None, off, used.get(name))
    )
    return Checkpoint(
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
        _applied(asked, used),
    )


def _model(source: str, config: Any) -> Any:
    supported = GENERATORS[config.model_type].architectures
    for name in config.architectures or []:
        if name not in supported:
            raise OfframpError(
                f"{source} is a {name}; of this family, offramp exports {supported[0]}"
            )
    for option in ("quantization_config", "add_cross_attention"):
        if getattr(config, option, None):
            raise OfframpError(f"unsupported {config.model_type} option: {option}")
    return load_weights(source, supported[0]).requires_grad_(False)


def _positions(config: Any, options: ModelOptions) -> int | None:
    """transformers' cache forgets what lies before a window, whatever the model's family."""
    positions: int | None = getattr(config, "max_position_embeddings", None)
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


def _needed_length(tokenizer: Any, prompt: Prompt, rows: Sequence[Row]) -> int:
    """A power of two that leaves room for twice the longest of the rows."""
    texts = (prompt.opening + message(prompt, row.input) + prompt.closing for row in rows)
    long = [text for text in texts if 2 * len(text.encode()) > LONG_CONTEXT]
    longest = max((len(tokenizer(text, verbose=False).input_ids) for text in long), default=0)
    return max(LONG_CONTEXT, 1 << (2 * longest - 1).bit_length())


def _beams(source: str, asked: Any, count: int | None) -> Beams | None:
    if count in (None, 1):
        return None
    found = {name: getattr(asked, name, None) for name in Beams.model_fields} | {"num_beams": count}
    return _validated(source, Beams, found)


def _validated(source: str, kind: type[D], found: dict[str, Any]) -> D:
    try:
        return kind.model_validate({name: x for name, x in found.items() if x is not None})
    except ValidationError as error:
        field = error.errors()[0]["loc"][0]
        raise OfframpError(f"{source}'s generation config has an unsupported {field}") from None


def _applied(asked: Any, used: dict[str, int]) -> Any:
    applied = deepcopy(asked)
    off = NOT_APPLIED | {"num_return_sequences": 1, "cache_implementation": None}
    for name, value in (off | used).items():
        if getattr(applied, name, None) is not None or name in used:
            setattr(applied, name, value)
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
    if start is not None and asked.max_length not in (None, 20):  # 20 is an old default
        return int(asked.max_length) - 1
    return min(MAX_NEW_TOKENS, (positions or UNSTATED) // 2)
