"""DICOM slices, in the units and the window in which a viewer shows them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lightyear_jax.core.errors import InputError
from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.readers import windows
from lightyear_jax.data.readers.pictures import Header
from lightyear_jax.host import extras

SUFFIXES = (".dcm", ".dicom", ".ima")


def is_marked(path: Path) -> bool:
    """Whether a file of any name starts as DICOM does. Scanners often write no suffix."""
    if path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def header(path: Path, place: str) -> Header:
    with _opened(path, place, stop_before_pixels=True) as (_, scan):
        is_grey = scan.PhotometricInterpretation.startswith("MONOCHROME")
        return Header(
            (scan.Rows, scan.Columns),
            1 if is_grey else 3,
            "f4",
            str(scan.get("PatientID") or "").strip() or None,
            _own_window(scan) is not None if is_grey else None,
        )


def read(path: Path, place: str, window: windows.Window) -> Rows:
    """[height, width, 1 or 3] floats: from 0 to 1 in a window or in colour, else rescaled."""
    with _opened(path, place) as (pydicom, scan):
        stored, kind = scan.pixel_array, scan.PhotometricInterpretation
        if kind == "PALETTE COLOR":
            stored = pydicom.pixels.apply_color_lut(stored, scan)[..., :3]
            return np.asarray(stored / np.iinfo(stored.dtype).max, np.float32)
        if not kind.startswith("MONOCHROME"):
            return np.asarray(stored / (2**scan.BitsStored - 1), np.float32)
        is_negative = kind == "MONOCHROME1"  # its lowest value is white
        if window == "none" and is_negative:
            stored = (-1 if scan.PixelRepresentation else 2**scan.BitsStored - 1) - stored
        values = np.asarray(pydicom.pixels.apply_modality_lut(stored, scan), np.float32)[..., None]
        if not np.isfinite(values).all():
            raise ValueError("it has a NaN or infinite pixel")
        if window == "none":
            return values
        if window == "file" and _own_window(scan) is None:
            raise ValueError("it has no window, and the training files each had their own")
        shown = windows.apply(values, *(_own_window(scan) if window == "file" else window))
        return 1 - shown if is_negative else shown


def _own_window(scan: Any) -> Any:
    """The centre, the width and the curve of the file's first window, or None."""
    given = [scan.get(key) for key in ("WindowCenter", "WindowWidth")]
    if any(value is None or value == "" for value in given):
        return None
    centre, width = (float(np.ravel(value)[0]) for value in given)
    return (centre, width, scan.get("VOILUTFunction") or "LINEAR") if width > 0 else None


@contextmanager
def _opened(path: Path, place: str, **options: bool) -> Iterator[tuple[Any, Any]]:
    pydicom = extras.library("pydicom", "medical", path)
    try:
        with warnings.catch_warnings(action="ignore"):  # of tags that nothing here reads
            scan = pydicom.dcmread(path, **options)
            if "Rows" not in scan:
                raise ValueError("it holds no image")
            if int(scan.get("NumberOfFrames") or 1) > 1 or "SharedFunctionalGroupsSequence" in scan:
                raise ValueError("it is a multi-frame file; save its slices apart, or as NIfTI")
            yield pydicom, scan
    except MemoryError:
        raise
    except Exception as error:  # a damaged file can fail anywhere in the parser
        is_other = isinstance(error, pydicom.errors.InvalidDicomError)
        reason = "it is no DICOM file" if is_other else " ".join(str(error).split())[:400]
        raise InputError(f"{place}: cannot read {path} ({reason}). Replace or remove it.") from None
