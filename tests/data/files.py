"""Writing small datasets in the layouts that users bring."""

import struct

import numpy as np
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
