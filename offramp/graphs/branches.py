"""A graph with `If`, into whose branches a bundle's own graphs are copied."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import onnx
from onnx import external_data_helper, helper

from offramp.graphs.builder import Graph

# ONNX Runtime's default optimizer joins an Add with one of these. That rounds differently, and
# 8 bits make much of a rounding. It leaves a Sum alone.
PRODUCTS = ("MatMul", "MatMulNBits", "MatMulIntegerToFloat")
AFTER_A_SUM = ("LayerNormalization", "RMSNormalization", "Gelu", "FastGelu")


class Copies:
    """The graphs to copy. A weight that several read is stored once, outside all branches."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self.folder = folder
        self.graphs = {x: onnx.load(folder / x, load_external_data=False).graph for x in names}
        tensors = [x for each in self.graphs.values() for x in each.initializer if x.external_data]
        self.readers = Counter(map(_place, tensors))
        self.shared: dict[tuple[object, ...], onnx.TensorProto] = {}
        places = {_place(x): external_data_helper.ExternalDataInfo(x).length or 0 for x in tensors}
        self.size = sum(places.values())  # in bytes


class Branching(Graph):
    """A copy goes into the branch that is being written."""

    def __init__(self, sources: Copies) -> None:
        super().__init__("cascade")
        self._sources = sources

    def copy_in(self, name: str, inputs: Mapping[str, str]) -> dict[str, str]:
        """Adds a graph's nodes, and gives its outputs without their `next_`."""
        graph, stem = self._sources.graphs[name], f"graph_{next(self._numbers)}"
        names = {"": ""} | {each.name: inputs[each.name] for each in graph.input}
        for tensor in graph.initializer:
            names[tensor.name] = self._stored(tensor, f"{stem}_{tensor.name}")
        products = {node.output[0] for node in graph.node if node.op_type in PRODUCTS}
        sums = {node.input[0] for node in graph.node if node.op_type in AFTER_A_SUM}
        for node in graph.node:
            (new := self._graph.node.add()).CopyFrom(node)
            names |= {each: f"{stem}_{each}" for each in node.output if each}
            new.input[:], new.output[:] = ([names[x] for x in y] for y in (node.input, node.output))
            new.name = f"{stem}_{node.name}"
            if node.op_type == "Add" and (node.output[0] in sums or products & {*node.input}):
                new.op_type = "Sum"
        for each in graph.output:
            dtype = helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
            self.types[names[each.name]] = dtype.name
        return {each.name.removeprefix("next_"): names[each.name] for each in graph.output}

    def named(self, value: str, name: str) -> str:
        """Names the node that has just made `value`, since a runtime's error quotes that name."""
        self._graph.node[-1].name = name
        return value

    def model(self) -> onnx.ModelProto:
        self._graph.initializer.extend(self._sources.shared.values())
        return self._model(contrib=True)

    def _stored(self, tensor: onnx.TensorProto, name: str) -> str:
        sources, place = self._sources, _place(tensor)
        if place in sources.shared:
            return str(sources.shared[place].name)
        is_shared = sources.readers[place] > 1
        new = onnx.TensorProto() if is_shared else self._graph.initializer.add()
        new.CopyFrom(tensor)
        new.name = name
        if tensor.external_data:
            where = external_data_helper.ExternalDataInfo(tensor)
            with (sources.folder / where.location).open("rb") as file:
                file.seek(where.offset or 0)
                new.raw_data = file.read(where.length)
            new.ClearField("external_data")
            new.ClearField("data_location")
        if is_shared:
            sources.shared[place] = new
        return name


def _place(tensor: onnx.TensorProto) -> tuple[object, ...]:
    return *(each.value for each in tensor.external_data), *tensor.dims
