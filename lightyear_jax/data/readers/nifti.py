"""NIfTI volumes, all turned one way: slices from the feet up, each as a radiologist sees it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data.dataset import SHRINK, Rows
from lightyear_jax.data.readers.pictures import Header
from lightyear_jax.host import extras, machine

SUFFIXES = (".nii", ".nii.gz")
_LPS = np.array([[0, -1], [1, -1], [2, 1]])  # x runs to the left, y to the back and z to the head


def header(path: Path, place: str) -> Header:
    with _opened(path, place) as (nibabel, scan):
        shape = (*scan.shape, 1, 1)
        sides = np.array(shape[:3])[np.argsort(_turn(nibabel, scan)[:, 0])][::-1].tolist()
        return Header(_without_flat_side(sides), int(np.prod(shape[3:])), "f4")


def read(path: Path, place: str) -> Rows:
    """[depth, height, width, channels] rescaled floats. A single slice has no depth."""
    with _opened(path, place) as (nibabel, scan):
        return _upright(nibabel, scan, _turn(nibabel, scan))


def read_mask(path: Path, image: Path, place: str) -> Rows:
    """[depth, height, width], on the voxels of `read(image)`."""
    with _opened(image, place) as (nibabel, scan):
        turn, grid = _turn(nibabel, scan), _grid(nibabel, scan)
    with _opened(path, place) as (_, mask):
        if np.prod(mask.shape[3:]) > 1:
            raise ValueError("it has several channels, where a class a voxel is needed")
        if np.allclose(_grid(nibabel, mask), grid, atol=0.01):
            turn = _turn(nibabel, mask)
        elif mask.shape[:3] == scan.shape[:3]:
            warn(
                f"Masks under {path.parent} state another place or orientation than their images. "
                "They are taken voxel for voxel. If that is wrong, resample them."
            )
        else:
            raise ValueError(f"its voxels are not those of {image}")
        return _upright(nibabel, mask, turn)[..., 0]


def write_mask(mask: Rows, image: Path, path: Path) -> None:
    """Save a mask of `read(image)`'s voxels, so that a viewer lays it over the image."""
    with _opened(image, str(image.parent)) as (nibabel, scan):
        own, turn = nibabel.io_orientation(scan.affine), _turn(nibabel, scan)
    sides = np.array((*scan.shape, 1)[:3])[np.argsort(turn[:, 0])]
    back = nibabel.orientations.ornt_transform(_LPS, own)
    voxels = nibabel.apply_orientation(mask.reshape(sides[::-1]).T, back).reshape(scan.shape[:3])
    saved = type(scan)(voxels, scan.affine, scan.header, dtype=mask.dtype)
    saved.header["cal_min"] = saved.header["cal_max"] = 0  # the image's display range
    saved.to_filename(path)


def _turn(nibabel: Any, scan: Any) -> Rows:
    return np.asarray(
        nibabel.orientations.ornt_transform(nibabel.io_orientation(scan.affine), _LPS)
    )


def _grid(nibabel: Any, scan: Any) -> Rows:
    """The affine of the upright voxels."""
    undone = nibabel.orientations.inv_ornt_aff(_turn(nibabel, scan), (*scan.shape, 1)[:3])
    return np.asarray(scan.affine @ undone)


def _upright(nibabel: Any, scan: Any, turn: Rows) -> Rows:
    values = scan.get_fdata(dtype=np.float32).reshape(*(*scan.shape, 1)[:3], -1)
    if not np.isfinite(values).all():
        raise ValueError("it has a NaN or infinite voxel")
    values = nibabel.apply_orientation(values, turn).transpose(2, 1, 0, 3)
    return np.asarray(values.reshape(*_without_flat_side(list(values.shape[:3])), -1))


def _without_flat_side(sides: list[int]) -> tuple[int, ...]:
    if 1 in sides:
        sides.remove(1)
    return tuple(sides)


@contextmanager
def _opened(path: Path, place: str) -> Iterator[tuple[Any, Any]]:
    nibabel = extras.library("nibabel", "medical", path)
    try:
        scan = nibabel.load(path)
        if not isinstance(scan, nibabel.Nifti1Image) or scan.get_data_dtype().kind not in "uif":
            raise ValueError("it is no volume of real numbers")
        machine.require_ram(12 * int(np.prod(scan.shape, dtype=float)), f"Reading {path}", SHRINK)
        yield nibabel, scan
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a damaged file can fail anywhere in the parser
        reason = " ".join(str(error).split())
        raise InputError(f"{place}: cannot read {path} ({reason}). Replace or remove it.") from None
