"""A checkpoint's image processor, as the steps that the runtime repeats."""

from typing import Any

import numpy as np

from offramp.export.sources import from_pretrained
from offramp.runtime.bundle.schema import Tokenization
from offramp.runtime.errors import OfframpError
from offramp.runtime.tasks.images import Preprocessing, Size


def preprocessing(source: str, model: Any, processor: Any) -> Preprocessing:
    embeddings = model.base_model.embeddings
    size, patch = (_pair(x) for x in (model.config.image_size, model.config.patch_size))
    resized: Size | int | None = None
    if processor.do_resize:
        asked = processor.size
        resized = (asked.height, asked.width) if asked.height else asked.shortest_edge
    cropped = processor.do_center_crop and (processor.crop_size.height, processor.crop_size.width)
    causes = {
        "its processor pads": processor.do_pad,
        f"its processor's size is {processor.size}": processor.do_resize
        and (not resized or processor.size.longest_edge),
        f"its processor does not give the model's {size}": (cropped or resized or size) != size,
        "its processor crops more than it has": any(map(int.__lt__, _pair(resized or size), size)),
        "its processor's mean or spread is not for 3 colours": processor.do_normalize
        and {np.size(processor.image_mean), np.size(processor.image_std)} - {1, 3},
        "its patches do not fill the image": size[0] % patch[0] or size[1] % patch[1],
    }
    if refused := [cause for cause, found in causes.items() if found]:
        raise OfframpError(f"{source} is not supported: {'; '.join(refused)}")
    leading = embeddings.position_embeddings.shape[1] - embeddings.patch_embeddings.num_patches
    return Preprocessing(
        resized=resized, resample=int(processor.resample), size=size, patch=patch, leading=leading
    )


def _pair(value: Any) -> Size:
    return (value, value) if isinstance(value, int) else (value[0], value[1])


def for_images(source: str, model: Any, max_length: int | None) -> tuple[Any, Tokenization, str]:
    if max_length is not None:
        raise OfframpError("--max-length is for models that read text")
    # From its module, since the top-level name needs torchvision.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    processor = from_pretrained(AutoImageProcessor.from_pretrained, source, backend="pil")
    tokenization = Tokenization(
        file="preprocessing.json",
        max_length=model.base_model.embeddings.position_embeddings.shape[1],
        truncation_side="right",
        token_types=False,
        split_special_tokens=False,
    )
    return (
        processor,
        tokenization,
        preprocessing(source, model, processor).model_dump_json(indent=1),
    )
