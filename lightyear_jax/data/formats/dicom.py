"""DICOM files: a slice, or the frames of a file or a series as one volume."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.formats import volumes
from lightyear_jax.data.formats.header import Header
from lightyear_jax.host import extras

SUFFIXES = (".dcm", ".dicom", ".ima")
TAGS = ("PatientID", "StudyInstanceUID", "InstitutionName")


def is_marked(path: Path) -> bool:
    """Whether a file of any name starts as DICOM does. Scanners often write no suffix."""
    if path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def place_of(path: Path) -> tuple[str, tuple[float, ...] | None]:
    """Its series, and its position in it if it is one slice."""
    frame, *others = _frames(_open(path, stop_before_pixels=True))
    position = None if others else frame.get("ImagePositionPatient")
    series = f"{frame.get('PatientID', '')} {frame.get('SeriesInstanceUID', '')}"
    return series, tuple(position) if position else None


def header(paths: Sequence[Path]) -> Header:
    frames = [frame for path in paths for frame in _frames(_open(path, stop_before_pixels=True))]
    first, (_, affine) = frames[0], _stacking(frames, len(paths))
    size: tuple[int, ...] = (first.Rows, first.Columns)
    if any((frame.Rows, frame.Columns) != size for frame in frames):
        raise ValueError("its slices differ in size")
    size, grid = (len(frames), *size) if frames[1:] else size, None
    if affine is not None:
        grid = volumes.grid_of(size[::-1], affine)
        size = volumes.sides_of(grid)
    tags = {tag: str(first.get(tag) or "").strip() for tag in TAGS}
    if not first.PhotometricInterpretation.startswith("MONOCHROME"):
        return Header(size, 3, "f4", 1, False, grid, None, tags)
    white = 2**first.BitsStored - 1 if all(map(_is_plain, frames)) else None
    return Header(size, 1, "f4", white, True, grid, all(map(_has_window, frames)), tags)


def read(paths: Sequence[Path], window: Any) -> Rows:
    """[..., height, width, 1 or 3] floats: from 0 to 1 in a window or in colour, else rescaled."""
    frames, stored = [], []
    for scan in map(_open, paths):
        frames += (own := _frames(scan))
        stored += list(scan.pixel_array) if own[1:] else [scan.pixel_array]
    order, affine = _stacking(frames, len(paths))
    middle = frames[order[len(order) // 2]]  # one window for all slices, so that they match
    values = np.stack([_shown(stored[at], frames[at], window, middle) for at in order])
    if affine is not None:
        return volumes.upright(values.transpose(2, 1, 0, 3), affine)
    return values if frames[1:] else values[0]


def windowed(values: Rows, centre: float, width: float, curve: str = "LINEAR") -> Rows:
    """From 0 to 1, by the formulas of DICOM's part 3, C.11.2.1.2 and C.11.2.1.3."""
    if curve == "SIGMOID":
        return np.asarray(expit(4 * (values - centre) / width), np.float32)
    if curve != "LINEAR_EXACT":
        centre, width = centre - 0.5, max(width - 1, 1e-6)
    return np.asarray(np.clip((values - centre) / width + 0.5, 0, 1), np.float32)


def _pydicom() -> Any:
    return extras.library("pydicom", "medical", "DICOM")


def _open(path: Path, **options: bool) -> Any:
    try:
        scan = _pydicom().dcmread(path, **options)
    except _pydicom().errors.InvalidDicomError:
        raise ValueError("it is no DICOM file") from None
    if "Rows" not in scan:
        raise ValueError("it holds no image")
    return scan


def _frames(scan: Any) -> list[Any]:
    """The tags of each frame. An enhanced file keeps them in groups, shared or a frame's own."""
    count, shared = int(scan.get("NumberOfFrames") or 1), scan.get("SharedFunctionalGroupsSequence")
    own = scan.get("PerFrameFunctionalGroupsSequence")
    if not (shared or own):
        return [scan] * count
    frames, common = [], {element.tag: element for element in scan}
    for index in range(count):
        frames.append(frame := _pydicom().Dataset(dict(common)))
        frame.file_meta = scan.file_meta
        for group in [*(shared or ()), *(own or ())[index : index + 1]]:
            for element in group:
                if element.VR == "SQ" and element.value:
                    frame.update(element.value[0])
    return frames


