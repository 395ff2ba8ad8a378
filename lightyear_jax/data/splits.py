"""Which rows of a dataset each client trains, validates and tests on."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from numpy.random import Generator

from lightyear_jax.core.errors import InputError
from lightyear_jax.core.keys import host_rng
from lightyear_jax.data.dataset import Dataset, Rows, Subset, rows_by_code
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.partitions import PARTITIONS, own
from lightyear_jax.host import files, machine
from lightyear_jax.host.plugins import Own

RAM_BYTES_A_CLIENT = 1000  # the lists of its rows, and its scores


@dataclass(frozen=True)
class Assignment:
    """Rows of a dataset: a list with an array a client for each split, and the shared holdout."""

    train: list[Rows]
    validation: list[Rows]
    test: list[Rows]
    holdout: Rows

    @property
    def splits(self) -> tuple[list[Rows], list[Rows], list[Rows]]:
        return self.train, self.validation, self.test

    @cached_property
    def sizes(self) -> Rows:
        """[splits, clients]."""
        return np.array([list(map(len, split)) for split in self.splits], np.int32)

    @property
    def clients(self) -> list[Rows]:
        """All the rows of each client."""
        return [np.concatenate(parts) for parts in zip(*self.splits, strict=True)]


def read_partition(dataset: Dataset, path: str) -> list[Rows]:
    training = dataset.rows(Subset.TRAIN)
    lists = files.read_index_lists(Path(path), len(training), "training-set indices")
    for client, indices in enumerate(lists):
        if len(set(indices)) < len(indices):
            raise InputError(f"{path}: client {client} lists an index twice. List each once.")
    return [training[indices] for indices in lists]


def assign(dataset: Dataset, options: DataOptions, seed: int, apart: bool = False) -> Assignment:
    """Hold out, partition and split. It depends on nothing but these arguments.

    With `apart`, one site's size changes no other site's splits, as privacy wants.
    """
    what = f"The lists of {options.clients:,} clients' samples"
    machine.require_ram(RAM_BYTES_A_CLIENT * options.clients, what, "Lower data.clients.")
    patient_subsets: dict[int, int] = {}
    holdout = _holdout(dataset, options.holdout, host_rng(seed, "holdout"))
    free = np.ones(len(dataset.y), bool)
    free[holdout] = False
    splits: tuple[list[Rows], list[Rows], list[Rows]] = ([], [], [])
    for client, rows in enumerate(_partition(dataset, options, free, seed, apart)):
        rows = host_rng(seed, "split", client).permutation(rows)
        parts = _parts(dataset, rows, options.split, patient_subsets)
        if not len(parts[Subset.TRAIN]):
            name = (
                f" (site {dataset.client_site_names[client]})"
                if options.partition == "site"
                else ""
            )
            raise InputError(
                f"Client {client}{name} has no training images among its {len(rows)}. "
                "Give it some, remove it, or use fewer clients."
            )
        for split, part in zip(splits, parts, strict=True):
            split.append(part)
    if not len(holdout):  # the source's own validation rows, where no client has them
        holdout = np.setdiff1d(dataset.rows(Subset.VALIDATION), np.concatenate(splits[1]))
    return Assignment(*splits, holdout)


def _partition(
    dataset: Dataset, options: DataOptions, free: Rows, seed: int, apart: bool
) -> list[Rows]:
    rng = host_rng(seed, "partition")
    if isinstance(options.partition, Own) or options.partition in PARTITIONS:
        pool = np.flatnonzero(free & (dataset.subset == Subset.TRAIN))
        deal = own if isinstance(options.partition, Own) else PARTITIONS[options.partition]
        return [pool[hand] for hand in deal(dataset.strata[pool], options, rng)]
    if options.partition == "site":
        assert dataset.site is not None
        places = rows_by_code(dataset.site)
        hands = [places.get(site, np.empty(0, int)) for site in dataset.client_sites]
    else:
        hands = read_partition(dataset, options.partition)
    rngs = (host_rng(seed, "partition", k) if apart else rng for k in range(len(hands)))
    shuffled = (own.permutation(hand[free[hand]]) for own, hand in zip(rngs, hands, strict=True))
    return [hand[: options.samples_per_client] for hand in shuffled]


def _holdout(dataset: Dataset, amount: float, rng: Generator) -> Rows:
    training = dataset.rows(Subset.TRAIN)
    if not amount:
        return training[:0]
    count = max(1, round(amount * len(training) if amount < 1 else amount))
    if count >= len(training):
        raise InputError(
            f"data.holdout = {amount:g} leaves none of the {len(training):,} images. Lower it."
        )
    if dataset.groups is None:
        return rng.permutation(training)[:count]
    patients, sizes = np.unique(dataset.groups[training], return_counts=True)
    order = rng.permutation(len(patients))
    chosen = patients[order[: np.searchsorted(np.cumsum(sizes[order]), count) + 1]]
    return training[np.isin(dataset.groups[training], chosen)]


def _parts(
    dataset: Dataset, rows: Rows, shares: tuple[float, ...], patient_subsets: dict[int, int]
) -> list[Rows]:
    """A client's shuffled `rows`, for each split."""
    subsets = dataset.subset[rows]
    if dataset.groups is None and not subsets.any():  # all are for training, as is usual
        train, validation, _ = _apportioned(len(rows), shares)
        return [rows[:train], rows[train : train + validation], rows[train + validation :]]
    subsets = _subsets(dataset, rows, np.array(shares), patient_subsets)
    return [rows[subsets == subset] for subset in Subset]


def _subsets(dataset: Dataset, rows: Rows, shares: Rows, patient_subsets: dict[int, int]) -> Rows:
    """The split of each row."""
    subsets = dataset.subset[rows].copy()
    # Splits that the source gives are kept. Those that it lacks are cut from its training rows.
    shares = np.where(
        [subset != Subset.TRAIN and subset in subsets for subset in Subset], 0, shares
    )
    open_rows = np.flatnonzero(subsets == Subset.TRAIN)
    targets = np.array(_apportioned(len(open_rows), tuple(shares)))
    if dataset.groups is None:
        subsets[open_rows] = np.repeat(list(Subset), targets)
        return subsets
    patients = dataset.groups[rows[open_rows]]
    names, first, sizes = np.unique(patients, return_index=True, return_counts=True)
    filled = np.zeros(len(Subset))
    for index in sorted(
        range(len(names)), key=lambda i: (names[i] not in patient_subsets, first[i])
    ):
        fullness = np.where(targets > 0, filled / np.maximum(targets, 1), np.inf)
        filled[patient_subsets.setdefault(names[index], int(fullness.argmin()))] += sizes[index]
    subsets[open_rows] = [patient_subsets[patient] for patient in patients]
    return subsets


@lru_cache(maxsize=4096)
def _apportioned(total: int, shares: tuple[float, ...]) -> tuple[int, ...]:
    """Whole counts in proportion to `shares`, by largest remainder, with one to train on."""
    exact = total * np.array(shares) / np.sum(shares)
    counts = np.floor(exact + 1e-9).astype(int)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    if total and not counts[Subset.TRAIN]:
        counts[counts.argmax()] -= 1
        counts[Subset.TRAIN] += 1
    return tuple(counts.tolist())
