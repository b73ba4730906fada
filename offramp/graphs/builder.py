"""A thin layer over `onnx.helper`, so that graph code reads like a forward pass."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from offramp.graphs.spec import Weight

OPSET = 24  # the first whose Attention takes each row's length
IR_VERSION = 12
CONTRIB = "com.microsoft"
# Any other operator's first output has the type of its data input. `Graph.cast` types its own.
RESULT_TYPES = {
    **dict.fromkeys(("Less", "LessOrEqual", "Equal", "Greater", "GreaterOrEqual"), "bool"),
    **dict.fromkeys(("ArgMax", "NonZero", "Shape"), "int64"),
    **dict.fromkeys(("ConstantOfShape", "DequantizeLinear", "MatMulIntegerToFloat"), "float32"),
    "QuantizeLinear": "uint8",
}

Shape = Sequence[int | str]


class Graph:
    """An ONNX graph being built. A value is its name, and a repeated computation is added once.

    Each value's type is tracked, since TensorRT takes its precisions from the graph alone.
    """

    def __init__(self, name: str) -> None:
        self._main = onnx.GraphProto(name=name)
        self._graph = self._main  # or the branch that is being written
        self._values: dict[object, str] = {}
        self._outputs: dict[str, str] = {}
        self._numbers = count()
        self.types: dict[str, str] = {}

    def input(self, name: str, dtype: str, shape: Shape) -> str:
        if name not in (value.name for value in self._main.input):
            self._main.input.append(value_info(name, dtype, shape))
            self.types[name] = dtype
        return name

    def output(self, name: str, value: str, shape: Shape, dtype: str = "float32") -> None:
        self._outputs[value] = name
        self._graph.output.append(value_info(name, dtype, shape))

    def op(self, kind: str, *inputs: str, **options: Any) -> str:
        """Add a node, and return the first of its outputs."""
        return self.ops(kind, *inputs, **options)[0]

    def ops(
        self, kind: str, *inputs: str, domain: str = "", outputs: int = 1, **attributes: Any
    ) -> list[str]:
        key = (kind, inputs, repr(attributes))
        new = key not in self._values
        name = self._name(key, kind.lower()) if new else self._values[key]
        names = [name, *(f"{name}_{i}" for i in range(1, outputs))]
        if new:
            node = helper.make_node(kind, inputs, names, name, domain=domain, **attributes)
            self._graph.node.append(node)
            dtype = RESULT_TYPES.get(kind) or self.types[inputs[1 if kind == "Where" else 0]]
            self.types.update(dict.fromkeys(names, dtype))
        return names

    def either(
        self,
        condition: str,
        then: Callable[[], Iterable[str]],
        otherwise: Callable[[], Iterable[str]],
    ) -> list[str]:
        """Adds an `If`. Each function writes a branch, which may read the values made so far."""
        taken, other = self._branch(then), self._branch(otherwise)
        names = [self._name((taken.name, each.name), "if") for each in taken.output]
        self._graph.node.append(
            helper.make_node(
                "If", [condition], names, names[0], then_branch=taken, else_branch=other
            )
        )
        self.types |= {x: self.types[y.name] for x, y in zip(names, taken.output, strict=True)}
        return names

    def _branch(self, write: Callable[[], Iterable[str]]) -> onnx.GraphProto:
        outer = self._graph, self._values
        branch = onnx.GraphProto(name=f"branch_{next(self._numbers)}")
        self._graph, self._values = branch, dict(self._values)
        for value in write():
            if not any(value in node.output for node in branch.node):  # it must be the branch's
                value = self.op("Identity", value)
            branch.output.append(value_info(value, self.types[value], None))
        self._graph, self._values = outer
        return branch

    def producer(self, value: str) -> onnx.NodeProto | None:
        """The node whose first output is `value`, if no node has been added since."""
        nodes = self._graph.node
        return nodes[-1] if nodes and nodes[-1].output[0] == value else None

    def operand_of(self, weight: Weight) -> str:
        """The value that is multiplied by `weight`."""
        name = self._values[weight]
        return str(next(node.input[0] for node in self._graph.node if name in node.input[1:]))

    def constant(self, value: float | Sequence[float], dtype: str = "int64") -> str:
        key = (repr(value), dtype)
        if key not in self._values:
            tensor = numpy_helper.from_array(np.array(value, dtype), self._name(key, "constant"))
            self._graph.initializer.append(tensor)
            self.types[tensor.name] = dtype
        return self._values[key]

    def weight(self, weight: Weight) -> str:
        if weight not in self._values:
            tensor = self._graph.initializer.add(
                name=self._name(weight, "weight"),
                data_type=_element_type(weight.dtype),
                dims=weight.shape,
                data_location=onnx.TensorProto.EXTERNAL,
            )
            length = math.prod(weight.shape) * np.dtype(weight.dtype).itemsize
            place = {"location": weight.file, "offset": weight.offset, "length": length}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            self.types[tensor.name] = weight.dtype
        return self._values[weight]

    def cast(self, value: str, dtype: str) -> str:
        if self.types[value] != dtype:
            value = self.op("Cast", value, to=_element_type(dtype))
            self.types[value] = dtype
        return value

    def like(self, other: str, value: Weight | float | str) -> str:
        """`value` in the type of `other`. A runtime casts a weight once, as it loads the graph."""
        dtype = self.types[other]
        if isinstance(value, Weight):
            return self.cast(self.weight(value), dtype)
        return self.cast(value, dtype) if isinstance(value, str) else self.constant(value, dtype)

    def serialize(self) -> bytes:
        contrib = any(node.domain == CONTRIB for node in self._graph.node)
        return bytes(self._model(contrib).SerializeToString())

    def _model(self, contrib: bool) -> onnx.ModelProto:
        for node in (node for each in with_branches(self._graph) for node in each.node):
            node.input[:] = [self._outputs.get(name, name) for name in node.input]
            node.output[:] = [self._outputs.get(name, name) for name in node.output]
        opsets = [helper.make_opsetid("", OPSET)]
        if contrib:
            opsets.append(helper.make_opsetid(CONTRIB, 1))
        return helper.make_model(
            self._graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="offramp"
        )

    def _name(self, key: object, stem: str) -> str:
        self._values[key] = f"{stem}_{next(self._numbers)}"
        return self._values[key]


def with_branches(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.HasField("g"):
            yield from with_branches(attribute.g)


def value_info(name: str, dtype: str, shape: Shape | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _element_type(dtype), shape)


def _element_type(dtype: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
