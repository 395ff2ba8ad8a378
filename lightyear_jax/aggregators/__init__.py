"""Robust aggregation, as plain functions of n vectors of d numbers.

All work under `jit` and `vmap`, with `f`, the number of attackers to withstand, traced or not.
A row for which the [n] `mask` is false is as if it were not given. A broken row is left out, but
counts among the n, as one of the f. It is broken if it is not finite or, for the rules that measure
lengths, if its squared length overflows.
"""

from lightyear_jax.aggregators.centres import centered_clipping, geometric_median
from lightyear_jax.aggregators.coordinates import median, trimmed_mean
from lightyear_jax.aggregators.mixing import arc, nnm
from lightyear_jax.aggregators.selection import bulyan, krum, multi_krum

__all__ = [
    "arc",
    "bulyan",
    "centered_clipping",
    "geometric_median",
    "krum",
    "median",
    "multi_krum",
    "nnm",
    "trimmed_mean",
]
