"""Dealing labelled rows out to clients. Each function returns one array of rows a client."""

import heapq
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from numpy.random import Generator

from lightyear_jax.core.errors import InputError
from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.options import DataOptions
from lightyear_jax.host import machine, plugins


def iid(labels: Rows, options: DataOptions, rng: Generator) -> list[Rows]:
    return np.array_split(_subset(labels, options, rng), options.clients)


def shards(labels: Rows, options: DataOptions, rng: Generator) -> list[Rows]:
    """Sort by label, cut into equal shards, and deal a few to each client."""
    rows = _subset(labels, options, rng)
    _require(len(rows), options.clients, options.shards_per_client, "data.shards_per_client")
    count = options.clients * options.shards_per_client
    pieces = np.array_split(rows[np.argsort(labels[rows], kind="stable")], count)
    hands = rng.permutation(count).reshape(options.clients, -1)
    return [np.concatenate([pieces[piece] for piece in hand]) for hand in hands]


def dirichlet(labels: Rows, options: DataOptions, rng: Generator) -> list[Rows]:
    """Share each class out by Dir(α); or, given a size, let each client draw a class mix."""
    pools = [rng.permutation(pool) for pool in _by_class(labels)]
    supply = np.array([len(pool) for pool in pools])
    if options.samples_per_client is None:
        _require(len(labels), options.clients, options.min_samples, "data.min_samples")
        shares = rng.dirichlet(np.full(options.clients, options.alpha), len(pools))
        counts = _topped_up(rng.multinomial(supply, shares).T, options.min_samples)
    else:
        size = options.samples_per_client
        _require(len(labels), options.clients, size, "data.samples_per_client")
        counts = np.zeros((options.clients, len(pools)), int)
        for taken in counts:
            taken += _draw_mix(supply, size, options.alpha, rng)
            supply -= taken
    owners = np.concatenate([np.repeat(np.arange(options.clients), column) for column in counts.T])
    dealt = np.concatenate([pool[:n] for pool, n in zip(pools, counts.sum(0), strict=True)])
    return np.split(dealt[np.argsort(owners, kind="stable")], np.cumsum(counts.sum(1))[:-1])


def dirichlet_overlap(labels: Rows, options: DataOptions, rng: Generator) -> list[Rows]:
    """Each client takes ⌊n q_c⌋ images of class c from the whole set, for its own q ~ Dir(α)."""
    size = options.samples_per_client or max(1, len(labels) // options.clients)
    _require(len(labels), 1, size, "data.samples_per_client")
    # Each index is held in several lists and on the devices.
    what = f"Listing {size:,} samples for each of {options.clients:,} clients"
    machine.require_ram(
        28 * size * options.clients, what, "Lower data.clients or data.samples_per_client."
    )
    pools = _by_class(labels)
    mixes = rng.dirichlet(np.full(len(pools), options.alpha), options.clients)
    counts = np.minimum((size * mixes).astype(int), [len(pool) for pool in pools])
    np.maximum.at(counts, (np.arange(len(counts)), mixes.argmax(1)), 1)
    return [
        np.concatenate([rng.choice(pools[c], own[c], replace=False) for c in np.flatnonzero(own)])
        for own in counts
    ]


def own(labels: Rows, options: DataOptions, rng: Generator) -> list[Rows]:
    """The user's `function(labels, clients, rng)`. Clients may share rows, or leave some unused."""
    assert isinstance(options.partition, plugins.Own)
    with plugins.blame_user_code():
        dealt = options.partition.function(labels.astype(int), options.clients, rng)
        is_list = isinstance(dealt, Iterable) and not isinstance(dealt, Mapping)
        hands = list(map(np.asarray, dealt)) if is_list else []
    wanted = f"data.partition: {options.partition} must give a list of {options.clients} arrays"
    if len(hands) != options.clients or any(hand.ndim != 1 for hand in hands):
        raise InputError(f"{wanted}: for each of data.clients, the indices of its samples.")
    for client, hand in enumerate(hands):
        is_whole = hand.dtype.kind in "iu" or not len(hand)
        if not is_whole or len(np.unique(hand[(hand >= 0) & (hand < len(labels))])) < len(hand):
            raise InputError(
                f"{wanted} of distinct whole numbers from 0 to {len(labels) - 1}. "
                f"Mend client {client}'s."
            )
    return [rng.permutation(hand.astype(int))[: options.samples_per_client] for hand in hands]


PARTITIONS: dict[str, Callable[[Rows, DataOptions, Generator], list[Rows]]] = {
    "iid": iid,
    "dirichlet": dirichlet,
    "dirichlet_overlap": dirichlet_overlap,
    "shards": shards,
}


def _by_class(labels: Rows) -> list[Rows]:
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


def _subset(labels: Rows, options: DataOptions, rng: Generator) -> Rows:
    size = options.samples_per_client
    _require(len(labels), options.clients, size or 1, "data.samples_per_client" if size else "")
    return rng.permutation(len(labels))[: size and size * options.clients]


def _require(available: int, clients: int, each: int, key: str) -> None:
    if clients * each > available:
        raise InputError(
            f"{clients:,} clients with {each:,} samples each need {clients * each:,}, and the data "
            f"has {available:,}. Lower data.clients{key and f' or {key}'}."
        )


def _topped_up(counts: Rows, least: int) -> Rows:
    """Fill small clients from the largest. Redrawing instead would never end at a small α."""
    counts, sizes = counts.copy(), counts.sum(axis=1)
    donors = sorted((-size, donor) for donor, size in enumerate(sizes.tolist()) if size > least)
    for client in np.flatnonzero(sizes < least):
        while sizes[client] < least:
            donor = donors[0][1]
            label = counts[donor].argmax()
            moved = min(least - sizes[client], sizes[donor] - least, counts[donor, label])
            for one, change in (client, moved), (donor, -moved):
                counts[one, label] += change
                sizes[one] += change
            heapq.heapreplace(donors, (-int(sizes[donor]), donor))
    return counts


def _draw_mix(supply: Rows, size: int, alpha: float, rng: Generator) -> Rows:
    """Class counts that sum to `size`. When a class runs out, the rest of the mix fills in."""
    mix = rng.dirichlet(np.full(len(supply), alpha)) + 1e-12
    counts = np.zeros_like(supply)
    while missing := size - counts.sum():
        open_mix = np.where(counts < supply, mix, 0)
        counts = np.minimum(counts + rng.multinomial(missing, open_mix / open_mix.sum()), supply)
    return counts
