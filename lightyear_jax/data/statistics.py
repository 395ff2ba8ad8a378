"""The mean and deviation that standardise the pixels."""

import math

import jax
import numpy as np
from jax.experimental import multihost_utils

from lightyear_jax.core.errors import InputError
from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.pixels import full_scale

_MOST_BYTES = 2**26


def of_channels(x: Rows, hands: list[Rows], local: Rows, options: DataOptions) -> tuple[Rows, Rows]:
    """Each channel's mean and deviation over the clients' `hands`, unless the options give them.

    Each process reads the rows of the clients that its [clients] flags `local` mark.
    """
    rows, places = np.unique(np.concatenate(hands), return_index=True)
    is_local = np.repeat(local, list(map(len, hands)))[places]
    stride = math.ceil(len(rows) * x[0].nbytes / _MOST_BYTES)
    moments = _moments(x, rows[::stride][is_local[::stride]])[None]
    if jax.process_count() > 1:  # as words, since JAX would round float64
        gathered = multihost_utils.process_allgather(moments.view(np.uint32), tiled=True)
        moments = np.ascontiguousarray(gathered).view(np.float64)
    counts, means, variances = moments.swapaxes(0, 1)
    shares = counts / counts.sum(0)
    mean = (shares * means).sum(0)
    std = np.sqrt((shares * (variances + (means - mean) ** 2)).sum(0))
    return _chosen("mean", mean, x, options), _chosen("std", np.where(std > 0, std, 1), x, options)


def _moments(x: Rows, rows: Rows) -> Rows:
    """[3, channels]: the number of rows, and their pixels' mean and variance."""
    sums = np.zeros((2, x.shape[3]))
    if not len(rows):
        return np.zeros((3, x.shape[3]))
    origin = x[rows[0]].mean(axis=(0, 1), dtype=np.float64)  # keeps the squares small
    for block in np.array_split(rows, math.ceil(len(rows) * x[0].size / 2**20)):
        values = x[block].reshape(-1, x.shape[3]) - origin
        sums += values.sum(axis=0), np.einsum("pc,pc->c", values, values)
    mean, square = sums / (len(rows) * x.shape[1] * x.shape[2])
    return np.stack([np.full_like(mean, len(rows)), origin + mean, np.maximum(square - mean**2, 0)])


def _chosen(key: str, measured: Rows, x: Rows, options: DataOptions) -> Rows:
    given = getattr(options, key)
    if given is None:
        return measured.astype(np.float32)
    if np.size(given) not in (1, len(measured)):
        raise InputError(f"data.{key} needs one number, or {len(measured)}: one a channel.")
    scaled = np.multiply(given, full_scale(x.dtype))
    return np.broadcast_to(scaled, measured.shape).astype(np.float32)
