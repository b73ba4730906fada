"""Image classification. A picture is prepared as transformers' PIL processors do, and cut up."""

import hashlib
import io
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import Field, ValidationError

from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Document, Kind, Small
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.parsing import Picture, Text
from offramp.runtime.inputs.tokenizer import GREY, Tokens
from offramp.runtime.tasks.base import Item
from offramp.runtime.tasks.labels import Classify

T = TypeVar("T")

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow would run Ghostscript for some
MAX_PIXELS = 64_000_000
WEBP_WEIGHT = 8  # Pillow 13 decodes WebP under the interpreter's lock, which stalls every thread
OVERSHOOT = 0.25  # of a float image's range, since resampling rings around edges
Size = tuple[int, int]  # height, width
Edges = tuple[Small, Small]


class Preprocessing(Document):
    """How a picture is resized and cut. Its normalization is part of the first layer's weights."""

    resized: Edges | Small | None  # a number is the shorter edge
    resample: int = Field(ge=0, le=5)  # as Pillow numbers its filters
    size: Edges  # the centre of this size is kept
    patch: Edges
    leading: Small  # tokens before the patches

    @property
    def tokens(self) -> int:
        """0 where the patches do not fill the size, or a resized picture does not hold it."""
        resized = self.resized or self.size
        edges = zip(
            (resized,) * 2 if isinstance(resized, int) else resized,
            self.size,
            self.patch,
            strict=True,
        )
        counts = [0 if has < size or size % patch else size // patch for has, size, patch in edges]
        return math.prod(counts) and math.prod(counts) + self.leading


class ClassifyImage(Classify):
    architecture = "ForImageClassification"
    kind = Kind.IMAGES
    has_student = False

    def open(self, path: Path) -> None:
        try:
            from PIL import Image, ImageOps, UnidentifiedImageError
        except ImportError:
            raise OfframpError("an image bundle needs offramp's `images` extra (Pillow)") from None
        self._pillow, self._upright = Image, ImageOps.exif_transpose
        self._unknown = UnidentifiedImageError
        try:
            self._steps = Preprocessing.model_validate_json(path.read_bytes())
        except ValidationError:
            raise OfframpError(
                f"damaged bundle: {path} does not describe a preprocessing"
            ) from None
        if self._steps.tokens != self.info.tokenization.max_length:
            raise OfframpError(f"damaged bundle: {path} does not give the model's tokens")
        self._places = [0] * self.info.tokenization.max_length

    def encode(self, given: Picture, where: str = "an input") -> Item:
        steps = self._steps
        (height, width), (high, wide) = steps.size, steps.patch
        grid = self._pixels(self.decoded(given, where), where).reshape(
            height // high, high, width // wide, wide, 3
        )
        patches = grid.swapaxes(1, 2).reshape(-1, high * wide * 3)
        patches = np.pad(patches, ((steps.leading, 0), (0, 0)), constant_values=GREY)
        return Item([Tokens(self._places, self._places, patches=patches)])

    def pixels(self, given: Picture) -> int:
        def weighed(image: Any) -> int:
            return int(image.width * image.height) * (WEBP_WEIGHT if image.format == "WEBP" else 1)

        with suppress(OfframpError):  # `encode` names the cause
            return self._read(given, "", weighed)
        return 0

    def decoded(self, given: Picture, where: str) -> Any:
        """Upright by its EXIF tag, and in RGB. Alpha is dropped, as in the pipeline."""
        return self._read(given, where, self._in_rgb)

    def _read(self, given: Picture, where: str, use: Callable[[Any], T]) -> T:
        image = given.source
        try:
            if isinstance(image, Path | bytes):
                content = io.BytesIO(image) if isinstance(image, bytes) else image
                with self._pillow.open(content, formats=FORMATS) as opened:
                    return use(opened)
            return use(image)
        except self._unknown:
            raise OfframpError(f"{where} is not an image in {', '.join(FORMATS)}") from None
        except Exception as error:  # its decoders raise many kinds
            raise OfframpError(f"{where}: cannot read the image: {error}") from error

    def canary(self, text: Text) -> Picture:
        blocks = self._pillow.frombytes(
            "RGB", (8, 8), hashlib.shake_128(text.text.encode()).digest(192)
        )
        return Picture(blocks.resize(self._steps.size[::-1], self._pillow.Resampling.NEAREST))

    def _in_rgb(self, image: Any) -> Any:
        _check_size(*image.size)
        image = self._upright(image)
        if image.mode.startswith(("I", "F")):
            image = self._pillow.fromarray(_in_8_bits(np.asarray(image)))
        return image.convert("RGB")

    def _pixels(self, image: Any, where: str) -> Array:
        resized, (height, width) = self._steps.resized, self._steps.size
        if isinstance(resized, int):
            shorter = min(image.size)
            resized = int(resized * image.height / shorter), int(resized * image.width / shorter)
            if resized[0] * resized[1] > MAX_PIXELS:
                raise OfframpError(f"{where} is too narrow: {image.width} by {image.height} pixels")
        if resized:
            image = image.resize(resized[::-1], self._steps.resample)
        elif image.size != (width, height):
            raise OfframpError(
                f"{where}: this model's processor does not resize, and needs {width} by {height}"
            )
        top, left = (image.height - height) // 2, (image.width - width) // 2
        return np.asarray(image)[top : top + height, left : left + width]


def _in_8_bits(values: Array) -> Array:
    """Pillow would clip these, which makes 16 bits white and floats from 0 to 1 black.

    16-bit integers have their type's range. Floats and 32-bit integers state none, so it is the
    least of the usual ones that holds them.
    """
    low, high = float(values.min()), float(values.max())
    whites, slack = [65_535] if values.itemsize == 2 else [255, 65_535], 0.0
    if values.dtype.kind == "f":
        whites, slack = [1, 255], OVERSHOOT
    white = next((each for each in whites if high <= each * (1 + slack)), None)
    if white is None or not low >= -slack * white:
        ranges = " or ".join(f"{each:,}" for each in whites)
        raise ValueError(f"its values run from {low:g} to {high:g}, and not from 0 to {ranges}")
    scaled = values.astype(np.float32)
    scaled *= 255 / white
    return np.asarray(scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8))


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"it has {width:,} by {height:,} pixels, and the limit is {MAX_PIXELS:,}")
