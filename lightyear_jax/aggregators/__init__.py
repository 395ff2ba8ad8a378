"""Robust aggregation, as plain functions of n vectors of d numbers.

All work under `jit` and `vmap`, with `f`, the number of attackers to withstand, traced or not.
A row for which the [n] `mask` is false is as if it were not given. A broken row is left out, but
counts among the n, as one of the f. It is broken if it is not finite or, for the rules that measure
lengths, if its squared length overflows.
"""

from lightyear_jax.aggregators.centres import centered_clipping, geometric_median
from lightyear_jax.aggregators.coordinates import around_median, median, trimmed_mean
from lightyear_jax.aggregators.mixing import arc, nnm
from lightyear_jax.aggregators.selection import bulyan, bulyan_choice, krum, krum_choice, multi_krum
from lightyear_jax.aggregators.vectors import clipping, squared_distances, unit_rows

__all__ = [
    "arc",
    "around_median",
    "bulyan",
    "bulyan_choice",
    "centered_clipping",
    "clipping",
    "geometric_median",
    "krum",
    "krum_choice",
    "median",
    "multi_krum",
    "nnm",
    "squared_distances",
    "trimmed_mean",
    "unit_rows",
]
