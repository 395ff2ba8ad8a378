"""Clients of like size work side by side, in loops of a fixed length.

Under `vmap` every client pays for the largest one beside it. So they are sorted by size, and each
group is padded only to its own largest.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from lightyear_jax.compute.rows import even_chunk
from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree

_MOST_GROUPS = 8  # each compiles the clients' work again
_TOLERATED_PADDING = 1.2
_BRANCHING = 8


class Group(NamedTuple):
    """At most `clients` clients, of at most `capacity` rows each."""

    capacity: int
    clients: int


@dataclass(frozen=True)
class Profile:
    """What is known of the clients' sizes before compiling. Groups go from large to small.

    Attributes:
      on_device: groups that hold any one device's clients, in order of size.
      overall: groups of the whole population, for cohorts that are sampled from it.
    """

    on_device: tuple[Group, ...]
    overall: tuple[Group, ...]
    population: int

    @classmethod
    def of(cls, sizes: NDArray[Any], devices: int, unit: int, capacity: int) -> "Profile":
        """Work comes in `unit`s of rows. Clients of size 0 belong to no group."""
        shards = np.pad(sizes, (0, -len(sizes) % devices)).reshape(devices, -1)
        largest = np.sort(shards, axis=1).max(axis=0)
        return cls(_grouped(largest, unit, capacity), _grouped(sizes, unit, capacity), len(sizes))

    @property
    def is_empty(self) -> bool:
        return not self.overall[0].clients

    def widest(self, length: int, chunk: int, is_cohort: bool) -> int:
        """The most of a device's `length` clients that `map` vmaps at once."""
        groups, is_sampled = self._groups(length, is_cohort)
        return max(self._width(group, length, chunk, is_sampled) for group in groups)

    def map(
        self, fn: Callable[..., Tree], sizes: Array, stacks: Tree, chunk: int, is_cohort: bool
    ) -> Tree:
        """`fn(capacity, *rows)` for one device's clients, with at most `chunk` vmapped at once.

        The results of a client of size 0 mean nothing. One that the profile has no place for, since
        the sizes changed after it was made, gets NaN.
        """
        length, order = len(sizes), jnp.argsort(-sizes)
        groups, is_sampled = self._groups(length, is_cohort)
        if not is_sampled and len(groups) == 1 and groups[0].clients == length <= chunk:
            return jax.vmap(partial(fn, groups[0].capacity))(*stacks)

        def work(capacity: int, width: int, stop: Any, first: Any, results: Tree) -> Tree:
            places = first + jnp.arange(width)
            rows = order[jnp.minimum(places, length - 1)]
            found = jax.vmap(partial(fn, capacity))(*trees.take(stacks, rows))
            rows = jnp.where((places < stop) & (sizes[rows] <= capacity), rows, length + places)
            if results is None:
                return found

            def store(whole: Array, part: Array) -> Array:
                return whole.at[rows].set(part, mode="drop", unique_indices=True)

            return jax.tree.map(store, results, found)

        shapes = jax.eval_shape(partial(work, groups[-1].capacity, 1, 1, 0, None))
        results = jax.tree.map(partial(_blank, sizes > 0), shapes)
        first: Any = 0
        for group, smaller in zip(groups, [*groups[1:], Group(0, 0)], strict=True):
            most, width = min(length, group.clients), self._width(group, length, chunk, is_sampled)
            stop = (sizes > smaller.capacity).sum() if is_sampled else first + most
            loop = _skipping if is_sampled else _whole
            body = partial(work, group.capacity, width, stop)
            with jax.named_scope(f"up_to_{group.capacity}_rows"):
                results, first = loop(body, results, first, stop, width, -(-most // width)), stop
        return results

    def _groups(self, length: int, is_cohort: bool) -> tuple[tuple[Group, ...], bool]:
        """A device's groups, and whether the count of clients in each is a matter of chance."""
        if is_cohort and [group.clients for group in self.overall] == [self.population]:
            return (Group(self.overall[0].capacity, length),), False
        return self.overall if is_cohort else self.on_device, is_cohort

    def _width(self, group: Group, length: int, chunk: int, is_sampled: bool) -> int:
        most = min(length, group.clients)
        if is_sampled:  # narrow enough that the last chunk wastes a sixth of a usual group
            return min(chunk, most, math.ceil(length * group.clients / self.population / 3))
        return even_chunk(most, chunk)


def _blank(awaited: Array, like: Array) -> Array:
    zeros = jnp.zeros((len(awaited), *like.shape[1:]), like.dtype)
    if not jnp.issubdtype(like.dtype, jnp.floating):
        return zeros
    return jnp.where(trees.along_rows(awaited, zeros), jnp.nan, zeros)


def _whole(body: Any, results: Tree, first: Any, stop: Any, step: int, trips: int) -> Tree:
    """`results = body(place, results)` for `trips` places from `first`, `step` apart."""
    if trips == 1:
        return body(first, results)
    return lax.fori_loop(0, trips, lambda trip, held: body(first + trip * step, held), results)


def _skipping(body: Any, results: Tree, first: Any, stop: Any, step: int, trips: int) -> Tree:
    """The same, but not from `stop` on. Blocks within blocks make that a few decisions."""
    inner = -(-trips // _BRANCHING)

    def block(place: Array, results: Tree) -> Tree:
        def run(results: Tree) -> Tree:
            if inner == 1:
                return body(place, results)
            return _skipping(body, results, place, jnp.minimum(stop, end), step, inner)

        end = place + inner * step
        return lax.cond(place < stop, run, lambda results: results, results)

    return _whole(block, results, first, stop, inner * step, -(-trips // inner))


def _grouped(sizes: NDArray[Any], unit: int, capacity: int) -> tuple[Group, ...]:
    """The fewest groups that pad little. One of the full capacity is the same for every seed."""
    units = -(-sizes[sizes > 0] // unit)
    allowed = _TOLERATED_PADDING * units.sum()
    if len(units) * -(-capacity // unit) <= allowed:
        return (Group(capacity, len(units)),)
    # Groups end at these levels, which are 5% apart.
    levels = np.unique(np.geomspace(1, units.max(), 2 + int(20 * np.log(units.max()))).round())
    counts = np.bincount(np.searchsorted(levels, units), minlength=len(levels))
    levels, below = levels[counts > 0].astype(int), np.cumsum([0, *counts[counts > 0]])
    # For each n, the least cost of the lowest n levels, and the edges of its groups.
    best = [(below[n] * levels[n - 1], [0, n]) for n in range(len(below))]
    for _ in range(_MOST_GROUPS - 1):
        if best[-1][0] <= allowed:
            break
        best[1:] = [
            min(
                (cost + (below[n] - below[m]) * levels[n - 1], [*edges, n] if m else [0, n])
                for m, (cost, edges) in enumerate(best[:n])
            )
            for n in range(1, len(below))
        ]
    edges = best[-1][1]
    return tuple(
        Group(min(capacity, int(unit * levels[high - 1])), int(below[high] - below[low]))
        for low, high in zip(edges[-2::-1], edges[:0:-1], strict=True)
    )