def _stacking(frames: Sequence[Any], files: int) -> tuple[Sequence[int], Rows | None]:
    """The frames' order along their normal, and the affine of [columns, rows, frames]."""
    positions = [frame.get("ImagePositionPatient") for frame in frames]
    if len(frames) == 1 or not all(positions):
        numbers = [int(frame.get("InstanceNumber") or 0) for frame in frames]
        if files > len(set(numbers)):
            raise ValueError("its slices have neither positions nor numbers to order them by")
        return np.argsort(numbers, kind="stable").tolist(), None
    turns = np.array(
        [f.get("ImageOrientationPatient") or [1, 0, 0, 0, 1, 0] for f in frames], float
    )
    across, down, places = turns[0, :3], turns[0, 3:], np.array(positions, float)
    order = np.argsort(places @ np.cross(across, down), kind="stable")
    steps = np.diff(places[order], axis=0)
    step, gaps = steps.mean(0), np.linalg.norm(steps, axis=1)
    if np.ptp(turns, axis=0).max() > 0.01 or np.abs(steps - step).max() >= 0.1 * gaps.mean():
        raise ValueError(
            f"its slices lie {gaps.min():.3g} to {gaps.max():.3g} mm apart or at several angles, "
            "as when one is missing, repeated or of another scan"
        )
    height, width = map(float, frames[0].get("PixelSpacing") or (1, 1))
    affine = np.eye(4)
    affine[:3] = np.column_stack([across * width, down * height, step, places[order[0]]])
    return order.tolist(), np.diag([-1, -1, 1, 1]) @ affine  # DICOM's axes are LPS


def _is_plain(frame: Any) -> bool:
    """Whether its values are levels from 0, and in no unit."""
    rescale = float(frame.get("RescaleSlope") or 1), float(frame.get("RescaleIntercept") or 0)
    is_level = frame.get("PixelRepresentation") == 0 and "ModalityLUTSequence" not in frame
    return is_level and rescale == (1, 0)


def _has_window(frame: Any) -> bool:
    return bool(_own_window(frame) or frame.get("VOILUTSequence"))


def _own_window(frame: Any) -> Any:
    """The centre, the width and the curve of the first window, or None."""
    given = [frame.get(key) for key in ("WindowCenter", "WindowWidth")]
    if any(value is None or value == "" for value in given):
        return None
    centre, width = (float(np.ravel(value)[0]) for value in given)
    return (centre, width, frame.get("VOILUTFunction") or "LINEAR") if width > 0 else None


def _shown(stored: Rows, frame: Any, window: Any, viewed: Any) -> Rows:
    kind, library = frame.PhotometricInterpretation, _pydicom().pixels
    if kind == "PALETTE COLOR":
        colours = library.apply_color_lut(stored, frame)[..., :3]
        is_padded = frame.RedPaletteColorLookupTableDescriptor[2] == 8 and colours.max() < 256
        return np.asarray(colours / (255 if is_padded else np.iinfo(colours.dtype).max), np.float32)
    if not kind.startswith("MONOCHROME"):
        return np.asarray(stored / (2**frame.BitsStored - 1), np.float32)
    is_negative = kind == "MONOCHROME1"  # its lowest value is white
    if window == "none" and is_negative:
        stored = (-1 if frame.PixelRepresentation else 2**frame.BitsStored - 1) - stored
    values = np.asarray(library.apply_modality_lut(stored, frame), np.float32)[..., None]
    if window == "none":
        return values
    if not _has_window(viewed) and window == "file":
        raise ValueError("it has no window, and the training files each had their own")
    window = _own_window(viewed) if window == "file" else window
    shown = windowed(values, *window) if window else _looked_up(values, viewed)
    return 1 - shown if is_negative else shown


def _looked_up(values: Rows, frame: Any) -> Rows:
    """By the first VOI lookup table."""
    table = frame.VOILUTSequence[0]
    count, first, bits = table.LUTDescriptor
    places = np.clip(np.rint(values), first, first + (count or 2**16) - 1).astype(np.int32)
    table.LUTDescriptor = [count, first, 16]  # pydicom holds the indices in the entries' type
    shown = _pydicom().pixels.apply_voi(places, frame)
    table.LUTDescriptor = [count, first, bits]
    return np.asarray(shown / (2**bits - 1), np.float32)
