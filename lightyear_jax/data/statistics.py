"""The mean and deviation that standardise the pixels."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data import scales
from lightyear_jax.data.dataset import Dataset, Rows
from lightyear_jax.data.options import DataOptions

_MOST_BYTES = 2**26


class Scales(NamedTuple):
    """[2, channels] and [2, targets] means and deviations that are known without measuring."""

    inputs: Rows | None = None
    targets: Rows | None = None


def of_channels(
    dataset: Dataset, hands: list[Rows], local: Rows, options: DataOptions
) -> tuple[Rows, Rows]:
    """Each channel's mean and deviation: the options', or those of `hands`.

    Each process reads the rows of the clients that its [clients] flags `local` mark.
    """
    if (x := dataset.x).ndim == 2:  # tokens stay as they are
        return np.zeros(1, np.float32), np.ones(1, np.float32)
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
    measured = np.array([mean, np.where(std > 0, std, 1)])
    if options.mean is None and options.std is None:
        return measured[0].astype(np.float32), measured[1].astype(np.float32)
    white = 1 if are_raw(options) else scales.unit_of(dataset)
    centre, spread = chosen(measured, options, white)
    offset, ratio = np.mean((mean - centre) / spread), np.mean(measured[1] / spread)
    if abs(offset) > 4 or not 0.1 < ratio < 10:
        warn(
            f"data.mean and data.std leave the pixels at {offset:.2g} ± {ratio:.2g}, not 0 ± 1. "
            f"The data's own are {mean.mean() / white:.3g} and {measured[1].mean() / white:.3g}."
        )
    return centre, spread


def are_raw(options: DataOptions) -> bool:
    """Whether the options are on the pixels' own scale already, as a mean of 127.5 is."""
    return bool(np.max(options.mean or 0) > 1 or np.min(options.std or 0) > 4)


def chosen(otherwise: Rows, options: DataOptions, white: int | None) -> Rows:
    """[2, channels]: the options' values where they have them, on the pixels' own scale."""
    unit = 1 if are_raw(options) else white or 1
    rows = [
        row if getattr(options, key) is None else unit * _each(options, key, len(row), "channel")
        for key, row in zip(("mean", "std"), otherwise, strict=True)
    ]
    return np.array(rows, np.float32)


def given_targets(options: DataOptions, count: int) -> Rows | None:
    """[2, targets], if the options have them."""
    if options.target_mean is None:
        return None
    return np.array([_each(options, f"target_{key}", count, "target") for key in ("mean", "std")])


def _each(options: DataOptions, key: str, count: int, kind: str) -> Rows:
    if np.size(given := getattr(options, key)) not in (1, count):
        raise InputError(f"data.{key} needs one number, or {count}: one a {kind}.")
    return np.broadcast_to(given, count)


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
