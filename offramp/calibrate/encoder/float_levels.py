"""A bundle's pruned levels as floats, for a GPU, which does not run them in int8.

Export stores them in int8 alone, which is a quarter of the size.
"""

from offramp import store
from offramp.graphs.spec import EncoderSpec, Linear, with_maps
from offramp.graphs.weights import WeightStore, read_weight
from offramp.runtime.bundle.files import Bundle, sha256


def float_spec_name(level: str) -> str:
    return f"spec.{level}.fp32.json"


def with_float_levels(bundle: Bundle) -> Bundle:
    """The bundle with those files, which the next manifest lists."""
    files = dict(bundle.manifest.files)
    for name, level in bundle.info.pruned.items():
        if float_spec_name(name) in files:
            continue
        stem = f"weights.{name}.fp32"
        for path in bundle.folder.glob(f"{stem}.*"):  # a killed calibration may have left them
            path.unlink()
        with bundle.using_specs():
            spec = _in_floats(bundle, bundle.read(level.spec, EncoderSpec), stem)
        paths = [bundle.folder / store.put(bundle.folder, float_spec_name(name), spec)]
        for path in bundle.folder.glob(f"{stem}.*"):
            store.sync(path)
            paths.append(path)
        files |= {path.name: sha256(path) for path in paths}
    return Bundle(bundle.root, bundle.manifest.model_copy(update={"files": files}))


def _in_floats(bundle: Bundle, spec: EncoderSpec, stem: str) -> EncoderSpec:
    weights = WeightStore(bundle.folder, stem)

    def unrounded(each: Linear) -> Linear:
        assert each.scale is not None
        levels, scale = (
            read_weight(bundle.path(x.file).parent, x) for x in (each.weight, each.scale)
        )
        if each.factor:
            scale = scale * read_weight(bundle.path(each.factor.file).parent, each.factor)[:, None]
        return Linear(weight=weights.add(levels * scale), bias=each.bias)

    return with_maps(spec, unrounded)
