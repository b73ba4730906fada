"""One system under test, in a process of its own: worker.py KIND THREADS ARGUMENT...

Reads {"rows", "batch_size"} a line, and answers with the seconds it took and each row's output.
The clock covers everything from text to label, score or text.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import judges
import numpy as np
import writers

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would spin beside the model's

PIXELS = "pixel_values"

Predict = Callable[[list[Any], int], list[dict[str, Any]]]


def offramp_system(threads: int, bundle: str, backend: str) -> Predict:
    import offramp

    model = offramp.load(bundle, threads=threads, backend=backend)
    return lambda rows, batch_size: [r.to_dict() for r in model.predict(rows, batch_size)]


def static_system(threads: int, bundle: str, graph: str, depth: str) -> Predict:
    """One graph, in offramp's own runtime."""
    from offramp.runtime.backends.table import CPU
    from offramp.runtime.bundle.files import open_bundle
    from offramp.runtime.bundle.schema import Policy, Stage
    from offramp.runtime.kinds import open_pipeline
    from offramp.runtime.loaded import Loaded
    from offramp.runtime.loading import Options
    from offramp.runtime.model import Model

    stage = Stage(graph=graph, depth=int(depth), threshold=None)
    policy = Policy(precision="int8", measure=None, stages=(stage,))
    model = Model(
        Loaded(open_pipeline(open_bundle(bundle), policy, CPU, threads)), Options(threads)
    )
    return lambda rows, batch_size: [r.to_dict() for r in model.predict(rows, batch_size)]


def transformers_system(threads: int, source: str) -> Predict:
    import torch
    import transformers

    torch.set_num_threads(threads)
    (kind,) = transformers.AutoConfig.from_pretrained(source).architectures
    reader = transformers.AutoTokenizer
    names = [PIXELS] if "Image" in kind else reader.from_pretrained(source).model_input_names
    model = getattr(transformers, kind).from_pretrained(source).float().eval()

    @torch.inference_mode()
    def logits(rows: list[Any]) -> Any:
        found = model(**{n: torch.from_numpy(x) for n, x in _feed(rows, names).items()})
        return _one([x.numpy() for x in found.values()])

    return _sorted_batches(logits, source)


