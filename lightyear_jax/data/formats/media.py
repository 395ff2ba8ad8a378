"""One sample's image, whether it is a picture, a volume, a series of slices or several of them."""

import dataclasses
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lightyear_jax.core.errors import InputError
from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.formats import dicom, pictures, volumes
from lightyear_jax.data.formats.header import Header
from lightyear_jax.data.formats.pictures import Embedded
from lightyear_jax.data.table import Table

SUFFIXES = (*pictures.SUFFIXES, *dicom.SUFFIXES, *volumes.SUFFIXES)
Part = tuple[Any, ...]
"""A path, an `Embedded` file, or the paths of a DICOM series."""


def suffix_of(path: Path) -> str:
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def stem_of(path: Path) -> str:
    """A DICOM file that is named by its identifier, 1.2.840.7, has no suffix."""
    suffix = suffix_of(path)
    return path.name[: -len(suffix)] if suffix in SUFFIXES else path.name


def is_name(text: str) -> bool:
    return text.lower().endswith(SUFFIXES)


def format_of(file: Path | Embedded) -> str | None:
    """nifti, dicom or a picture's suffix; None if it is no image."""
    suffix = ".png" if isinstance(file, Embedded) else suffix_of(file)
    if suffix in pictures.SUFFIXES:
        return suffix
    if suffix in volumes.SUFFIXES:
        return "nifti"
    return "dicom" if suffix in dicom.SUFFIXES or dicom.is_marked(Path(str(file))) else None


@dataclass(frozen=True)
class Media:
    """`path` stands for it. Several `parts` are its channels, whose names are `channels`."""

    path: Path
    parts: tuple[Part, ...]
    channels: tuple[str, ...] = ()

    @classmethod
    def of(cls, file: Path | Embedded) -> "Media":
        return cls(file if isinstance(file, Path) else Path(file.name), ((file,),))

    @classmethod
    def joined(cls, path: Path, channels: dict[str, "Media"]) -> "Media":
        if len(channels) == 1:
            return next(iter(channels.values()))
        return cls(path, tuple(one.parts[0] for one in channels.values()), tuple(channels))

    def __str__(self) -> str:
        return str(self.path)

    @property
    def files(self) -> list[Any]:
        return [file for part in self.parts for file in part]

    @cached_property
    def format(self) -> str | None:
        return format_of(self.parts[0][0])

    @cached_property
    def header(self) -> Header:
        if self.parts[1:]:
            headers = [channel.header for channel in self._channels]
            first, dtype = headers[0], np.result_type(*(one.dtype for one in headers)).str[1:]
            white = first.white if all(one.white == first.white for one in headers) else None
            count = sum(one.channels for one in headers)
            return first._replace(channels=count, dtype=dtype if white else "f4", white=white)
        with reading(self.path):
            if self.format == "dicom":
                return dicom.header(self.files)
            return (volumes.header if self.format == "nifti" else pictures.header)(self.files[0])

    def read(self, window: Any) -> Rows:
        """[..., height, width, channels]. `window` is file, none, or a centre and a width."""
        if self.parts[1:]:
            return np.concatenate([self._aligned(one, window) for one in self._channels], -1)
        with reading(self.path):
            if self.format == "dicom":
                values = dicom.read(self.files, window)
            else:
                values = (volumes.read if self.format == "nifti" else pictures.read)(self.files[0])
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                raise ValueError("it has a NaN or infinite pixel")
        is_windowed = self.format == "nifti" and not isinstance(window, str)
        return dicom.windowed(values, *window) if is_windowed else values

    @cached_property
    def _channels(self) -> list["Media"]:
        return [Media(part[0], (part,)) for part in self.parts]

    def _aligned(self, channel: "Media", window: Any) -> Rows:
        values, own, onto = channel.read(window), channel.header.grid, self.header.grid
        if own and onto and not volumes.are_alike(own, onto):
            if volumes.share_inside(np.ones(own.size, bool), own, onto) > 0.5:
                each = (volumes.moved(one, own, onto, 1) for one in np.moveaxis(values, -1, 0))
                return np.stack(list(each), -1)
        elif values.shape[:-1] == self.header.size:
            return values
        raise InputError(f"{channel} does not lie on {self.files[0]}. Register the two.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except FileNotFoundError:
        raise InputError(f"There is no file {path}. Correct the path.") from None
    except Exception as error:  # a damaged file can fail anywhere in a parser
        reason = " ".join(str(error).split())[:400]
        raise InputError(f"Cannot read {path} ({reason}). Replace or remove it.") from None


@contextmanager
def quietly() -> Iterator[None]:
    """Without the decoders' remarks on tags that nothing here reads."""
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom|PIL")
        yield


def column(table: Table, headers: Sequence[str]) -> list[Media]:
    """The images of one column, or of several as channels."""
    found = []
    for row, cells in enumerate(zip(*(table.columns[header] for header in headers), strict=True)):
        for header, cell in zip(headers, cells, strict=True):
            if not isinstance(cell, Media):
                raise InputError(f"{table.place(row)} has no {header}. Add one, or remove it.")
        found.append(Media.joined(cells[0].path, dict(zip(headers, cells, strict=True))))
    return found


def paths_in(table: Table) -> Iterator[Path]:
    """The files of its images, and the folders of its series."""
    for cells in (cells for header, cells in table.columns.items() if not table.is_text(header)):
        for cell in cells if isinstance(cells, list) else ():
            if isinstance(cell, Media):
                paths = {cell.path, *cell.files}
                yield from (path for path in paths if isinstance(path, Path) and path.exists())


def with_tags(table: Table) -> Table:
    """`table`, with a column for each tag of its DICOM files."""
    for header, cells in table.columns.items():
        if isinstance(cells, list) and not table.is_text(header):
            is_dicom = [isinstance(cell, Media) and cell.format == "dicom" for cell in cells]
            if any(is_dicom):
                tags: list[Any] = [
                    c.header.tags if on else {} for c, on in zip(cells, is_dicom, strict=True)
                ]
                new = {
                    t: [own.get(t) for own in tags] for t in dicom.TAGS if t not in table.columns
                }
                return dataclasses.replace(table, columns={**table.columns, **new}, tags=tuple(new))
    return table
