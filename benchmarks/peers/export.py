"""Builds an encoder's peers, in their own environment: export.py MODEL FOLDER ROWS TASK"""

import json
import sys
from pathlib import Path

import nncf
import onnx
import openvino
from ctranslate2.converters import TransformersConverter
from onnxruntime.quantization import quantize_dynamic
from optimum.exporters.onnx import onnx_export_from_model
from optimum.exporters.tasks import TasksManager
from optimum.onnxruntime import (
    AutoOptimizationConfig,
    AutoQuantizationConfig,
    ORTOptimizer,
    ORTQuantizer,
)
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor, AutoTokenizer

OPENVINO_ROWS = 64  # to set the ranges of its static int8
IMAGES = "image-classification"
NOT_IN_CTRANSLATE2 = ("bart", "deberta-v2", "mpnet", "vit")
# Optimum's O2 pass had not ended on it after six minutes, and OpenVINO cannot compile its graph.
NOT_OPTIMIZED = ("deberta-v2",)


def export_optimum(source: str, folder: Path, task: str) -> None:
    model = TasksManager.get_model_class_for_task(task).from_pretrained(source)
    onnx_export_from_model(model, folder, task=task, do_validation=False)
    reader = AutoImageProcessor if task == IMAGES else AutoTokenizer
    reader.from_pretrained(source).save_pretrained(folder)
    if fused := model.config.model_type not in NOT_OPTIMIZED:
        optimizer = ORTOptimizer.from_pretrained(folder, ["model.onnx"])
        optimizer.optimize(AutoOptimizationConfig.O2(), folder)
    for name in ("model", "model_optimized")[: 1 + fused]:
        # What Optimum's quantizer calls; its own command fails on the O2 graph.
        quantize_dynamic(
            folder / f"{name}.onnx",
            folder / f"{name}_int8.onnx",
            op_types_to_quantize=["MatMul", "Attention"] if task == IMAGES else None,  # no Conv
            per_channel=True,
            reduce_range=True,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
    if (
        task == "feature-extraction"
    ):  # as sentence-transformers' `export_dynamic_quantized_onnx_model`
        kind = "avx512_vnni" if "vnni" in Path("/proc/cpuinfo").read_text() else "avx2"
        config = getattr(AutoQuantizationConfig, kind)(is_static=False)
        ORTQuantizer.from_pretrained(folder, "model.onnx").quantize(config, folder, "avx")
    nodes = onnx.load(folder / f"{name}_int8.onnx").graph.node
    if not any(node.op_type == "QAttention" for node in nodes):
        print("Warning: Optimum's O2 pass left this model's attention unfused", file=sys.stderr)


def export_openvino(folder: Path, data: Path, task: str) -> None:
    reader = (AutoImageProcessor if task == IMAGES else AutoTokenizer).from_pretrained(folder)
    model = openvino.Core().read_model(folder / "model.onnx")
    openvino.save_model(model, folder / "openvino_fp32.xml", compress_to_fp16=False)
    feeds = []
    for row in map(json.loads, data.read_text().splitlines()[:OPENVINO_ROWS]):
        if task == IMAGES:
            encoded = reader(Image.open(row["image"]).convert("RGB"), return_tensors="np")
        else:
            encoded = reader(row["text"], row["text_pair"], truncation=True, return_tensors="np")
        feeds.append({value.any_name: encoded[value.any_name] for value in model.inputs})
    int8 = nncf.quantize(
        model, nncf.Dataset(feeds), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(feeds)
    )
    openvino.save_model(int8, folder / "openvino_int8.xml", compress_to_fp16=False)


if __name__ == "__main__":
    source, folder, data = sys.argv[1], *map(Path, sys.argv[2:4])
    export_optimum(source, folder, sys.argv[4])
    if (family := AutoConfig.from_pretrained(source).model_type) not in NOT_OPTIMIZED:
        export_openvino(folder, data, sys.argv[4])
    if family not in NOT_IN_CTRANSLATE2:
        TransformersConverter(source).convert(str(folder / "ctranslate2"), force=True)
