"""A language model as a classifier or a reranker, by the logits of a few of its tokens."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers.modeling_outputs import SequenceClassifierOutput

from offramp.data.rows import Row
from offramp.export.options import ModelOptions
from offramp.export.templates import Chat, chat_of
from offramp.progress import say
from offramp.runtime.bundle.schema import Prompt
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.tokenizer import some_text

TRIED_ROWS, TRIED_CHARACTERS = 4, 1_000
LEAST_CHANCE = 0.2  # of all labels together, below which the model would rather say something else


class Answering(nn.Module):
    """A decoder with some rows of its vocabulary head, which answers as a sequence classifier."""

    def __init__(self, model: Any, rows: torch.Tensor) -> None:
        super().__init__()
        self.base_model, self.config = model.base_model, model.config
        self.score = nn.Linear(rows.shape[1], len(rows), bias=False)
        self.score.weight = nn.Parameter(rows.detach().clone())

    def forward(self, input_ids: torch.Tensor, **options: Any) -> Any:
        """Runs rows that have no padding."""
        found = self.base_model(input_ids=input_ids, **options)
        logits: Any = self.score(found[0][:, -1])
        return SequenceClassifierOutput(logits=logits, hidden_states=found.hidden_states)


def as_reranker(source: str, model: Any, modules: Sequence[Any]) -> Answering:
    """`modules` follow the model in a `CrossEncoder`."""
    if [type(each).__name__ for each in modules] != ["LogitScore"]:
        raise OfframpError(f"{source} is a language model whose modules are not one LogitScore")
    rows, yes, no = model.lm_head.weight, modules[0].true_token_id, modules[0].false_token_id
    if yes == no:
        raise OfframpError(f"{source}'s tokenizer has no tokens of their own for yes and no")
    return Answering(model, rows[[yes]] - (0 if no is None else rows[[no]]))


def as_chooser(
    source: str, model: Any, tokenizer: Any, options: ModelOptions, rows: Sequence[Row]
) -> tuple[Answering, Chat, Prompt]:
    tokenizer.sanitize_control_tokens = True
    before, after = (options.prompt or "").split("{}")
    if (chat := chat_of(source, tokenizer, options)) is None:
        chat, before, after = _without_template(tokenizer, before, after), "", ""
    prompt = chat.prompt(source, before, after)
    if prompt.strip:
        before, after = before.lstrip(), after.rstrip()
    fillers = (before + each + after for each in ("0", some_text(tokenizer.backend_tokenizer)))
    update = {"prefix": before, "suffix": after, "ending": chat.ending(*fillers)}
    tokens = _first_tokens(chat, before + "0" + after, options.labels)
    texts = [before + row.input.text[:TRIED_CHARACTERS] + after for row in rows[:TRIED_ROWS]]
    _note_other_answers(model, chat, texts, tokens)
    return Answering(model, model.lm_head.weight[tokens]), chat, prompt.model_copy(update=update)


def _without_template(tokenizer: Any, before: str, after: str) -> Chat:
    """The prompt itself becomes the template, so that only the caller's text is sanitized."""
    added = tokenizer("a", return_special_tokens_mask=True)
    leading = added.input_ids[: added.special_tokens_mask.index(0)]
    start = "".join(tokenizer.convert_ids_to_tokens(leading)) + before
    first, last = (json.dumps(each, ensure_ascii=False) for each in (start, after))
    template = f"{{{{ {first} }}}}{{{{ messages[0].content }}}}{{{{ {last} }}}}"
    return Chat(
        tokenizer, lambda x: [{"role": "user", "content": x[0]}], {"chat_template": template}
    )


def _first_tokens(chat: Chat, message: str, labels: Sequence[str]) -> list[int]:
    """Finds the token with which each label would begin the answer."""
    tokenizer, asked, found = chat.tokenizer, chat.render(message), dict[int, str]()
    start = tokenizer.encode(asked, add_special_tokens=False)
    for label in labels:
        ids = tokenizer.encode(asked + label, add_special_tokens=False)
        if ids[: len(start)] != start or len(ids) == len(start):
            raise OfframpError(
                f"the label {label!r} joins the prompt's last token; end the prompt with no space, "
                "and begin each label with one"
            )
        first, name = ids[len(start)], tokenizer.convert_ids_to_tokens(ids[len(start)])
        if first == tokenizer.unk_token_id:
            raise OfframpError(f"the model's tokenizer has no token for the label {label!r}")
        if first in found:
            raise OfframpError(
                f"the labels {found[first]!r} and {label!r} both begin with the token {name!r}, "
                "and only the first token is read; choose labels that begin differently"
            )
        found[first] = label
    return list(found)


@torch.inference_mode()
def _note_other_answers(model: Any, chat: Chat, texts: Sequence[str], tokens: list[int]) -> None:
    """A softmax over the labels hides that the model would begin with another word, or think."""
    if not texts:
        return
    rows = (torch.tensor([chat.ids(text)]) for text in texts)
    chances = torch.stack([model(x, logits_to_keep=1).logits[0, -1].softmax(0) for x in rows]).mean(
        0
    )
    if (share := float(chances[tokens].sum())) < LEAST_CHANCE:
        likeliest = chat.tokenizer.decode([int(chances.argmax())])
        say(
            f"The labels have only {share:.1%} of the model's probability, and it would rather "
            f"begin with {likeliest!r}. Another prompt, spelling or --template-arg may judge better"
        )
