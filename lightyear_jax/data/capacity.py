"""The length to which every client's splits are padded."""

import math

import numpy as np

from lightyear_jax.core.keys import host_rng
from lightyear_jax.data.dataset import Dataset, Subset
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.splits import Assignment

_SPARE_BYTES = 2**28  # the padding that is worth one compilation for all seeds


def capacities(dataset: Dataset, assignment: Assignment, options: DataOptions) -> list[int]:
    """One for each split."""
    exact: list[int] = assignment.sizes.max(axis=1, initial=1).tolist()
    shares = np.array(options.split) / sum(options.split)
    likely = np.ceil(_likely_largest(dataset, options) * shares - 1e-6).astype(int)
    roomy: list[int] = np.maximum(exact, likely).tolist()
    spare = len(assignment.train) * (sum(roomy) - sum(exact)) * dataset.row_bytes
    return roomy if spare < _SPARE_BYTES else exact


def _likely_largest(dataset: Dataset, options: DataOptions) -> int:
    """A client size that hardly any seed exceeds, so that all seeds share their shapes."""
    if options.samples_per_client or options.partition != "dirichlet":
        return (options.samples_per_client or 0) if "alpha" not in options.unused else 0
    supply = np.bincount(dataset.strata[dataset.rows(Subset.TRAIN)])
    draws = max(1, min(2000, 2**18 // (options.clients * len(supply))))
    concentration = np.full(options.clients, options.alpha)
    shares = host_rng(0, "capacity").dirichlet(concentration, (draws, len(supply)))
    largest = (supply @ shares).max()
    return int(largest + 4 * math.sqrt(largest))
