"""One image file as pixels: upright, opaque, and fitted to a shape.

A deep image, which has 16 bits or floating-point numbers, says nothing of what range it uses. The
range is therefore measured on the training images, and kept with the run as its `levels`.
"""

from __future__ import annotations

import hashlib
import io
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from archdsl.diagnostics import ArchError
from archdsl.training.images import ImageShape, fitted
from archdsl.training.records import Levels, NumberKind

Values: TypeAlias = NDArray[Any]

_USUAL_WHITES = (1, 255, 1023, 4095, 16383, 65535)
_VALUES_SAMPLED = 2**14
_ON_A_SIDE = (5, 6, 7, 8)
"""The EXIF orientations that swap rows and columns."""
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class Header(NamedTuple):
    """`deep` is None for an image of 8 bits or fewer. `digest` is that of the file's bytes."""

    size: tuple[int, int]
    grey: bool
    deep: NumberKind | None
    digest: bytes


def read_header(path: str) -> Header:
    with _reading(path) as content:
        digest = hashlib.sha256(content).digest()
        if image := _ordinary(content):
            grey = Image.getmodebase(image.mode) == "L"
            return Header(_upright_size(image), grey, None, digest)
        values = _deep_values(content)
        rows, columns, channels = values.shape
        return Header((rows, columns), channels < 3, _kind(values), digest)


def measure_levels(paths: Sequence[str]) -> tuple[float, float]:
    """The values that stand for black and for white in these deep images."""
    samples = []
    for path in paths:
        with _reading(path) as content:
            samples.append(_sampled(_split_alpha(_deep_values(content))[0]))
    return _levels(np.concatenate(samples))


def decode(path: str, shape: ImageShape, levels: Levels | None) -> Tensor:
    """Bytes, or else, if there are `levels`, floats that run from about 0 to 1."""
    with _reading(path) as content:
        image = Image.open(io.BytesIO(content)) if levels is None else _ordinary(content)
        pixels = _from_ordinary(image, shape) if image else _from_deep(content, levels or {})
    if levels:
        return fitted(transforms.to_dtype(pixels, torch.float32, scale=True), shape)
    if pixels.is_floating_point():
        pixels = pixels.clamp(0, 1).mul(255).round().byte()
    return fitted(pixels, shape)


@contextmanager
def _reading(path: str) -> Iterator[bytes]:
    try:
        yield Path(path).read_bytes()
    except (
        *(OSError, SyntaxError, ValueError, RuntimeError, LookupError),
        *(Image.DecompressionBombError, struct.error, zlib.error),
    ) as error:
        unknown = isinstance(error, UnidentifiedImageError)
        reason = (
            "it is in no known format" if unknown else getattr(error, "strerror", None) or error
        )
        raise ArchError(
            f"cannot read the image `{path}`: {reason}", "remove or replace it"
        ) from None


def _ordinary(content: bytes) -> Image.Image | None:
    """The image, unless it is deep. Pillow would keep only the high byte of a deep colour image."""
    try:
        image: Any = Image.open(io.BytesIO(content))
    except UnidentifiedImageError:
        if content.startswith(_TIFF_STARTS):
            return None
        raise
    deep = image.mode[0] in "IF"
    if image.format == "TIFF":
        deep |= max(image.tag_v2.get(ExifTags.Base.BitsPerSample, [1])) > 8
    elif image.format == "PNG":
        deep |= any(";16" in tile.args for tile in image.tile)
    elif image.format == "PPM" and image.tile[0].codec_name == "ppm":
        deep |= image.tile[0].args[-1] > 255
    return None if deep else image


def _upright_size(image: Image.Image) -> tuple[int, int]:
    """Rows and columns, from the header alone. Pillow gives a TIFF's upright already."""
    turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in _ON_A_SIDE
    return image.size if turned else (image.height, image.width)


def _from_ordinary(file: Image.Image, shape: ImageShape) -> Tensor:
    file.draft(None, (2 * max(shape[1:]),) * 2)  # JPEG can decode at a fraction of its size.
    image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # Only in a run of format 1, which took 65,535 for white.
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    pixels: Tensor = transforms.pil_to_tensor(image.convert("L" if shape[0] == 1 else "RGB"))
    return pixels


