"""Results in the shapes of transformers' pipelines and sentence-transformers' `CrossEncoder`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Kind, Prompt
from offramp.runtime.errors import OfframpError, require_count, warn
from offramp.runtime.inputs.parsing import parse_inputs
from offramp.runtime.loaded import Loaded
from offramp.runtime.tasks import Task
from offramp.runtime.tasks.answers import Extract
from offramp.runtime.tasks.zero_shot import ClassifyZeroShot

ANY = object()  # every value of such a setting gives the same answer
OF_ARRAYS = {
    "show_progress_bar": ANY,
    "convert_to_numpy": True,
    "convert_to_tensor": False,
    "output_value": "sentence_embedding",
    "precision": "float32",
    "device": "cpu",
}
TOP_IMAGES = 5  # the labels that the pipeline gives for an image


def require_usual(settings: Mapping[str, Any], usual: Mapping[str, Any]) -> None:
    """Accepts another library's settings where they change no answer, and names the first other."""
    for name, value in settings.items():
        if value is not None and usual.get(name) is not ANY and value != usual.get(name):
            if name not in usual:
                raise OfframpError(f"`{name}` is not a setting that this bundle takes")
            raise OfframpError(
                f"`{name}` would change the answer, which is certified only for {usual[name]!r}"
            )


def require_pipelines_usual(task: Task, settings: Mapping[str, Any]) -> None:
    cuts = task.long == "truncate" and not task.windows
    usual: dict[str, Any] = {"truncation": cuts, "padding": ANY}
    usual |= {"max_length": task.info.tokenization.max_length} if cuts else {}
    if isinstance(task, ClassifyZeroShot):
        if isinstance(labels := settings.get("candidate_labels"), str):
            labels = [label.strip() for label in labels.split(",")]
        elif isinstance(labels, Iterable):
            settings = {**settings, "candidate_labels": (labels := list(map(str, labels)))}
        same = isinstance(labels, list) and sorted(labels) == sorted(task.labels)
        usual["candidate_labels"] = ANY if same else task.labels
        usual |= {"hypothesis_template": task.terms.hypothesis, "multi_label": False}
    elif task.aggregates:
        usual |= {"aggregation_strategy": task.info.aggregation, "ignore_labels": ["O"]}
    elif isinstance(task, Extract):
        usual |= {"top_k": 1, "handle_impossible_answer": False}
    else:
        usual |= {
            "top_k": ANY,
            "function_to_apply": task.info.activation,
            "return_all_scores": False,
        }
    require_usual(settings, usual)


def shaped(task: Task, result: Any, top_k: int | None = None) -> Any:
    """Gives one result as a pipeline does: an answer, or a list of entities or of scored labels."""
    if task.aggregates:
        return [asdict(each) for each in result.entities]
    if isinstance(task, Extract):
        return {name: getattr(result, name) for name in ("score", "start", "end", "answer")}
    scores = getattr(result, "scores", None) or {task.labels[0]: result.score}
    best = sorted(scores, key=lambda label: -scores[label])
    count = None if top_k is None else require_count("top_k", top_k)
    return [{"label": label, "score": scores[label]} for label in best[:count]]


def as_pipeline(loaded: Loaded, inputs: Any, batch_size: int, settings: dict[str, Any]) -> Any:
    if (task := loaded.pipeline.task) is None:
        return _generated(loaded, inputs, batch_size, settings)
    if task.info.vectors or task.kind is Kind.QUERIES:
        other = "`encode`" if task.info.vectors else "`rank` or `as_cross_encoder`"
        raise OfframpError(f"no pipeline stands for the task {task.info.task}; call {other}")
    second = settings.pop("candidate_labels") if isinstance(task, Extract) else None
    if isinstance(task, Extract) and (inputs is None or second is not None):
        question, context = settings.pop("question", inputs), settings.pop("context", second)
        inputs = {"question": question, "context": context}
        if isinstance(question, list):
            contexts = context if isinstance(context, list) else [context] * len(question)
            if len(contexts) != len(question):
                raise OfframpError("give one context for each question, or one for them all")
            inputs = list(zip(question, contexts, strict=True))
    require_pipelines_usual(task, settings)
    one = isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable)
    parsed = parse_inputs([inputs] if one else inputs, task.info.kind)
    top_k = settings.get("top_k", TOP_IMAGES if task.kind is Kind.IMAGES else None)
    found = [shaped(task, each, top_k) for each in _answered(loaded, parsed, batch_size)]
    if isinstance(task, ClassifyZeroShot):
        found = [
            {"sequence": given.text} | {f"{x}s": [y[x] for y in each] for x in ("label", "score")}
            for given, each in zip(parsed, found, strict=True)
        ]
    elif task.labelled and task.kind is not Kind.IMAGES and "top_k" not in settings:
        found, one = [each[0] for each in found], one and not isinstance(inputs, str)
    return found[0] if one else found


