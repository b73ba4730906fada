"""Activations and the int8 matrix product, which encoders and generators share."""

from dataclasses import dataclass

from offramp.graphs.builder import CONTRIB, Graph
from offramp.graphs.spec import Linear, Weight

INT8_ACTIVATIONS = 4  # the accuracy level at which MatMulNBits rounds its input too
ZERO = 128  # the zero point of a uint8 input
ONE_SIDED_ZERO = 32  # of one that is seldom below zero, so most levels go to positive values


@dataclass(frozen=True)
class Nonlinearity:
    """How ONNX Runtime computes an activation on the CPU."""

    op: str  # a contrib operator that takes the bias too, or a plain ONNX one
    fuses_bias: bool = False
    lowest: float | None = None  # a lower bound of the output, if there is one near zero


ACTIVATIONS = {
    "gelu": Nonlinearity("BiasGelu", fuses_bias=True, lowest=-0.171),
    "gelu_tanh": Nonlinearity("FastGelu", fuses_bias=True, lowest=-0.171),
    "relu": Nonlinearity("Relu", lowest=0.0),
    "silu": Nonlinearity("Swish", lowest=-0.279),
    "tanh": Nonlinearity("Tanh"),
}


def activation(g: Graph, x: str, name: str) -> str:
    """An activation in standard ONNX operators, which every backend has."""
    if name == "silu":
        return g.op("Mul", x, g.op("Sigmoid", x))
    if name == "gelu_tanh":
        return g.op("Gelu", x, approximate="tanh")
    return g.op({"gelu": "Gelu", "relu": "Relu", "tanh": "Tanh"}[name], x)


def int8_product(
    g: Graph, x: str, weight: Weight, scale: Weight, lowest: float | None, wide: bool
) -> str:
    """`x` times an int8 weight, with each token quantized by its own peak.

    One scale for the whole tensor, as in stock dynamic quantization, would make a row's answer
    depend on its neighbours in the batch.
    """
    last_axis = g.constant([-1])
    peak, zero = token_peaks(g, x, lowest)
    step, zero_point = g.constant(1 / (255 - zero), "float32"), g.constant(zero, "uint8")
    steps = g.op("Mul", peak, step)  # [tokens, 1]
    if wide:  # this takes more nodes, but saves a pass over `x`
        each = g.op("Squeeze", steps, last_axis)
        zeros = g.op("Expand", zero_point, g.op("Shape", each))
        quantized = g.op("QuantizeLinear", x, each, zeros, axis=0)
    else:
        quantized = g.op("QuantizeLinear", g.op("Div", x, peak), step, zero_point)
    # The kernel applies a [tokens, 1] scale after its own bias input, so that input stays unused.
    inputs = quantized, g.weight(weight), steps, g.weight(scale), zero_point
    return g.op("MatMulIntegerToFloat", *inputs, domain=CONTRIB)


def stepped_product(
    g: Graph, x: str, weight: Weight, scale: Weight, step: float, bias: str | None
) -> str:
    """With one step for all tokens, the kernel can scale and add the bias as it goes."""
    size, zero = g.constant(step, "float32"), g.constant(ZERO, "uint8")
    inputs = g.op("QuantizeLinear", x, size, zero), g.weight(weight), size, g.weight(scale), zero
    return g.op("MatMulIntegerToFloat", *inputs, *(("", bias) if bias else ()), domain=CONTRIB)


def block_product(g: Graph, x: str, spec: Linear, scale: Weight, bias: str | None) -> str:
    """Multiplies `x` by a uint8 weight, with a scale for each block of inputs in both."""
    inputs = x, g.weight(spec.weight), g.weight(scale), *(("", "", bias) if bias else ())
    return g.op(
        "MatMulNBits",
        *inputs,
        domain=CONTRIB,
        K=spec.inputs,
        N=spec.outputs,
        bits=8,
        block_size=spec.weight.shape[2],
        accuracy_level=INT8_ACTIVATIONS,
    )


def token_peaks(g: Graph, x: str, lowest: float | None) -> tuple[str, int]:
    """Gives the value that each token's highest level stands for, and the zero point."""
    last_axis = g.constant([-1])
    if lowest is None:
        zero, peak = ZERO, g.op("ReduceMax", g.op("Abs", x), last_axis)
    else:
        zero = ONE_SIDED_ZERO
        least_peak = g.constant(max(-lowest * (255 - zero) / zero, 1e-12), "float32")
        peak = g.op("Max", g.op("ReduceMax", x, last_axis), least_peak)
    return peak, zero
