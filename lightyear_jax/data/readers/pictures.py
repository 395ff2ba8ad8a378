"""Reading one image file: upright, and with all its bits."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from lightyear_jax.core.errors import InputError
from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.options import MAX_SIDE

SUFFIXES = (".jpg", ".png", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".pgm", ".ppm", ".gif")
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "PPM", "GIF")
_GREY = {"1": "u1", "L": "u1", "LA": "u1", "I;16": "u2", "I;16B": "u2", "I": "i4", "F": "f4"}
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class Embedded(NamedTuple):
    """An image file's bytes, which another file holds."""

    content: bytes
    name: str

    def open(self, mode: str) -> BinaryIO:
        return io.BytesIO(self.content)

    def __str__(self) -> str:
        return self.name


File = Path | Embedded


class Header(NamedTuple):
    """An image's upright sides, and NumPy's name for the type of its numbers.

    Attributes:
      patient, has_window: what a DICOM file says. The latter is None unless the file is grey.
    """

    size: tuple[int, ...]
    channels: int
    kind: str
    patient: str | None = None
    has_window: bool | None = None


class Picture(NamedTuple):
    """An upright image, its numbers as [height, width, channels], and its EXIF orientation."""

    image: Image.Image
    stored: Rows
    orientation: int

    @classmethod
    def of(cls, image: Image.Image) -> "Picture":
        orientation, image = _orientation(image), ImageOps.exif_transpose(image)
        stored = np.atleast_3d(np.asarray(image))
        return cls(image, stored.astype(stored.dtype.newbyteorder("="), copy=False), orientation)

    @property
    def pixels(self) -> Rows:
        """[height, width, 1 or 3], without alpha or a palette."""
        if self.stored.dtype.itemsize > 1:
            return self.stored[..., :3]
        return np.atleast_3d(
            np.asarray(self.image.convert("L" if self.image.mode in _GREY else "RGB"))
        )


def header(path: File, place: str) -> Header:
    with _opened(path, place) as image:
        # Asking a PNG without EXIF would decode it, and Pillow turns a TIFF's size itself.
        is_turned = "exif" in image.info and _orientation(image) > 4
        kind = "u2" if _is_deep_colour(image) else _GREY.get(image.mode, "u1")
        size = image.size if is_turned else (image.height, image.width)
        return Header(size, 1 if image.mode in _GREY else 3, kind)


def read(path: File, place: str, orientation: int | None = None) -> Picture:
    """`orientation` stands in for the file's own."""

    def picture_of(file: Image.Image) -> Picture:
        if orientation:
            file.getexif()[ExifTags.Base.Orientation] = orientation
        return Picture.of(file)

    with _opened(path, place) as file:
        is_deep, picture = _is_deep_colour(file), picture_of(file)
        if not np.isfinite(picture.stored).all():
            raise ValueError("it has a NaN or infinite pixel")
    if not is_deep:
        return picture
    with _opened(path, place) as file:  # Pillow keeps each number's high byte, so ask for the other
        file.tile = [tile._replace(args=_with_other_byte(tile.args)) for tile in file.tile]
        return picture._replace(stored=picture.stored * np.uint16(256) + picture_of(file).stored)


@contextmanager
def _opened(path: File, place: str) -> Iterator[ImageFile.ImageFile]:
    try:
        # Given a path, Pillow maps a rotated TIFF into memory with its sides swapped.
        with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            if max(image.size) > MAX_SIDE:
                raise ValueError(f"a side of {max(image.size):,} is over the limit, {MAX_SIDE:,}")
            if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
                raise ValueError("it holds several frames, where one is needed")
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "it is no image" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"{place}: cannot read {path} ({reason}). Replace or remove it.") from None


def _orientation(image: Image.Image) -> int:
    found = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(found) if found in range(1, 9) else 1


def _is_deep_colour(image: ImageFile.ImageFile) -> bool:
    layouts = [tile.args[0] if isinstance(tile.args, tuple) else tile.args for tile in image.tile]
    return any(str(layout)[:-1] in ("RGB;16", "RGBA;16") for layout in layouts)


def _with_other_byte(decoding: Any) -> Any:
    if isinstance(decoding, tuple):
        return (_with_other_byte(decoding[0]), *decoding[1:])
    return decoding[:-1] + _OTHER_BYTE[decoding[-1]]
