"""Writing small datasets in the layouts that users bring."""

import struct

import nibabel
import numpy as np
import pydicom
from PIL import Image

from lightyear_jax.data import sources
from lightyear_jax.data.options import DataOptions


def load(source, **options):
    return sources.load(source if isinstance(source, dict) else str(source), DataOptions(**options))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return pixels


def grey(path, value, side=4):
    return save(path, np.full((side, side), value, np.uint8))


def values(dataset):
    """The value of each image that `grey` wrote."""
    return dataset.x[:, 0, 0, 0].tolist()


def names(codes, table):
    return [table[code] for code in codes]


def idx_bytes(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_table(path, columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def tags(**values):
    item = pydicom.Dataset()
    item.update(values)
    return item


def write_dicom(path, pixels, kind="MONOCHROME2", bits=None, **more):
    scan = tags(SOPClassUID=pydicom.uid.SecondaryCaptureImageStorage)
    scan.set_pixel_data(np.ascontiguousarray(pixels), kind, bits or 8 * pixels.itemsize)
    scan.update(more)
    path.parent.mkdir(parents=True, exist_ok=True)
    scan.save_as(path, enforce_file_format=True)


def write_nifti(path, volume, spacing=(1, 1, 1), corner=(0, 0, 0)):
    """An upright [depth, height, width] volume, whose first voxel is at `corner` in LPS."""
    affine = np.diag([*spacing[::-1], 1.0])
    affine[:3, 3] = corner[::-1]
    path.parent.mkdir(parents=True, exist_ok=True)
    stored = volume.T if volume.ndim == 3 else volume.transpose(2, 1, 0, 3)
    nibabel.Nifti1Image(stored, np.diag([-1, -1, 1, 1]) @ affine).to_filename(path)


def write_series(folder, volume, spacing=(1, 1, 1), **more):
    """Neither the files' names nor their numbers follow the slices' order."""
    series = {"SeriesInstanceUID": pydicom.uid.generate_uid(), "PixelSpacing": list(spacing[1:])}
    for number, depth in enumerate(np.random.default_rng(0).permutation(len(volume)).tolist()):
        place = {"ImagePositionPatient": [0, 0, depth * spacing[0]], "InstanceNumber": number}
        place["ImageOrientationPatient"] = [1, 0, 0, 0, 1, 0]
        write_dicom(folder / f"IM{number}", volume[depth], **series, **place, **more)
