"""`offramp pack`: a certified cascade as one ONNX file, with the files that Optimum reads."""

import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tokenizers

from offramp.calibrate.inherit import last_columns
from offramp.data.formats import rereadable
from offramp.data.rows import Source, read_rows
from offramp.graphs.encoder.cascade import cascade_graph
from offramp.progress import Bar
from offramp.runtime.backends.engine import Array
from offramp.runtime.backends.hardware import thread_count
from offramp.runtime.backends.table import CPU
from offramp.runtime.bundle.files import AnyBundle, Bundle, reading
from offramp.runtime.bundle.schema import ModelInfo
from offramp.runtime.encoder.cascade import outcomes
from offramp.runtime.encoder.pipeline import EncoderPipeline
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.inputs.tokenizer import open_tokenizer
from offramp.runtime.targets import canaries
from offramp.runtime.targets.selection import as_served

GIVEN_UP = (
    "It has no audit, and nothing checks it when it is loaded. Another CPU or another release of "
    "ONNX Runtime may round differently, so have your service replay canaries.json as it starts."
)
PROBLEMS = {  # the tasks whose answer is one row's output, by transformers' `problem_type`
    "classification": "single_label_classification",
    "multi-label": "multi_label_classification",
    "regression": "regression",
    "embedding": None,
}
BATCH = 32


def pack(root: Path, target: Path, data: Source, columns: Mapping[str, str]) -> int:
    """Returns the number of rows on which the file has answered as the bundle does."""
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise OfframpError(f"{target} exists and is no empty folder; name a new one")
    data = rereadable(data)

    def write(found: AnyBundle) -> int:
        _require_one_graph(found.info)
        rows = list(read_rows(data, columns, found.info.kind, last_columns(found)))
        bundle = as_served(found, "cpu", threads := thread_count(None))
        assert isinstance(bundle, Bundle)
        policy, certificate = bundle.target("cpu")
        served = EncoderPipeline(bundle, policy, CPU, threads)
        canaries.checked(certificate, served, bundle)
        known = {
            f"canary {number}": Text(each.text, each.text_pair)
            for number, each in enumerate(certificate.canaries, 1)
        }
        model = cascade_graph(bundle.folder, policy, served.task)
        metadata = {
            "offramp.certificate": certificate.model_dump_json(),
            "offramp.canaries": json.dumps(_answers(served, list(known.items()))),
        }
        onnx.helper.set_model_props(model, metadata)
        target.resolve().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".pack-", dir=target.resolve().parent) as scratch:
            (folder := Path(scratch) / "packed").mkdir()
            (folder / "model.onnx").write_bytes(model.SerializeToString())
            del model
            # Some languages' bindings cannot read a model's metadata.
            for key, text in metadata.items():
                (folder / f"{key.removeprefix('offramp.')}.json").write_text(text + "\n", "utf-8")
            _write_settings(bundle, policy.thresholds, folder)
            inputs = [*known.items(), *((row.where, row.input) for row in rows)]
            _check_same(folder, served, inputs, threads)
            if target.exists():
                target.resolve().rmdir()
            shutil.move(folder, target.resolve())
        return len(rows)

    return reading(root, write)


def _require_one_graph(info: Any) -> None:
    outside = f"the task {info.task} has steps" if info.task not in PROBLEMS else None
    if isinstance(info, ModelInfo) and not outside:
        reads = info.tokenization
        if reads.long != "truncate":
            outside = f"--long {reads.long} is a step"
        elif reads.templates or reads.prefix or (info.vectors and info.vectors.default_prompt):
            outside = "its prompt is a step"
        elif reads.unread_id is not None:
            outside = "a decoder's choice of its last token is a step"
    if outside:
        raise OfframpError(
            f"this bundle cannot be packed: {outside} outside a graph; ship it with `offramp slim`"
        )


def _write_settings(bundle: Bundle, thresholds: dict[str, float], folder: Path) -> None:
    info, reads = bundle.info, bundle.info.tokenization
    tokenizer = open_tokenizer(bundle.path(reads.file), reads)
    tokenizer.enable_truncation(
        reads.max_length, strategy=reads.truncation, direction=reads.truncation_side
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    # The graph drops whatever the mask hides, so any token may pad.
    specials = [x.content for x in tokenizer.get_added_tokens_decoder().values() if x.special]
    typed = ["token_type_ids"] * (info.pairs and reads.token_types)
    files: dict[str, dict[str, Any]] = {
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": reads.max_length,
            "truncation_side": reads.truncation_side,
            "split_special_tokens": reads.split_special_tokens,
            "model_input_names": ["input_ids", *typed, "attention_mask"],
            "pad_token": min(specials, key=lambda x: "pad" not in x.lower(), default=None),
        },
        "config.json": {
            "model_type": info.family,
            "problem_type": PROBLEMS[info.task],
            "function_to_apply": info.activation,
            "thresholds": thresholds,
            "prompts": info.vectors.prompts if info.vectors else {},
            "id2label": dict(enumerate(info.labels)),
            "label2id": {label: number for number, label in enumerate(info.labels)},
        },
    }
    for name, fields in files.items():
        (folder / name).write_text(json.dumps(fields, indent=2) + "\n")


def _answers(served: EncoderPipeline, inputs: Sequence[tuple[str, Any]]) -> list[dict[str, Any]]:
    items = [served.encode(given, where) for where, given in inputs]
    return [
        {
            "input_ids": item.rows[0].ids,
            "token_type_ids": item.rows[0].types,
            "output": outcome.logits[0],
            "exit_layer": outcome.depths[0],
        }
        for item, outcome in zip(
            items, outcomes(served.chain, served.task, items, BATCH), strict=True
        )
    ]


def _check_same(
    folder: Path, served: EncoderPipeline, inputs: Sequence[tuple[str, Any]], threads: int
) -> None:
    """Runs the folder as another program would: its own tokenizer, and the default optimizer."""
    options, reader = onnxruntime.SessionOptions(), served.task.tokenizer
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.encode_special_tokens = served.info.tokenization.split_special_tokens
    tokenizer.enable_padding()

    def run(texts: Sequence[Text]) -> list[Array]:
        found = tokenizer.encode_batch(
            [(x.text, *second) if (second := reader.second_texts(x)) else x.text for x in texts]
        )
        fields = {
            "input_ids": "ids",
            "token_type_ids": "type_ids",
            "attention_mask": "attention_mask",
        }
        names = [each.name for each in session.get_inputs()]
        feed = {n: np.array([getattr(x, fields[n]) for x in found], np.int64) for n in names}
        return list(session.run(None, feed))

    with Bar("Comparing with the bundle", len(inputs)) as progress:
        batches = [inputs[at : at + BATCH] for at in range(0, len(inputs), BATCH)]
        for batch in [*([each] for each in batches[0]), *batches]:
            outputs = zip(*run([given for _, given in batch]), strict=True)
            for (where, _), (output, layer), wanted in zip(
                batch, outputs, _answers(served, batch), strict=True
            ):
                near = np.allclose(output, wanted["output"], canaries.ROUNDING, canaries.ROUNDING)
                if layer != wanted["exit_layer"] or not near:
                    raise OfframpError(
                        f"one file would not answer {where} as the bundle does, so none was written"
                    )
            progress.update(len(batch) * (len(batch) > 1))
