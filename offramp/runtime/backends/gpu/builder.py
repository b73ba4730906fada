"""Builds a TensorRT plan from a plain ONNX graph."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from offramp.runtime.backends.gpu.device import Tensor
from offramp.runtime.backends.gpu.shapes import AXES, ShapeRange, shape_of, stem
from offramp.runtime.backends.gpu.tensorrt_api import api


def profiles_for(inputs: Mapping[str, Tensor], profiles: Sequence[ShapeRange]) -> list[ShapeRange]:
    """Gives the profiles that differ for a graph, cut to its axes, in the plan's order."""
    axes = sorted({axis for name in inputs for axis in AXES[stem(name)] if axis})
    cut = [
        ShapeRange(*({axis: sizes[axis] for axis in axes} for sizes in (p.least, p.tuned, p.most)))
        for p in profiles
    ]
    return [profile for index, profile in enumerate(cut) if profile not in cut[:index]]


class Build:
    """A graph, parsed and configured. `path` is where its weight files are looked for."""

    def __init__(self, graph: bytes, path: Path, profiles: Sequence[ShapeRange]) -> None:
        self._api, self._name = api(), path.name
        trt, logger, need = self._api.trt, self._api.logger, self._api.need
        self._api.forget()
        self._builder = self._api.start("Builder")
        # The graph's own types decide what runs in fp16. From TensorRT 11 on they always do, and
        # the flag is deprecated.
        typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        flags = 0 if typed is None else 1 << int(typed)
        self.network = need(self._builder.create_network(flags), "cannot make a network")
        self._parser = parser = trt.OnnxParser(self.network, logger)  # it owns the weights
        parsed = parser.parse(graph, str(path))
        need(parsed, f"cannot parse {self._name}", map(parser.get_error, range(parser.num_errors)))
        tensors = map(self.network.get_input, range(self.network.num_inputs))
        self.inputs = {t.name: self._api.tensor(t.dtype, t.shape) for t in tensors}

        self.config = need(self._builder.create_builder_config(), "cannot make a configuration")
        self.config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and it has 10 bits
        self.config.set_flag(trt.BuilderFlag.STRICT_NANS)  # so that a failed token shows
        self.config.max_aux_streams = 0
        if self._api.rtx:  # or a run might allocate, which a CUDA graph cannot hold
            self.config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        self.profiles = [self._add(profile) for profile in profiles_for(self.inputs, profiles)]

    def run(self) -> memoryview:
        plan = self._builder.build_serialized_network(self.network, self.config)
        return memoryview(self._api.need(plan, f"cannot build {self._name}"))

    def use_timings(self, known: bytes) -> None:
        """Start from an earlier build's timing cache, unless it is damaged or another GPU's."""
        for content in (known, b""):
            cache = self.config.create_timing_cache(content)
            if accepted := cache is not None and self.config.set_timing_cache(cache, False):
                self._timings = cache
                break
        self._api.need(accepted, "refuses a timing cache")

    def timings(self) -> bytes:
        grown = self._api.need(self.config.get_timing_cache(), "lost its timing cache")
        return bytes(self._api.need(grown.serialize(), "cannot save its timing cache"))

    def _add(self, profile: ShapeRange) -> Any:
        made = self._api.need(self._builder.create_optimization_profile(), "cannot make a profile")
        for name, tensor in self.inputs.items():
            corners = (profile.least, profile.tuned, profile.most)
            made.set_shape(name, *(shape_of(name, tensor.shape, sizes) for sizes in corners))
        index = self.config.add_optimization_profile(made)
        self._api.need(index >= 0, f"refuses a profile of {self._name}")
        return made
