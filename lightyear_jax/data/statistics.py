"""The mean and deviation that standardise the pixels."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data import pixels
from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.options import DataOptions

_MOST_BYTES = 2**26


class Scales(NamedTuple):
    """[2, channels] and [2, targets] means and deviations that come with pretrained weights."""

    inputs: Rows | None = None
    targets: Rows | None = None


def of_channels(
    x: Rows, hands: list[Rows], local: Rows, options: DataOptions, brought: Rows | None = None
) -> tuple[Rows, Rows]:
    """Each channel's mean and deviation: the options', those `brought`, or those of `hands`.

    Each process reads the rows of the clients that its [clients] flags `local` mark.
    """
    if x.ndim == 2:  # tokens stay as they are
        return np.zeros(1, np.float32), np.ones(1, np.float32)
    if brought is not None and options.mean is None and options.std is None:
        return brought[0].astype(np.float32), brought[1].astype(np.float32)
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
    return _chosen(mean, np.where(std > 0, std, 1), x, options)


def of_targets(y: Rows, hands: list[Rows]) -> Rows:
    """[2, targets]: the mean and deviation of regression targets, over the clients' `hands`."""
    values = y[np.unique(np.concatenate(hands))].astype(np.float64)
    return np.array([values.mean(0), np.where(values.std(0) > 0, values.std(0), 1)], np.float32)


def _moments(x: Rows, rows: Rows) -> Rows:
    """[3, channels]: the number of rows, and their pixels' mean and variance."""
    *sides, channels = x.shape[1:]
    sums = np.zeros((2, channels))
    if not len(rows):
        return np.zeros((3, channels))
    origin = x[rows[0]].mean(tuple(range(len(sides))), np.float64)  # keeps the squares small
    for block in np.array_split(rows, min(len(rows), math.ceil(len(rows) * x[0].size / 2**20))):
        values = x[block].reshape(-1, channels) - origin
        sums += values.sum(axis=0), np.einsum("pc,pc->c", values, values)
    mean, square = sums / (len(rows) * math.prod(sides))
    return np.stack([np.full_like(mean, len(rows)), origin + mean, np.maximum(square - mean**2, 0)])


def _chosen(mean: Rows, std: Rows, x: Rows, options: DataOptions) -> tuple[Rows, Rows]:
    """The options' values where they have them, on the pixels' own scale."""
    if options.mean is None and options.std is None:
        return mean.astype(np.float32), std.astype(np.float32)
    # A mean above 1, such as 127.5, is on the pixels' own scale already.
    is_raw = np.max(options.mean or 0) > 1 or np.min(options.std or 0) > 4
    white = 1 if is_raw else pixels.white(x) or 1

    def scaled(key: str, measured: Rows) -> Rows:
        given = getattr(options, key)
        if given is not None and np.size(given) not in (1, len(measured)):
            raise InputError(f"data.{key} needs one number, or {len(measured)}: one a channel.")
        values = measured if given is None else np.multiply(given, white)
        return np.broadcast_to(values, measured.shape).astype(np.float32)

    centre, spread = scaled("mean", mean), scaled("std", std)
    offset, ratio = np.mean((mean - centre) / spread), np.mean(std / spread)
    if abs(offset) > 4 or not 0.1 < ratio < 10:
        warn(
            f"data.mean and data.std leave the pixels at {offset:.2g} ± {ratio:.2g}, not 0 ± 1. "
            f"The data's own are {mean.mean() / white:.3g} and {std.mean() / white:.3g}."
        )
    return centre, spread
