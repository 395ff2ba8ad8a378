"""Picture files: upright, and with all their bits. Pillow reads those of up to eight."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.formats.header import Header
from lightyear_jax.data.options import MAX_SIDE

SUFFIXES = (".jpg", ".png", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".pgm", ".ppm", ".gif")
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "PPM", "GIF")
_GREY = {"1": "u1", "L": "u1", "LA": "u1", "I;16": "u2", "I;16B": "u2", "I": "f4", "F": "f4"}
_WHITE = {"u1": 255, "u2": 65535}
_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class Embedded(NamedTuple):
    """An image file's bytes, which another file holds."""

    content: bytes
    name: str

    def open(self, mode: str) -> BinaryIO:
        return io.BytesIO(self.content)


File = Path | Embedded


def header(path: File) -> Header:
    with path.open("rb") as file:
        if deep := _deep_tiff(file):
            page, (*size, channels) = (
                deep.keyframe,
                _in_order(np.broadcast_to(0, deep.shape), deep).shape,
            )
            kind = deep.dtype.str[1:] if deep.dtype.str[1:] in _WHITE else "f4"
            top = page.tags.valueof("MaxSampleValue") or 2**page.bitspersample - 1
            white = int(np.max(top)) if kind == "u2" and np.max(top) > 255 else _WHITE.get(kind)
            return Header(tuple(size), channels, kind, white, orientation=_tiff_orientation(deep))
    with opened(path) as image:
        # Asking a PNG without EXIF would decode it, and Pillow turns a TIFF's size itself.
        orientation = _orientation(image) if "exif" in image.info or image.format == "TIFF" else 1
        is_turned = orientation > 4 and image.format != "TIFF"
        kind = "u2" if _is_deep_png(image) else _GREY.get(image.mode, "u1")
        sides, channels = image.size[:: 1 if is_turned else -1], 1 if image.mode in _GREY else 3
        white = 65535 if (image.format, image.mode) == ("PPM", "I") else _WHITE.get(kind)
        return Header(sides, channels, kind, white, orientation=orientation)


def read(path: File) -> Rows:
    """[..., height, width, channels], without alpha or a palette."""
    with path.open("rb") as file:
        if deep := _deep_tiff(file):
            values, page = _in_order(deep.asarray(), deep), deep.keyframe
            is_negative = page.photometric == 0 and values.dtype.kind == "u"
            return (header(path).white or 0) - values if is_negative else values
    with opened(path) as image:
        if not _is_deep_png(image):
            return pixels_of(image)
        import imagecodecs  # slow to import

        with path.open("rb") as file:
            values = imagecodecs.png_decode(file.read())
        return turned(
            values[..., :3] if values.shape[2] > 2 else values[..., :1], _orientation(image)
        )


def pixels_of(image: Image.Image) -> Rows:
    image = ImageOps.exif_transpose(image)
    if _GREY.get(image.mode, "u1") == "u1":
        image = image.convert("L" if image.mode in _GREY else "RGB")
    values = np.atleast_3d(np.asarray(image))
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def turned(values: Rows, orientation: int) -> Rows:
    """[height, width, ...] as stored under this EXIF orientation, upright."""
    values = values.swapaxes(0, 1) if orientation > 4 else values
    return values[
        :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1
    ]


@contextmanager
def opened(path: File) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps a rotated TIFF into memory with its sides swapped.
        with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            _check_sides(image.size)
            if image.format not in ("MPO", "TIFF") and getattr(image, "n_frames", 1) > 1:
                raise ValueError("it holds several frames, where one is needed")
            yield image
    except UnidentifiedImageError:
        raise ValueError("it is no image") from None


def _check_sides(sides: tuple[int, ...]) -> None:
    if max(sides) > MAX_SIDE:
        raise ValueError(f"a side of {max(sides):,} is over the limit, {MAX_SIDE:,}")


def _orientation(image: Image.Image) -> int:
    found = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(found) if found in range(1, 9) else 1


def _is_deep_png(image: Any) -> bool:
    """Pillow would keep only the high byte of each number."""
    return image.format == "PNG" and image.tile[0].args in ("RGB;16B", "RGBA;16B", "LA;16B")


def _deep_tiff(file: BinaryIO) -> Any:
    """The series of a TIFF that has over eight bits, or several pages or channels; else None."""
    if file.read(4) not in _TIFF_MARKS:
        return None
    import tifffile  # slow to import

    file.seek(0)
    series, *others = tifffile.TiffFile(file).series
    if any(other.shape == series.shape for other in others):
        raise ValueError("it holds several images, where one is needed")
    _check_sides(series.shape)
    is_plain = series.axes == "YX" or (
        set(series.axes) == {*"YXS"} and series.keyframe.samplesperpixel < 5
    )
    return None if is_plain and series.keyframe.bitspersample <= 8 else series


def _tiff_orientation(series: Any) -> int:
    return int(series.keyframe.tags.valueof("Orientation") or 1)


def _in_order(values: Rows, series: Any) -> Rows:
    """Pages as the depth and samples as the channels, without alpha."""
    axes = series.axes.replace("C", "S")
    values = np.moveaxis(values, axes.index("S"), -1) if "S" in axes else values[..., None]
    if values.ndim > 4 or axes.count("S") > 1:
        raise ValueError(f"it has the axes {series.axes}, where an image or a volume is needed")
    if series.keyframe.extrasamples and series.keyframe.extrasamples[-1]:
        values = values[..., :-1]
    return values if values.ndim == 4 else turned(values, _tiff_orientation(series))
