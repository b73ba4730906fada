"""Packed tokens in the form that OpenVINO fuses: int8 as QuantizeLinear and DequantizeLinear."""

from offramp.graphs.layouts.packed import PackedGraph
from offramp.graphs.ops import ZERO, activation, token_peaks
from offramp.graphs.spec import Linear


class QdqGraph(PackedGraph):
    """The packed layout for OpenVINO. It rounds to the same levels as ONNX Runtime's."""

    fuses_bias = False

    def linear(self, x: str, spec: Linear, bias: bool = True, lowest: float | None = None) -> str:
        if spec.scale is None:
            return super().linear(x, spec, bias, lowest)
        if spec.factor is not None:
            x = self.op("Mul", x, self.weight(spec.factor))
        weight = self.op(
            "DequantizeLinear", self.weight(spec.weight), self.weight(spec.scale), axis=1
        )
        if spec.step is not None:
            y = self.op("MatMul", self._rounded(x, spec.step, ZERO), weight)
        else:  # only a constant step is fused, so each token is scaled before and after
            peak, zero = token_peaks(self, x, lowest)
            peak = self.op("Max", peak, self.constant(1e-12, "float32")) if zero == ZERO else peak
            rounded = self._rounded(self.op("Div", x, peak), 1 / (255 - zero), zero)
            y = self.op("Mul", self.op("MatMul", rounded, weight), peak)
        return self.op("Add", y, self.weight(spec.bias)) if bias and spec.bias else y

    def activation(self, x: str, name: str) -> str:
        return activation(self, x, name)

    def _rounded(self, x: str, step: float, zero: int) -> str:
        scale = self.constant(step, "float32"), self.constant(zero, "uint8")
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *scale), *scale)
