"""A checkpoint's chat template, as the text around one message."""

from typing import Any

from offramp.export.options import ModelOptions
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.prompts import within_a_text
from offramp.runtime.generation.schema import Prompt


def prompt_of(source: str, tokenizer: Any, options: ModelOptions) -> Prompt:
    """The chat template is rendered here, once, so that a bundle holds nothing to execute."""
    prefix = options.prefix or ""
    if options.no_chat_template or not tokenizer.chat_template:
        return Prompt(prefix=prefix)
    mark = "\N{OBJECT REPLACEMENT CHARACTER}"
    opening, *rest = render(tokenizer, mark).split(mark)
    padded = render(tokenizer, f" {mark}\n")
    for strip in (False, True):
        if len(rest) == 1 and padded == opening + (mark if strip else f" {mark}\n") + rest[0]:
            prompt = Prompt(prefix=prefix, chat=True, opening=opening, closing=rest[0], strip=strip)
            return prompt.model_copy(update={"plain_ids": _plain_ids(tokenizer, prompt)})
    raise OfframpError(
        f"{source}'s chat template does more than wrap the message; pass --no-chat-template and "
        "give whole prompts"
    )


def render(tokenizer: Any, message: str) -> str:
    chat = [{"role": "user", "content": message}]
    try:
        return str(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
    except Exception as error:  # a template may raise whatever it likes
        raise OfframpError(f"the chat template fails ({error}); pass --no-chat-template") from error


def chat_ids(tokenizer: Any, message: str, **options: Any) -> list[int]:
    chat = [{"role": "user", "content": message}]
    return list(
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, **options).input_ids
    )


def _plain_ids(tokenizer: Any, prompt: Prompt) -> dict[str, tuple[int, ...]]:
    """What transformers spells each control token as. Nothing, for one that it cannot sanitize."""
    if not tokenizer.sanitize_control_tokens:
        return {}
    found, backend = dict[str, tuple[int, ...]](), tokenizer.backend_tokenizer
    before = len(tokenizer.encode(prompt.opening + "a", add_special_tokens=False))
    after = len(within_a_text(backend, "a" + prompt.closing)[0])
    for token in tokenizer.get_added_vocab():
        try:
            ids = chat_ids(tokenizer, message := f"a{token}a")
        except ValueError:
            found[token] = ()
        else:
            if ids != chat_ids(tokenizer, message, sanitize_control_tokens=False):
                found[token] = tuple(ids[before : len(ids) - after])
    return found