def users_text(messages: Sequence[Any], prompt: Prompt) -> Any:
    """Gives the one user message of a chat, which is all that a certificate covers."""
    if not all(isinstance(each, Mapping) for each in messages):
        raise OfframpError("`messages` must be objects with a `role` and a `content`")
    roles, texts = [each.get("role") for each in messages], list(map(_content, messages))
    if roles[:1] in (["system"], ["developer"]):
        if prompt.system is None or texts[0] != prompt.system:
            raise OfframpError(
                "this system message is not certified; leave it out, or export with it as --system"
            )
        roles = roles[1:]
    if roles != ["user"]:
        raise OfframpError(
            "`messages` must be one user message"
            + "; a longer conversation is not certified" * (len(roles) > 1)
        )
    return texts[-1]


def _content(message: Mapping[str, Any]) -> Any:
    if not isinstance(parts := message.get("content"), list):
        return parts
    if not all(isinstance(x, Mapping) and isinstance(x.get("text"), str) for x in parts):
        raise OfframpError("a message's `content` may hold only text")
    return "".join(part["text"] for part in parts)


def _generated(loaded: Loaded, inputs: Any, batch_size: int, settings: dict[str, Any]) -> Any:
    info: Any = loaded.info
    limit = loaded.token_limit(settings.pop("max_new_tokens", None))
    whole = settings.pop("return_full_text", True) and info.start_token is None
    require_usual(
        settings,
        {
            "num_return_sequences": 1,
            "do_sample": False,
            "num_beams": info.num_beams,
            "truncation": True,
        },
    )
    one = not isinstance(inputs, list) or any(isinstance(x, Mapping) for x in inputs[:1])
    given = [inputs] if one else inputs
    texts = [users_text(x, info.prompt) if isinstance(x, list) else x for x in given]
    parsed, found = parse_inputs(texts, info.kind), []
    for each, row, result in zip(
        given, parsed, _answered(loaded, parsed, batch_size, limit), strict=True
    ):
        new = result.text
        if whole:
            reply = {"role": "assistant", "content": new}
            new = [*each, reply] if isinstance(each, list) else row.text + new
        found.append([{"generated_text": new}])
    return found[0] if one else found


def _answered(
    loaded: Loaded, inputs: Sequence[Any], batch_size: int, limit: int | None = None
) -> list[Any]:
    results = loaded.answer(inputs, batch_size, limit)
    if any(each.truncated for each in results):  # these shapes have no place for the flag
        warn(f"an input was cut to {loaded.info.tokenization.max_length} tokens")
    return results


class PairScorer:
    """Stands in for a `CrossEncoder`. `Model.as_cross_encoder` gives one."""

    def __init__(self, opened: Callable[[bool], Loaded], rank: Callable[..., Any]) -> None:
        self._open, self._rank = opened, rank
        if opened(False).info.kind not in (Kind.QUERIES, Kind.PAIRS):
            raise OfframpError("a cross-encoder scores pairs of texts, and this bundle does not")

    def predict(
        self,
        sentences: Iterable[Any],
        batch_size: int = 32,
        *,
        apply_softmax: bool = False,
        full: bool = False,
        **settings: Any,
    ) -> Array:
        """Gives each pair's score or, for several labels, the logarithms of their scores."""
        require_usual(settings, OF_ARRAYS)
        loaded, given = self._open(full), list(sentences)
        one = any(isinstance(each, str) for each in given[:1])
        pairs = parse_inputs([given] if one else given, Kind.PAIRS)
        if loaded.info.kind is Kind.QUERIES:
            found = _ranked_scores(loaded, pairs, batch_size)
        elif (task := loaded.pipeline.task) and task.scored:
            results = _answered(loaded, pairs, batch_size)
            found = np.array([list(each.scores.values()) for each in results], np.float32)
            if task.info.activation == "softmax" and not apply_softmax:
                found = np.log(found.clip(np.finfo(np.float32).tiny))
        else:
            found = np.array([x.score for x in _answered(loaded, pairs, batch_size)], np.float32)
        return found[0] if one else found

    def rank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        return_documents: bool = False,
        *,
        full: bool = False,
        **settings: Any,
    ) -> Any:
        require_usual(settings, OF_ARRAYS | {"batch_size": ANY})
        return self._rank(query, documents, top_k, return_documents, full=full)


def _ranked_scores(loaded: Loaded, pairs: Sequence[Any], batch_size: int) -> Array:
    """The certificate is about a query's list, so the pairs of one query are ranked together."""
    places, found = defaultdict[str, list[int]](list), np.zeros(len(pairs), np.float32)
    for place, pair in enumerate(pairs):
        places[pair.text].append(place)
    queries = [(query, [pairs[i].text_pair for i in own]) for query, own in places.items()]
    rankings = _answered(loaded, parse_inputs(queries, Kind.QUERIES), batch_size)
    for own, ranking in zip(places.values(), rankings, strict=True):
        found[own] = ranking.with_falling_scores().scores
    return found
