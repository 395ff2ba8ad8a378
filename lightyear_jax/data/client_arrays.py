"""The padded arrays that a compiled round reads."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from lightyear_jax.core.errors import InputError
from lightyear_jax.core.federation import Samples
from lightyear_jax.core.mapping import ClientAxis
from lightyear_jax.data.dataset import Dataset, Role, Rows
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.pixels import full_scale
from lightyear_jax.data.splits import Assignment

_STATISTICS_BYTES = 2**26


@dataclass(frozen=True)
class ClientArrays:
    """Puts a dataset's rows on the devices. Each process reads only its own clients' rows.

    Attributes:
      capacities: the padded length of each split.
      class_weights: "balanced" for the inverse of each client's training frequencies, a weight for
        each class, or "none".
      chunk: how many rows the model evaluates at once.
    """

    dataset: Dataset
    assignment: Assignment
    options: DataOptions
    capacities: list[int]
    class_weights: str | tuple[float, ...]
    chunk: int
    axis: ClientAxis

    @property
    def nbytes(self) -> int:
        clients = self.axis.padded(len(self.assignment.train))
        return clients * sum(self.capacities) * self.dataset.row_bytes

    @cached_property
    def statistics(self) -> tuple[Rows, Rows]:
        """Each channel's mean and deviation, over the clients' training images alone."""
        x = self.dataset.x
        rows = np.unique(np.concatenate(self.assignment.train))
        rows = rows[:: math.ceil(len(rows) * x[0].nbytes / _STATISTICS_BYTES)]
        blocks = np.array_split(rows, math.ceil(len(rows) * x[0].size / 2**20))
        sums = np.zeros((2, x.shape[3]))
        origin = x[rows[0]].mean(axis=(0, 1), dtype=np.float64)  # keeps the squares small
        for block in blocks:
            values = x[block].reshape(-1, x.shape[3]) - origin
            sums += values.sum(axis=0), np.einsum("pc,pc->c", values, values)
        mean, square = sums / (len(rows) * x.shape[1] * x.shape[2])
        std = np.sqrt(np.maximum(square - mean**2, 0))
        return self._chosen("mean", origin + mean), self._chosen("std", np.where(std > 0, std, 1))

    def split(self, role: Role) -> Samples:
        """One split of every client, sharded."""
        hands, capacity = self.assignment.splits[role], self.capacities[role]
        mean, std = self.statistics

        def rows_of(array: Rows) -> Any:
            return self._stacked(lambda c: array[hands[c]], (capacity, *array.shape[1:]), array)

        weights = None
        if self.class_weights != "none":
            weights = self._stacked(self._class_weights, (len(self.dataset.classes),), mean)
        return Samples(
            x=rows_of(self.dataset.x),
            y=rows_of(self.dataset.y),
            size=self.per_client(np.array([len(hand) for hand in hands], np.int32)),
            mean=self.per_client(np.tile(mean, (len(hands), 1))),
            std=self.per_client(np.tile(std, (len(hands), 1)), fill=1),
            class_weights=weights,
            chunk=self.chunk,
        )

    def shared(self, x: Rows, y: Rows) -> Samples:
        """A set that belongs to no client, on every device."""
        arrays = (x, y, np.int32(len(y)), *self.statistics)
        placed: list[Any] = [place(np.asarray(array), self.axis.replicated) for array in arrays]
        return Samples(*placed).replace(chunk=self.chunk)

    def per_client(self, values: Rows, fill: int = 0) -> jax.Array:
        """`values`, with a row a client, padded and sharded."""
        widths = [(0, self.axis.padded(len(values)) - len(values))] + [(0, 0)] * (values.ndim - 1)
        return place(np.pad(values, widths, constant_values=fill), self.axis.sharded)

    def _stacked(self, of: Callable[[int], Rows], shape: tuple[int, ...], like: Rows) -> jax.Array:
        clients = len(self.assignment.train)
        length = self.axis.padded(clients)

        def shard(index: Any) -> Rows:
            members = range(length)[index[0]]
            block = np.zeros((len(members), *shape), like.dtype)
            for row, client in zip(block, members, strict=True):
                if client < clients:
                    values = of(client)
                    row[: len(values)] = values
            return block

        return jax.make_array_from_callback((length, *shape), self.axis.sharded, shard)

    def _class_weights(self, client: int) -> Rows:
        if self.class_weights != "balanced":
            return np.array(self.class_weights)
        labels = self.dataset.y[self.assignment.train[client]].ravel()
        counts = np.bincount(labels, minlength=len(self.dataset.classes))
        return np.where(counts, len(labels) / np.count_nonzero(counts) / np.maximum(counts, 1), 1)

    def _chosen(self, key: str, measured: Rows) -> Rows:
        given = getattr(self.options, key)
        if given is None:
            return measured.astype(np.float32)
        if np.size(given) not in (1, len(measured)):
            raise InputError(f"data.{key} needs one number, or {len(measured)}: one a channel.")
        scaled = np.multiply(given, full_scale(self.dataset.x.dtype))
        return np.broadcast_to(scaled, measured.shape).astype(np.float32)


def place(array: Rows, sharding: Sharding) -> jax.Array:
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])