def _deep_values(content: bytes) -> Values:
    """Rows × columns × channels, upright, in the file's own type of number."""
    if content.startswith(_TIFF_STARTS):
        values, orientation = _tiff_values(content)
    else:
        image: Any = Image.open(io.BytesIO(content))
        if image.mode[0] in "IF":
            values = np.asarray(image)
        elif image.format == "PNG":
            import imagecodecs

            values = imagecodecs.png_decode(content)
        else:
            values = np.frombuffer(content, ">u2", 3 * image.height * image.width, image.tile[0][2])
            values = values.reshape(image.height, image.width, 3)
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    values = np.atleast_3d(values)
    if orientation in _ON_A_SIDE:
        values = values.swapaxes(0, 1)
    mirrored = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}
    return np.flip(values, mirrored.get(orientation, ()))


def _tiff_values(content: bytes) -> tuple[Values, int]:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        if not file.pages:
            raise UnidentifiedImageError
        page = file.pages.first
        if page.imagelength * page.imagewidth > 2 * (Image.MAX_IMAGE_PIXELS or np.inf):
            raise ValueError("it has too many pixels")
        colours = page.samplesperpixel - (page.extrasamples[-1:] in ((1,), (2,)))
        if colours not in (1, 3) or page.axes.replace("S", "") != "YX":
            raise ValueError(f"it has {colours * page.imagedepth} bands, and not 1 or 3")
        values = page.asarray()
        if values.dtype.kind not in "uif":
            raise ValueError(f"its pixels are {values.dtype}")
        if page.axes == "SYX":
            values = np.moveaxis(values, 0, -1)
        return values, page.tags.valueof("Orientation", 1)


def _kind(values: Values) -> NumberKind:
    return "float" if values.dtype.kind == "f" else "integer"


def _split_alpha(values: Values) -> tuple[Values, Values | None]:
    if values.shape[2] % 2:
        return values, None
    opaque = 1 if _kind(values) == "float" else np.iinfo(values.dtype).max
    return values[..., :-1], np.nan_to_num(values[..., -1:] / opaque).clip(0, 1)


def _sampled(values: Values) -> Values:
    """Some of the finite values, always with the least and the greatest."""
    finite = values[np.isfinite(values)].astype(np.float64)
    if len(finite) <= _VALUES_SAMPLED:
        return finite
    chosen = np.random.default_rng(0).integers(len(finite), size=_VALUES_SAMPLED)
    return np.append(finite[chosen], [finite.min(), finite.max()])


def _levels(values: Values) -> tuple[float, float]:
    """A usual range, such as 12 bits, if the values fill a quarter of it, or else their own."""
    least, low, high, most = np.percentile(values if len(values) else 0, [0, 0.5, 99.5, 100])
    if high > low:  # Hot pixels and marks for missing data must not squeeze the rest.
        least = least if low - least < 4 * (high - low) else low
        most = most if most - high < 4 * (high - low) else high
    for white in _USUAL_WHITES:
        if least >= 0 and most <= white and (most - least > white / 4 or most == least):
            return 0, white
    return float(least), float(most if most > least else least + max(1, abs(least)))


def _from_deep(content: bytes, levels: Levels) -> Tensor:
    values, alpha = _split_alpha(_deep_values(content))
    # An image of a kind that the training images lack has only itself to go by.
    black, white = levels.get(_kind(values)) or _levels(_sampled(values))
    scaled = np.nan_to_num((values - np.float64(black)) / (white - black), posinf=1, neginf=0)
    inside = scaled.clip(0, 1)
    beyond = scaled - inside
    if beyond.any():  # Compressed, so that it neither is lost nor drowns the rest.
        scaled = inside + np.sign(beyond) * np.log1p(np.abs(beyond))
    if alpha is not None:
        scaled = scaled * alpha + 1 - alpha
    return torch.from_numpy(np.ascontiguousarray(scaled.transpose(2, 0, 1), np.float32))
