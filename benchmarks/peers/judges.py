"""The peers of a chat model that chooses a label. Each keeps what stands before the text."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Ids = list[list[int]]
Predict = Callable[[list[Any], int], list[dict[str, Any]]]


def ctranslate2_judge(threads: int, bundle: str, folder: str, *labels: str) -> Predict:
    import ctranslate2

    task, opening, verdicts = _opened(bundle, labels)
    model = ctranslate2.Generator(folder, compute_type="int8", intra_threads=threads)
    options = {"static_prompt": list(map(task.tokenizer.piece, opening)), "max_length": 1}
    options |= {"include_prompt_in_result": False, "return_logits_vocab": True}

    def logits(rows: Ids, batch_size: int) -> list[Any]:
        # In a batch of unequal prompts, its first logits follow the shortest one's length.
        found = {}
        for length in set(map(len, rows)):
            alike = [n for n, ids in enumerate(rows) if len(ids) == length]
            tokens = [list(map(task.tokenizer.piece, rows[n])) for n in alike]
            results = model.generate_batch(tokens, max_batch_size=batch_size, **options)
            found |= zip(alike, results, strict=True)
        return [np.asarray(found[n].logits[0][0]).ravel()[verdicts] for n in range(len(rows))]

    return _as_labels(task, logits)


def llama_cpp_judge(threads: int, bundle: str, file: str, *labels: str) -> Predict:
    import llama_cpp

    task, opening, verdicts = _opened(bundle, labels)
    model = llama_cpp.Llama(
        file, n_ctx=512, n_threads=threads, n_threads_batch=threads, verbose=False
    )
    model.eval(opening)

    def one(ids: list[int]) -> list[float]:
        model.n_tokens = len(opening)  # `eval` forgets the keys and values after these
        model.eval(ids)
        found = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return [found[token] for token in verdicts]

    return _as_labels(task, lambda rows, _: list(map(one, rows)))


def _opened(bundle: str, labels: tuple[str, ...]) -> tuple[Any, list[int], list[int]]:
    """Gives the bundle's task, the tokens before the text, and each label's first token."""
    from offramp.runtime.bundle.files import open_bundle
    from offramp.runtime.encoder.pipeline import task_of

    task = task_of(open_bundle(Path(bundle)))
    verdicts = [task.tokenizer.whole(label).ids[0] for label in labels]
    return task, list(task.info.tokenization.computed), verdicts


def _as_labels(task: Any, logits: Callable[[Ids, int], list[Any]]) -> Predict:
    from offramp.runtime.inputs.parsing import Text

    def predict(rows: list[Any], batch_size: int) -> list[dict[str, Any]]:
        found = logits([task.encode(Text(row)).rows[0].ids for row in rows], batch_size)
        return [{"label": task.labels[int(np.argmax(each))]} for each in found]

    return predict


SYSTEMS: dict[str, Callable[..., Predict]] = {
    "ctranslate2-judge": ctranslate2_judge,
    "llama.cpp-judge": llama_cpp_judge,
}
