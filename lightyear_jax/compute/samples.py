"""Clients' samples on the devices, and mapping over them."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from lightyear_jax.compute.groups import Profile
from lightyear_jax.compute.mapping import ClientAxis
from lightyear_jax.compute.rows import chunk_for, map_rows
from lightyear_jax.core import keys, trees
from lightyear_jax.core.trees import Tree, along_rows

Step = Callable[[Tree, Array, Array, Array], Tree]
"""(carry, key, [batch] rows, [batch] shares) -> carry."""


class Samples(struct.PyTreeNode):
    """One client's split, padded. In a federation each field gains a leading client axis.

    Attributes:
      x: [capacity, height, width, channels] pixels in the source's type, or volumes or tokens.
      y: [capacity] labels, or masks, flags or regression targets.
      size: how many leading rows are real.
      mean, std: [channels] statistics of the training data.
      class_weights: [classes] weights in the loss, or None.
      chunk: how many rows `map` takes at once. By default it follows from the images' size.
      lockstep: loops walk the padding too, so that their length is known in advance.
      profile: for a stack in lockstep, how to group its clients.
      target_scale: for regression, the [2, targets] mean and deviation of the training targets.
      features: [capacity, width], what a frozen body makes of `x`, or None. `replace` drops them
        with the pixels that they came from.
      head_model: the model that goes on from those.

    >>> samples = Samples(jnp.zeros((3, 1)), jnp.zeros(3), jnp.array(2), 0.0, 1.0)
    >>> int(samples.total(jnp.array([1, 2, 90])))
    3
    """

    x: Array
    y: Array
    size: Array
    mean: Array
    std: Array
    class_weights: Array | None = None
    chunk: int | None = struct.field(pytree_node=False, default=None)
    lockstep: bool = struct.field(pytree_node=False, default=False)
    profile: Profile | None = struct.field(pytree_node=False, default=None)
    target_scale: Array | None = None
    features: Array | None = None
    head_model: Any = struct.field(pytree_node=False, default=None)

    @property
    def walked(self) -> Array | int:
        """How many rows a loop must visit."""
        return self.capacity if self.lockstep else self.size

    @property
    def capacity(self) -> int:
        return self.x.shape[jnp.ndim(self.size)]

    @property
    def real(self) -> Array:
        """[capacity], true for the rows that are not padding."""
        return jnp.arange(self.capacity) < self.size

    def standardised(self, pixels: Array) -> Array:
        """A batch as a model takes it: float32 images, or [batch, length] tokens as they are."""
        if pixels.ndim == 2:
            return pixels
        mean, std = (jnp.expand_dims(a, range(pixels.ndim - 1)) for a in (self.mean, self.std))
        return (pixels.astype(jnp.float32) - mean) * (1 / std)

    def targets(self, y: Array) -> Array:
        """Labels as a loss takes them: int32 classes, flags, or standardised regression targets."""
        if self.target_scale is not None:
            return (y - self.target_scale[:1]) / self.target_scale[1:]
        return y if y.ndim == 2 else y.astype(jnp.int32)

    def in_own_units(self, values: Array) -> Array:
        """Undo `targets`, for regression targets or a model's outputs."""
        if self.target_scale is None:
            return values
        return values * self.target_scale[1:] + self.target_scale[:1]

    def batch(self, rows: Array | slice) -> tuple[Array, Array]:
        """Standardised images and their `targets`."""
        return self.standardised(self.x[rows]), self.targets(self.y[rows])

    def columns(self, rows: Any = slice(None)) -> dict[str, Any]:
        """Some rows of the fields that have one for each sample, as arguments of `replace`."""
        return dict(trees.take({"x": self.x, "y": self.y, "features": self.features}, rows))

    def as_features(self) -> "Samples":
        """As `head_model` takes them: the features are the channels of one pixel."""
        assert self.features is not None
        zero = jnp.zeros_like(self.mean[..., :1])
        return self.replace(x=self.features[..., None, None, :], mean=zero, std=1 + zero)

    def map(self, fn: Callable[[Array, Array], Tree]) -> Tree:
        """`fn(images, labels)` over the real rows, in batches: results of [capacity, ...]."""

        def on_batch(rows: tuple[Array, Array]) -> Tree:
            return fn(self.standardised(rows[0]), self.targets(rows[1]))

        chunk = self.chunk or chunk_for(self.x.shape[1:])
        return map_rows(on_batch, (self.x, self.y), self.walked, chunk)

    def fold(self, step: Step, carry: Tree, key: Array, size: int, one_batch: bool = False) -> Tree:
        """`step` over one shuffled pass of the real samples, in batches of `size`.

        A partial batch is filled with the client's own images, so that BatchNorm sees only real
        ones. A row's share is its weight in the batch's mean: zero for the fillers.
        """
        order = self._order(key)

        def body(index: Array, carry: Tree) -> Tree:
            stepped = step(carry, *self._batch_at(key, order, index, size))
            is_real = index * size < self.size
            return trees.where(is_real, stepped, carry) if self.lockstep or one_batch else stepped

        return lax.fori_loop(0, 1 if one_batch else -(-self.walked // size), body, carry)

    def fold_steps(
        self, step: Step, carry: Tree, key: Array, size: int, count: Array, most: int
    ) -> Tree:
        """The first `count` batches, of `most` at most, that passes of `fold` would take."""

        def body(index: Array, both: Tree) -> Tree:
            epoch, place = jnp.divmod(index, jnp.maximum(-(-self.size // size), 1))
            own, (carry, order) = jax.random.fold_in(key, epoch), both
            order = lax.cond(place == 0, self._order, lambda _: order, own)
            stepped = step(carry, *self._batch_at(own, order, place, size))
            return trees.where(index < count, stepped, carry) if self.lockstep else stepped, order

        first = (carry, jnp.arange(self.capacity))
        return lax.fori_loop(0, most if self.lockstep else count, body, first)[0]

    def _order(self, key: Array) -> Array:
        return keys.shuffled(keys.derive(key, "order"), self.size, self.capacity)

    def _batch_at(self, key: Array, order: Array, index: Array, size: int) -> tuple[Array, ...]:
        """A step's key, rows and shares."""
        places = index * size + jnp.arange(size)
        rows, is_real = order[places % jnp.maximum(self.size, 1)], places[0] < self.size
        # A batch of padding is dropped, but a zero gradient's norm would give `grad` a NaN.
        share = trees.normalised(((places < self.size) | ~is_real).astype(jnp.float32))
        return keys.derive(key, "step", index), rows, share

    def total(self, values: Array) -> Array:
        """The sum of [capacity, ...] `values` over the real rows."""
        return jnp.where(along_rows(self.real, values), values, 0).sum(0)

    def followed_by(self, other: "Samples") -> "Samples":
        """The real rows of both, and then all the padding."""

        def joined(first: Array, second: Array) -> Array:
            both = jnp.concatenate([first, second])
            return lax.dynamic_update_slice_in_dim(both, second, self.size, 0)

        columns = jax.tree.map(joined, self.columns(), other.columns())
        return self.replace(**columns, size=self.size + other.size)

    def head(self, count: int) -> "Samples":
        """The first `count` rows at most."""
        return self.replace(**self.columns(slice(count)), size=jnp.minimum(self.size, count))

    def drawn(self, key: Array, count: int) -> "Samples":
        """At most `count` of the real rows, at random."""
        rows = keys.shuffled(key, self.size, self.capacity)[:count]
        return self.replace(**self.columns(rows)).head(count)


def _without_stale_features(samples: Samples, **changes: Any) -> Samples:
    stale: dict[str, Any] = {"features": None} if changes.keys() & {"x", "mean", "std"} else {}
    return dataclasses.replace(samples, **(stale | changes))


# Flax would overwrite a method of the class's own.
Samples.replace = _without_stale_features  # type: ignore[assignment, method-assign]


class Listing(struct.PyTreeNode):
    """A stack of splits that lists its rows of one pool, where copies would take too much memory.

    Attributes:
      rows: [clients, capacity] indices into the pool.
      pool: every image, on every device.
    """

    rows: Array
    size: Array
    class_weights: Array | None
    pool: Samples | None
    profile: Profile | None = struct.field(pytree_node=False, default=None)

    def opened(self, pool: Samples) -> Samples:
        """One client's samples."""
        own = {"size": self.size, "class_weights": self.class_weights}
        return pool.replace(**pool.columns(self.rows), **own)


Split = Samples | Listing


def of_clients(split: Split, ids: Array | slice) -> Split:
    """The stack of some clients."""
    if isinstance(split, Samples):
        return trees.take(split, ids)  # type: ignore[no-any-return]
    return trees.take(split.replace(pool=None), ids).replace(pool=split.pool)  # type: ignore[no-any-return]


def map_clients(
    axis: ClientAxis,
    fn: Callable[..., Tree],
    split: Split,
    *stacks: Tree,
    shared: tuple[Tree, ...] = (),
    blocks: tuple[Tree, ...] = (),
    only: tuple[Array, Profile | None] | None = None,
) -> Tree:
    """As `axis.map`, with each client's samples as the first argument, at a cost that follows them.

    `only` has [clients] flags of those whose results are wanted, and their profile.
    """
    pool = split.pool if isinstance(split, Listing) else None
    split = split.replace(pool=None) if pool else split
    wanted, profile = only or (jnp.ones(len(split.size), bool), split.profile)

    def of_client(capacity: int | None, own: Split, *rest: Tree) -> Tree:
        samples = own.opened(rest[-1]) if isinstance(own, Listing) else own
        return fn(samples.head(capacity) if capacity else samples, *rest[:-1])

    def if_wanted(wanted: Array, *rest: Tree) -> Tree:
        work = partial(of_client, None, *rest)
        return lax.cond(wanted, work, lambda: trees.zeros_like(jax.eval_shape(work)))

    common = {"shared": (*shared, pool), "blocks": blocks}
    if profile:
        sizes = jnp.where(wanted, jnp.maximum(split.size, 1), 0)
        return axis.map_groups(of_client, profile, sizes, split, *stacks, **common)
    if only:
        return axis.map(if_wanted, wanted, split, *stacks, **common)
    return axis.map(partial(of_client, None), split, *stacks, **common)
