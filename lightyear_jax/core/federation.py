"""Everything that a run knows about its clients, as one pytree."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import struct
from jax import Array

from lightyear_jax.core.mapping import ClientAxis
from lightyear_jax.core.rows import chunk_for, map_rows
from lightyear_jax.core.trees import Tree, along_rows


class Samples(struct.PyTreeNode):
    """One client's split, padded. In a federation each field gains a leading client axis.

    Attributes:
      x: [capacity, height, width, channels] pixels, in the source's own type.
      y: [capacity] labels, or [capacity, height, width] masks.
      size: how many leading rows are real.
      mean, std: [channels] statistics of the training data.
      class_weights: [classes] weights in the loss, or None.
      chunk: how many rows `map` takes at once. By default it follows from the images' size.
    """

    x: Array
    y: Array
    size: Array
    mean: Array
    std: Array
    class_weights: Array | None = None
    chunk: int | None = struct.field(pytree_node=False, default=None)

    @property
    def capacity(self) -> int:
        return self.x.shape[-4]

    @property
    def real(self) -> Array:
        """[capacity], true for the rows that are not padding."""
        return jnp.arange(self.capacity) < self.size

    def standardised(self, pixels: Array) -> Array:
        """[batch, height, width, channels] float32 images, as a model takes them."""
        mean, std = self.mean[None, None, None], self.std[None, None, None]
        return (pixels.astype(jnp.float32) - mean) * (1 / std)

    def batch(self, rows: Array | slice) -> tuple[Array, Array]:
        """Standardised images and int32 labels."""
        return self.standardised(self.x[rows]), self.y[rows].astype(jnp.int32)

    def map(self, fn: Callable[[Array, Array], Tree]) -> Tree:
        """`fn(images, labels)` over the real rows, in batches: results of [capacity, ...]."""

        def on_batch(rows: tuple[Array, Array]) -> Tree:
            return fn(self.standardised(rows[0]), rows[1].astype(jnp.int32))

        chunk = self.chunk or chunk_for(self.x.shape[1:])
        return map_rows(on_batch, (self.x, self.y), self.size, chunk)

    def total(self, values: Array) -> Array:
        """The sum of [capacity, ...] `values` over the real rows."""
        return jnp.where(along_rows(self.real, values), values, 0).sum(0)

    def head(self, count: int) -> "Samples":
        """The first `count` rows at most."""
        return self.replace(x=self.x[:count], y=self.y[:count], size=jnp.minimum(self.size, count))


class Graph(struct.PyTreeNode):
    """Whom each client hears from: [graphs, clients, degree] ids, and a mask of the real ones."""

    neighbours: Array
    mask: Array

    def at(self, round: Array) -> tuple[Array, Array]:
        index = round % len(self.neighbours)
        return self.neighbours[index], self.mask[index]


class Federation(struct.PyTreeNode):
    """The clients' data, their graph and who attacks.

    The client axis is padded to divide among the devices. The extra rows have no data and no edges.

    Attributes:
      train, validation, test: each client's own splits.
      shared_validation: the server's validation set, for methods that use one.
      global_test: the source's test set, if it has one.
      graph: None for methods with a server.
      attackers: [clients] flags.
      rounds: the planned length of the run, which some schedules read.
      pretrained: weights that replace part of the initial model, or None.
      clients: how many clients are real.
    """

    train: Samples
    validation: Samples
    test: Samples
    shared_validation: Samples | None
    global_test: Samples | None
    graph: Graph | None
    attackers: Array
    rounds: Array
    pretrained: Tree
    clients: int = struct.field(pytree_node=False)
    axis: ClientAxis = struct.field(pytree_node=False)

    @property
    def ids(self) -> Array:
        return jnp.arange(self.axis.padded(self.clients))

    @property
    def honest(self) -> Array:
        return (self.ids < self.clients) & ~self.attackers