def optimum_system(threads: int, folder: str, graph: str) -> Predict:
    """Optimum's graph in a session such as it opens, which is faster without its wrapper."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(Path(folder, graph), options, ["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]
    return _sorted_batches(lambda rows: _one(session.run(None, _feed(rows, names))), folder)


def packed_system(threads: int, folder: str) -> Predict:
    """What `offramp pack` wrote, in a session with the default options."""
    import onnxruntime
    import tokenizers

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(Path(folder, "model.onnx"), options)
    (tokenizer := tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")).enable_padding()

    def answer(rows: list[Any]) -> list[dict[str, Any]]:
        feed = _feed(tokenizer.encode_batch_fast(rows), ["input_ids", "attention_mask"])
        found = zip(*(each.tolist() for each in session.run(None, feed)), strict=True)
        return [{"logits": logits, "exit_layer": layer} for logits, layer in found]

    return _by_length(answer)


def optimum_class(threads: int, folder: str) -> Predict:
    from optimum.onnxruntime import ORTModelForSequenceClassification
    from transformers import AutoTokenizer

    model = ORTModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def answer(rows: list[Any]) -> list[dict[str, Any]]:
        feed = tokenizer(rows, padding=True, truncation=True, return_tensors="np")
        return [{"logits": each} for each in model(**feed).logits.tolist()]

    return _by_length(answer)


def openvino_system(threads: int, folder: str, precision: str) -> Predict:
    import openvino

    # Where a CPU has bf16, OpenVINO would use it for the fp32 model too.
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    settings |= {"INFERENCE_PRECISION_HINT": "f32"} if precision == "fp32" else {}
    model = openvino.Core().compile_model(f"{folder}/openvino_{precision}.xml", "CPU", settings)
    request = model.create_infer_request()
    names = [value.any_name for value in model.inputs]
    return _sorted_batches(
        lambda rows: _one(request.infer(_feed(rows, names), share_inputs=True).to_tuple()), folder
    )


def ctranslate2_encoder(threads: int, folder: str, precision: str, activation: str) -> Predict:
    import ctranslate2

    model = ctranslate2.Encoder(
        f"{folder}/ctranslate2", compute_type=precision, intra_threads=threads
    )
    *hidden, down, down_bias = np.load(f"{folder}/classifier.npz").values() or (None, None)
    activated = {"tanh": np.tanh, "relu": lambda x: np.maximum(x, 0)}.get(activation)

    def logits(rows: list[Any]) -> Any:
        ids, types = ([getattr(e, field) for e in rows] for field in ("ids", "type_ids"))
        states = np.asarray(model.forward_batch(ids, token_type_ids=types).last_hidden_state)
        read = activated(states[:, 0] @ hidden[0] + hidden[1]) if activated else states
        return read if down is None else read @ down + down_bias

    return _sorted_batches(logits, folder, pads=False)


def _feed(encodings: list[Any], names: list[str]) -> dict[str, Any]:
    if names == [PIXELS]:
        return {PIXELS: np.stack(encodings)}
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(e, fields[name]) for e in encodings]) for name in names}


def _sorted_batches(
    logits_of: Callable[[list[Any]], Any], source: str, pads: bool = True
) -> Predict:
    """`logits_of` gets tokenized rows, batched by their number of tokens."""
    from transformers import AutoConfig, AutoTokenizer

    if (config := AutoConfig.from_pretrained(source)).model_type == "vit":
        return _of_pictures(logits_of, config)
    wrapper = AutoTokenizer.from_pretrained(source)
    if bundle := os.environ.get("STEPS_OF"):
        return _within_task(logits_of, bundle, config, wrapper.pad_token_id if pads else None)
    tokenizer, pad_id = wrapper.backend_tokenizer, wrapper.pad_token_id
    tokenizer.enable_truncation(min(wrapper.model_max_length, 512))
    tokenizer.no_padding()

    def result(logits: Any) -> dict[str, Any]:
        if config.problem_type == "multi_label_classification":
            return {"labels": [config.id2label[int(i)] for i in np.flatnonzero(logits > 0)]}
        if len(logits) > 1:
            return {"label": config.id2label[int(logits.argmax())]}
        raw = config.problem_type == "regression"
        return {"score": float(logits[0] if raw else 1 / (1 + np.exp(-logits[0])))}

    def answer(encodings: list[Any]) -> list[dict[str, Any]]:
        for encoding in encodings[:-1] if pads else ():
            encoding.pad(len(encodings[-1]), pad_id=pad_id)
        return list(map(result, logits_of(encodings)))

    predict = _by_length(answer)
    return lambda rows, batch_size: predict(tokenizer.encode_batch_fast(rows), batch_size)


def _of_pictures(logits_of: Callable[[list[Any]], Any], config: Any) -> Predict:
    """With the steps of ViT's own processor, which take longer through its class."""
    from PIL import Image

    def pixels(path: str) -> Any:
        picture = Image.open(path).convert("RGB").resize([config.image_size] * 2, Image.BILINEAR)
        return np.asarray(picture, np.float32).transpose(2, 0, 1) / 127.5 - 1

    def answer(paths: list[Any]) -> list[dict[str, Any]]:
        found = logits_of(list(map(pixels, paths)))
        return [{"label": config.id2label[int(each.argmax())]} for each in found]

    return _by_length(answer, lambda _: 0)


