"""The padded arrays that a compiled round reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from lightyear_jax.compute.groups import Profile
from lightyear_jax.compute.mapping import ClientAxis
from lightyear_jax.compute.samples import Listing, Samples, Split
from lightyear_jax.core.tasks import Task
from lightyear_jax.data import statistics
from lightyear_jax.data.dataset import Dataset, Rows, Subset
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.splits import Assignment
from lightyear_jax.data.statistics import Scales

_EVALUATED_TOGETHER = 8  # splits that differ by fewer rows share a group
_MOST_ROWS_IN_TURN = 256  # a client that is evaluated alone pays for at most this much padding


@dataclass(frozen=True)
class ClientArrays:
    """Puts a dataset's rows on the devices. Each process reads only its own clients' rows.

    Attributes:
      capacities: the padded length of each split.
      class_weights: "balanced" for the inverse of each client's training frequencies, a weight for
        each class, or "none".
      images: how many a device evaluates at once, over all the clients that it vmaps.
      listed: whether splits list their rows of the whole dataset, instead of holding copies.
      widths: how many of a frozen body's features a training sample has, and any other.
    """

    dataset: Dataset
    assignment: Assignment
    options: DataOptions
    capacities: list[int]
    class_weights: str | tuple[float, ...]
    batch_size: int
    axis: ClientAxis
    images: int = 1
    listed: bool = False
    known: Scales = Scales()  # noqa: RUF009
    widths: tuple[int, int] = (0, 0)

    @property
    def nbytes(self) -> int:
        """On all devices together."""
        rows = self.axis.padded(len(self.assignment.train)) * np.array(self.capacities)
        features = 4 * np.array([*self.widths, self.widths[1]])
        if not self.listed:
            return int(rows @ (self.dataset.row_bytes + features))
        pool = len(self.dataset.y) * (self.dataset.row_bytes + features.sum())
        return int(4 * rows.sum() + self.axis.mesh.size * pool)

    @property
    def local(self) -> Rows:
        """[clients], true for those on this process's devices."""
        clients = len(self.assignment.train)
        local = np.zeros(self.axis.padded(clients), bool)
        for shard in self.axis.sharded.addressable_devices_indices_map(local.shape).values():
            local[shard] = True
        return local[:clients]

    @cached_property
    def statistics(self) -> tuple[Rows, Rows]:
        """Each channel's mean and deviation, over the clients' training images alone."""
        if self.known.inputs is not None:
            mean, std = self.known.inputs.astype(np.float32)
            return mean, std
        return statistics.of_channels(self.dataset, self.assignment.train, self.local, self.options)

    @cached_property
    def target_scale(self) -> Rows | None:
        """[2, targets]: the mean and deviation of the training targets of a regression."""
        if self.dataset.task is not Task.REGRESSION:
            return None
        if self.known.targets is not None:
            return self.known.targets.astype(np.float32)
        return statistics.of_targets(self.dataset.y, self.assignment.train)

    def split(self, subset: Subset) -> Split:
        """One split of every client, sharded."""
        hands, capacity = self.assignment.splits[subset], self.capacities[subset]
        (mean, std), size = self.statistics, self.per_client(self.assignment.sizes[subset])
        profile, weights = self.profile(subset), None
        chunk = self.chunk(self.axis.chunk)
        if self.axis.lockstep and profile is None:  # the clients take turns
            chunk = min(chunk, _MOST_ROWS_IN_TURN)
        if self.class_weights != "none":
            weights = self.stacked(self._class_weights, (len(self.dataset.classes),), mean.dtype)
        if self.listed:
            rows = self.stacked(hands.__getitem__, (capacity,), np.int32)
            pool = self._pool.replace(chunk=chunk, lockstep=profile is not None)
            return Listing(rows, size, weights, pool, profile)

        def rows_of(array: Rows) -> Any:
            shape = (capacity, *array.shape[1:])
            return self.stacked(lambda client: array[hands[client]], shape, array.dtype)

        def for_each(values: Rows) -> Any:
            return self.per_client(np.repeat(values[None], len(hands), 0), fill=1)

        return Samples(
            x=rows_of(self.dataset.x),
            y=rows_of(self.dataset.y),
            size=size,
            mean=self.per_client(np.tile(mean, (len(hands), 1))),
            std=for_each(std),
            target_scale=jax.tree.map(for_each, self.target_scale),
            class_weights=weights,
            chunk=chunk,
            lockstep=profile is not None,
            profile=profile,
        )

    def profile(self, subset: Subset, among: Rows | bool = True) -> Profile | None:
        """How to group, in lockstep, the clients that the flags `among` mark."""
        in_groups = self.axis.lockstep and not self._take_turns(subset)
        return self._grouped(subset, among) if in_groups else None

    def chunk(self, clients: int) -> int:
        """How many images each of `clients` evaluates at once, where they work side by side."""
        return max(1, self.images // clients)

    def shared(self, x: Rows, y: Rows, readers: int) -> Samples:
        """A set that belongs to no client, on every device. `readers` models read it at once."""
        arrays = (x, y, np.int32(len(y)), *self.statistics)
        samples = Samples(*arrays, target_scale=self.target_scale)  # type: ignore[arg-type]
        placed: Samples = jax.tree.map(
            lambda a: place(np.asarray(a), self.axis.replicated), samples
        )
        return placed.replace(chunk=self.chunk(readers), lockstep=self.axis.lockstep)

    def per_client(self, values: Rows, fill: int = 0) -> jax.Array:
        """`values`, with a row a client, padded and sharded."""
        widths = [(0, self.axis.padded(len(values)) - len(values))] + [(0, 0)] * (values.ndim - 1)
        return place(np.pad(values, widths, constant_values=fill), self.axis.sharded)

    @cached_property
    def _pool(self) -> Samples:
        return self.shared(self.dataset.x, self.dataset.y, self.axis.chunk)

    def _take_turns(self, subset: Subset) -> bool:
        """Unequal clients, one at a time, need no groups: one loop runs to each one's own size."""
        axis = self.axis
        is_alone = axis.lockstep and axis.chunk == 1 and not axis.differentiable
        has_others = len(self.assignment.train) > axis.mesh.size
        return is_alone and has_others and len(self._grouped(subset).overall) > 1

    def _grouped(self, subset: Subset, among: Rows | bool = True) -> Profile:
        sizes = np.maximum(self.assignment.sizes[subset], 1) * among
        unit = self.batch_size if subset == Subset.TRAIN else _EVALUATED_TOGETHER
        return Profile.of(sizes, self.axis.mesh.size, unit, self.capacities[subset])

    def stacked(self, of: Callable[[int], Rows], shape: tuple[int, ...], dtype: Any) -> jax.Array:
        """`of(client)` for each of this process's clients, padded to `shape` and sharded."""
        clients = len(self.assignment.train)
        length = self.axis.padded(clients)

        def shard(index: Any) -> Rows:
            members = range(length)[index[0]]
            block = np.zeros((len(members), *shape), dtype)
            for row, client in zip(block, members, strict=True):
                if client < clients:
                    values = of(client)
                    row[: len(values)] = values
            return block

        return jax.make_array_from_callback((length, *shape), self.axis.sharded, shard)

    def _class_weights(self, client: int) -> Rows:
        if self.class_weights != "balanced":
            return np.array(self.class_weights)
        labels = self.dataset.y[self.assignment.train[client]]
        if self.dataset.task is Task.MULTILABEL:  # a positive's weight; a negative's is 1
            positive, negative = labels.sum(0), (~labels).sum(0)
            return np.where(positive * negative, negative / np.maximum(positive, 1), 1)
        labels = labels[labels < len(self.dataset.classes)]
        counts = np.bincount(labels, minlength=len(self.dataset.classes))
        present = max(1, int(np.count_nonzero(counts)))
        return np.where(counts, len(labels) / present / np.maximum(counts, 1), 1)


def place(array: Rows, sharding: Sharding) -> jax.Array:
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])
