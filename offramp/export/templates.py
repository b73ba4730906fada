"""A checkpoint's chat template, as the text around its messages.

It is rendered here, once, so that a bundle holds nothing to execute.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import jinja2

from offramp.export.options import ModelOptions
from offramp.runtime.bundle.schema import Prompt
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.templates import within_a_text

MARKS = "\N{OBJECT REPLACEMENT CHARACTER}\N{INTERLINEAR ANNOTATION ANCHOR}"  # one for each text


@dataclass(frozen=True)
class Chat:
    """How transformers is asked to put one text, or a pair, into the template."""

    tokenizer: Any
    messages: Callable[[Sequence[str]], list[dict[str, Any]]]
    options: Mapping[str, Any]  # of `apply_chat_template`
    count: int = 1  # of texts
    advice: str = ""  # where the template cannot be followed

    def render(self, *texts: str) -> str:
        try:
            return str(self._applied(texts, tokenize=False))
        except Exception as error:  # a template may raise whatever it likes
            raise OfframpError(f"the chat template fails ({error}){self.advice}") from error

    def ids(self, *texts: str, **options: Any) -> list[int]:
        return list(self._applied(texts, **options).input_ids)

    def prompt(self, source: str, prefix: str = "", suffix: str = "") -> Prompt:
        marks = MARKS[: self.count]
        parts = re.split(f"[{marks}]", plain := self.render(*marks))
        padded = self.render(*(f" {mark}\n" for mark in marks))
        kept = re.sub(f"([{marks}])", r" \1\n", plain)
        if re.findall(f"[{marks}]", plain) != list(marks) or padded not in (plain, kept):
            raise OfframpError(
                f"{source}'s chat template does more than wrap the message{self.advice}"
            )
        strip = padded == plain
        first = self.messages(marks)[0]
        found = Prompt(
            chat=True,
            system=first["content"] if first["role"] == "system" else None,
            opening=parts[0],
            middle="".join(parts[1:-1]),
            closing=parts[-1],
            strip=strip,
            prefix=prefix,
            suffix=suffix,
        )
        return found.model_copy(update={"plain_ids": self._plain_ids(found)})

    def ending(self, *fillers: str) -> tuple[int, ...]:
        """Finds the last tokens that do not depend on the text, as sentence-transformers does."""
        rows = [self.ids(*[each] * self.count)[::-1] for each in fillers]
        shared = [ids[0] for ids in takewhile(lambda x: len({*x}) == 1, zip(*rows, strict=False))]
        return tuple(shared[::-1]) if len(shared) < min(map(len, rows)) else ()

    def _applied(self, texts: Sequence[str], **options: Any) -> Any:
        return self.tokenizer.apply_chat_template(
            self.messages(texts), **{**self.options, **options}
        )

    def _plain_ids(self, prompt: Prompt) -> dict[str, tuple[int, ...]]:
        """What transformers spells each control token as. Nothing, for one that it cannot."""
        if not self.tokenizer.sanitize_control_tokens:
            return {}
        found, backend = dict[str, tuple[int, ...]](), self.tokenizer.backend_tokenizer
        earlier = ["a"] * (self.count - 1)
        start = prompt.opening + prompt.middle.join([*earlier, "a"])
        before = len(self.tokenizer.encode(start, add_special_tokens=False))
        after = len(within_a_text(backend, "a" + prompt.closing)[0])
        for token in self.tokenizer.get_added_vocab():
            try:
                ids = self.ids(*earlier, message := f"a{token}a")
            except ValueError:
                found[token] = ()
            else:
                if ids != self.ids(*earlier, message, sanitize_control_tokens=False):
                    found[token] = tuple(ids[before : len(ids) - after])
        return found


def chat_of(source: str, tokenizer: Any, options: ModelOptions) -> Chat | None:
    """Gives the chat of one user message, if the model has a template and it is wanted."""
    system, arguments = options.system, options.template_args or {}
    if options.no_chat_template or not tokenizer.chat_template:
        if system is not None or arguments:
            flag = "--template-arg" if system is None else "--system"
            raise OfframpError(f"{flag} is for a chat template, and none is used for {source}")
        return None
    for name in arguments:
        tokens = jinja2.Environment().lex(tokenizer.get_chat_template())
        if ("name", name) not in {token[1:] for token in tokens}:
            raise OfframpError(f"{source}'s chat template never reads {name!r}")
    first = [{"role": "system", "content": system}] * (system is not None)
    chat = Chat(
        tokenizer,
        lambda texts: [*first, {"role": "user", "content": texts[0]}],
        {"add_generation_prompt": True, **arguments},
        advice="; pass --no-chat-template and give whole prompts",
    )
    if system and system.strip() not in chat.render("a"):
        raise OfframpError(f"{source}'s chat template leaves out the --system message")
    if (
        system
        and tokenizer.sanitize_control_tokens
        and chat.ids("a") != chat.ids("a", sanitize_control_tokens=False)
    ):
        raise OfframpError("--system and --template-arg cannot hold this model's control tokens")
    return chat