def _within_task(
    logits_of: Callable[[list[Any]], Any], bundle: str, config: Any, pad_id: int | None
) -> Predict:
    """A peer's model between offramp's steps, which are quicker than transformers' pipelines."""
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from offramp.runtime.bundle.files import open_bundle
    from offramp.runtime.encoder.pipeline import task_of
    from offramp.runtime.inputs.parsing import parse_inputs

    task = task_of(open_bundle(bundle))

    def as_the_task_has_it(found: Any) -> Any:
        if vectors := task.info.vectors:
            assert (vectors.pooling, vectors.normalized) == (("mean",), True)
            total = found.sum(0)
            return (total / np.linalg.norm(total)).tolist()
        if task.terms.labels and len(found) > 1:
            return found[[config.label2id[task.info.labels[0]]]]
        return np.array(found)

    def answer(rows: list[Any]) -> list[Any]:
        padded = []
        for ids, types in rows:
            zeros = [0] * (len(rows[-1][0]) - len(ids)) * (pad_id is not None)
            mask = [1] * len(ids) + zeros
            padded.append(
                SimpleNamespace(
                    ids=ids + [pad_id] * len(zeros), type_ids=types + zeros, attention_mask=mask
                )
            )
        found = zip(logits_of(padded), rows, strict=True)
        return [as_the_task_has_it(x[: len(ids)] if x.ndim == 2 else x) for x, (ids, _) in found]

    def predict(inputs: list[Any], batch_size: int) -> list[dict[str, Any]]:
        items = list(map(task.encode, parse_inputs(inputs, task.info.kind)))
        rows = [row[:2] for item in items for row in item.rows]
        # One input's rows may always share a batch.
        logits = iter(
            _by_length(answer, lambda row: len(row[0]))(
                rows, max(batch_size, 8 * (len(items) == 1))
            )
        )
        depth = [task.info.num_layers]
        return [
            task.result(x, list(islice(logits, len(x.rows))), depth * len(x.rows)).to_dict()
            for x in items
        ]

    return predict


def _one(outputs: Any) -> Any:
    """A span's start and end come as two."""
    return outputs[0] if len(outputs) == 1 else np.stack(outputs, -1)


def _by_length(
    answer: Callable[[list[Any]], list[dict[str, Any]]], length: Callable[[Any], int] = len
) -> Predict:
    def predict(rows: list[Any], batch_size: int) -> list[dict[str, Any]]:
        order = sorted(range(len(rows)), key=lambda i: length(rows[i]))
        results = {}
        for start in range(0, len(rows), batch_size):
            chosen = order[start : start + batch_size]
            results.update(zip(chosen, answer([rows[i] for i in chosen]), strict=True))
        return [results[i] for i in range(len(rows))]

    return predict


SYSTEMS: dict[str, Callable[..., Predict]] = {
    "offramp": offramp_system,
    "transformers": transformers_system,
    "static": static_system,
    "optimum": optimum_system,
    "packed": packed_system,
    "optimum-class": optimum_class,
    "openvino": openvino_system,
    "ctranslate2-encoder": ctranslate2_encoder,
    **writers.SYSTEMS,
    **judges.SYSTEMS,
}


def main() -> None:
    channel, sys.stdout = sys.stdout, sys.stderr  # libraries may print
    predict = SYSTEMS[sys.argv[1]](int(sys.argv[2]), *sys.argv[3:])
    for line in sys.stdin:
        request = json.loads(line)
        rows = [row if isinstance(row, str) else tuple(row) for row in request["rows"]]
        size = request["batch_size"]
        # At batch 1 every row is a call of its own, as in a service.
        calls = [[row] for row in rows] if size == 1 else [rows]
        predict(rows[:2], size)  # back into the caches, after the other systems' turns
        results, seconds = [], 0.0
        for call in calls:
            start = time.perf_counter()
            found = predict(call, size)
            seconds += (took := time.perf_counter() - start)
            results += [each | {"call_ms": 1000 * took} for each in found]
        print(json.dumps({"seconds": seconds, "results": results}), file=channel, flush=True)


if __name__ == "__main__":
    main()
