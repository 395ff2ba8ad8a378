"""NIfTI files, and the one way up of all volumes: from the feet, as a radiologist sees them."""

from pathlib import Path
from typing import Any

import numpy as np

from lightyear_jax.data.dataset import SHRINK, Rows
from lightyear_jax.data.formats.header import Grid, Header
from lightyear_jax.host import extras, machine

SUFFIXES = (".nii", ".nii.gz")
_LPS = np.array([[0, -1], [1, -1], [2, 1]])  # x runs to the left, y to the back and z to the head
_REVERSED = [2, 1, 0, 3]


def header(path: Path) -> Header:
    scan = _load(path)
    grid = grid_of((*scan.shape, 1)[:3], scan.affine)
    is_plain = (scan.dataobj.slope, scan.dataobj.inter) == (1, 0)
    white = 255 if is_plain and scan.get_data_dtype() == np.uint8 else None
    return Header(sides_of(grid), int(np.prod(scan.shape[3:])), "f4", white, True, grid)


def read(path: Path) -> Rows:
    """[depth, height, width, channels] rescaled floats. A NaN marks the background."""
    scan = _load(path)
    machine.require_ram(12 * int(np.prod(scan.shape, dtype=float)), f"Reading {path}", SHRINK)
    values = scan.get_fdata(dtype=np.float32).reshape(*(*scan.shape, 1)[:3], -1)
    if (holes := np.isnan(values)).any():
        values = np.where(holes, np.fmin.reduce(values, axis=(0, 1, 2)), values)
    return upright(values, scan.affine)


def grid_of(shape: tuple[int, ...], affine: Rows) -> Grid:
    """Where voxels of this stored shape lie, once they are upright."""
    turn = _turn(affine)
    placed = affine @ _nibabel().orientations.inv_ornt_aff(turn, shape)
    size = np.array(shape)[np.argsort(turn[:, 0])][::-1]
    return Grid(tuple(size.tolist()), placed[:, _REVERSED])


def sides_of(grid: Grid) -> tuple[int, ...]:
    """A single slice has no depth."""
    sides = list(grid.size)
    if 1 in sides:
        sides.remove(1)
    return tuple(sides)


def upright(values: Rows, affine: Rows) -> Rows:
    """Of stored [x, y, z, channels] voxels."""
    turned = _nibabel().apply_orientation(values, _turn(affine)).transpose(_REVERSED)
    return np.asarray(turned.reshape(*sides_of(Grid(turned.shape[:3], affine)), -1))


def are_alike(one: Grid, other: Grid) -> bool:
    return one.size == other.size and np.allclose(one.affine, other.affine, atol=0.01)


def moved(values: Rows, own: Grid, onto: Grid, order: int) -> Rows:
    """One channel, at the voxels of another grid; the lowest value where its own has none."""
    from scipy import ndimage  # slow to import

    steps, shaped = np.linalg.solve(own.affine, onto.affine), values.reshape(own.size)
    options = {"order": order, "mode": "grid-constant", "cval": min(0, float(values.min()))}
    found = ndimage.affine_transform(shaped, steps, output_shape=onto.size, **options)
    return np.asarray(found.reshape(sides_of(onto)))


def share_inside(flags: Rows, own: Grid, other: Grid) -> float:
    """Of the flagged voxels, how many lie within the other grid."""
    steps = np.linalg.solve(other.affine, own.affine)
    places = np.argwhere(flags.reshape(own.size)) @ steps[:3, :3].T + steps[:3, 3]
    is_inside = np.all((places >= -1) & (places <= other.size), axis=1)
    return float(is_inside.mean()) if len(places) else 1


def write_mask(mask: Rows, grid: Grid, like: Path | None, path: Path) -> None:
    """Save upright voxels so that a viewer lays them over their image, stored as `like` is."""
    nibabel = _nibabel()
    saved = nibabel.Nifti1Image(mask.reshape(grid.size).T, grid.affine[:, _REVERSED])
    if like:
        scan = _load(like)
        back = nibabel.orientations.ornt_transform(_LPS, nibabel.io_orientation(scan.affine))
        voxels = nibabel.apply_orientation(saved.dataobj, back).reshape(scan.shape[:3])
        saved = type(scan)(voxels, scan.affine, scan.header, dtype=mask.dtype)
        saved.header["cal_min"] = saved.header["cal_max"] = 0  # the image's display range
    saved.to_filename(path)


def _nibabel() -> Any:
    return extras.library("nibabel", "medical", "A volume")


def _turn(affine: Rows) -> Rows:
    nibabel = _nibabel()
    return np.asarray(nibabel.orientations.ornt_transform(nibabel.io_orientation(affine), _LPS))


def _load(path: Path) -> Any:
    scan = _nibabel().load(path)
    if not isinstance(scan, _nibabel().Nifti1Image) or scan.get_data_dtype().kind not in "uif":
        raise ValueError("it is no volume of real numbers")
    return scan
