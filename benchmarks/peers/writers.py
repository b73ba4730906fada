"""The systems that generate text. The peers take their prompts and settings from a bundle."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

Ids = list[list[int]]
Predict = Callable[[list[Any], int], list[dict[str, Any]]]


def offramp_writer(threads: int, bundle: str) -> Predict:
    import offramp

    model = offramp.load(bundle, threads=threads)
    return lambda rows, batch_size: [r.to_dict() for r in model.generate(rows, batch_size)]


def transformers_writer(threads: int, bundle: str) -> Predict:
    import torch
    import transformers

    torch.set_num_threads(threads)
    info, _ = _opened(bundle)
    causal, stops = info.start_token is None, info.rules.eos_token_id
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForSeq2SeqLM
    model = auto.from_pretrained(info.source, dtype=torch.float32)
    options = {"max_new_tokens": info.max_new_tokens, "num_beams": info.num_beams}

    def write(prompts: Ids, batch_size: int) -> Ids:
        order, found = sorted(range(len(prompts)), key=lambda i: len(prompts[i])), {}
        for start in range(0, len(order), batch_size):
            rows = [torch.tensor(prompts[i]) for i in order[start : start + batch_size]]
            ids, mask = (
                torch.nn.utils.rnn.pad_sequence(x, True, padding_side="left" if causal else "right")
                for x in (rows, list(map(torch.ones_like, rows)))
            )
            outputs = model.generate(ids, attention_mask=mask, do_sample=False, **options)
            new = outputs[:, ids.shape[1] if causal else 1 :].tolist()
            for i, row in zip(order[start:], new, strict=False):
                found[i] = row[: next((n + 1 for n, x in enumerate(row) if x in stops), None)]
        return [found[i] for i in range(len(prompts))]

    return _as_texts(bundle, write)


def ctranslate2_writer(threads: int, bundle: str, folder: str, precision: str) -> Predict:
    """It sorts a call's rows by length itself, and drops finished rows from a batch."""
    import ctranslate2
    import tokenizers

    info, opened = _opened(bundle)
    words = tokenizers.Tokenizer.from_file(str(opened.path(info.tokenization.file)))
    causal, rules = info.start_token is None, info.rules
    kind = ctranslate2.Generator if causal else ctranslate2.Translator
    model = kind(folder, compute_type=precision, intra_threads=threads)
    options = {"beam_size": info.num_beams, "no_repeat_ngram_size": rules.no_repeat_ngram_size}
    options |= {"return_end_token": True, "end_token": list(rules.eos_token_id)}
    options |= {"length_penalty": info.beams.length_penalty} if info.beams else {}

    def write(prompts: Ids, batch_size: int) -> Ids:
        tokens = [list(map(words.id_to_token, ids)) for ids in prompts]
        if causal:
            own = {"max_length": info.max_new_tokens, "include_prompt_in_result": False}
            results = model.generate_batch(tokens, max_batch_size=batch_size, **own | options)
            return [result.sequences_ids[0] for result in results]
        own = {"max_decoding_length": info.max_new_tokens}
        own["min_decoding_length"] = max(rules.min_length - 1, rules.min_new_tokens)
        results = model.translate_batch(tokens, max_batch_size=batch_size, **own | options)
        return [list(map(words.token_to_id, result.hypotheses[0])) for result in results]

    return _as_texts(bundle, write)


def llama_cpp_writer(threads: int, bundle: str, model: str) -> Predict:
    """Through the binding, which pip compiles for this CPU. It keeps the prompts' common start."""
    from llama_cpp import Llama

    info, _ = _opened(bundle)
    writer = Llama(model, n_ctx=4096, n_threads=threads, n_threads_batch=threads, verbose=False)

    def one(prompt: list[int]) -> list[int]:
        tokens = []
        for token in islice(writer.generate(prompt, temp=0, repeat_penalty=1), info.max_new_tokens):
            tokens.append(token)
            if token in info.rules.eos_token_id:
                break
        return tokens

    return _as_texts(bundle, lambda prompts, _: list(map(one, prompts)))


def _opened(bundle: str) -> tuple[Any, Any]:
    from offramp.runtime.bundle.files import open_bundle

    opened = open_bundle(Path(bundle))
    return opened.info, opened


def _as_texts(bundle: str, write: Callable[[Ids, int], Ids]) -> Predict:
    from offramp.runtime.generation.pipeline import prompter_of
    from offramp.runtime.inputs.parsing import Text

    prompter = prompter_of(_opened(bundle)[1])

    def predict(rows: list[Any], batch_size: int) -> list[dict[str, Any]]:
        outputs = write([prompter.encode(Text(row)).ids for row in rows], batch_size)
        return [{"text": prompter.decode(ids), "tokens": len(ids)} for ids in outputs]

    return predict


SYSTEMS: dict[str, Callable[..., Predict]] = {
    "offramp-generator": offramp_writer,
    "transformers-generator": transformers_writer,
    "ctranslate2": ctranslate2_writer,
    "llama.cpp": llama_cpp_writer,
}
