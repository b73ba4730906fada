"""Loads a generator in fp32 with its prompt and rules, or refuses it."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import transformers
from pydantic import ValidationError

from offramp.export.generation.families import GENERATORS
from offramp.export.generation.templates import prompt_of
from offramp.export.options import ModelOptions
from offramp.export.pretrained import load_tokenizer, load_weights
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.schema import Prompt, Rules, stray_token
from offramp.runtime.schema import Tokenization

MAX_NEW_TOKENS = 256
MAX_LENGTH = 512  # where neither the tokenizer nor the model states a limit
UNSTATED = 10**9  # transformers' stand-in for no limit is far above this
WINDOWS = ("sliding_window", "attention_chunk_size")
# Settings that change transformers' output and that offramp does not apply, with their off values.
NOT_APPLIED: dict[str, object] = {
    "num_beams": 1,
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
    greedy: Any  # the checkpoint's own generation config, with the `ignored` settings off


def load_checkpoint(source: str, config: Any, options: ModelOptions) -> Checkpoint:
    model = _model(source, config)
    tokenizer, asked = load_tokenizer(source, model), model.generation_config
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
    tokenization = Tokenization(
        file="tokenizer.json",
        max_length=options.max_length or (stated if stated < UNSTATED else MAX_LENGTH),
        # A plain language model continues its input, so the end is what it needs.
        truncation_side="left" if start is None and not prompt.chat else tokenizer.truncation_side,
        token_types=False,
        split_special_tokens=tokenizer.split_special_tokens,
    )
    ignored = tuple(
        f"{name}={getattr(asked, name)!r}"
        for name, off in NOT_APPLIED.items()
        if getattr(asked, name, None) not in (None, off)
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
        _greedy(asked),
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


def _greedy(asked: Any) -> Any:
    greedy = deepcopy(asked)
    off = NOT_APPLIED | {"num_return_sequences": 1, "cache_implementation": None}
    for name, value in off.items():
        if getattr(greedy, name, None) is not None:
            setattr(greedy, name, value)
    return greedy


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
    try:
        return Rules.model_validate({name: x for name, x in found.items() if x is not None})
    except ValidationError as error:
        field = error.errors()[0]["loc"][0]
        raise OfframpError(f"{source}'s generation config has an unsupported {field}") from None


def _default_new_tokens(asked: Any, start: int | None, positions: int | None) -> int:
    if asked.max_new_tokens:
        return int(asked.max_new_tokens)
    if start is not None and asked.max_length not in (None, 20):  # 20 is an old default
        return int(asked.max_length) - 1
    return min(MAX_NEW_TOKENS, (positions or UNSTATED) // 2)
