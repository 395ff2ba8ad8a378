"""Gathering several clients' samples in one place, as kernel methods do."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from lightyear_jax.compute import jaxprs
from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import keys, trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.data.dataset import Rows
from lightyear_jax.methods.rounds.needs import Facts
from lightyear_jax.methods.rounds.round import Round
from lightyear_jax.models.adapter import Model

MOST_SIDES = 6  # each is compiled
LEAST_SIDE = 128  # a smaller kernel costs less to pad than to compile
WASTE = 1.2
_GRAPHS_READ = 8  # of a dynamic topology, whose later ones are drawn alike


class _Members(NamedTuple):
    """[members] facts about the clients whose samples enter one pool.

    Attributes:
      counts: how many samples each brings to the round; none for an empty slot.
      foreign: whether its samples cross a link.
    """

    ids: Array
    counts: Array
    foreign: Array
    attacks: Array


class Pooled(struct.PyTreeNode):
    """One pool, as [parts, N] rows.

    Attributes:
      senders: the member that each row came from, or -1 for padding.
      foreign: [members], false for the receiver itself.
      like: a client's samples, but with the pool's features.

    >>> rows = jnp.arange(6).reshape(2, 3)
    >>> pooled = Pooled(rows, rows, 0 * rows, None, prepare=lambda x, y, senders: (x, y))
    >>> pooled.scan(lambda total, x, y, senders: (total + x.sum(), None), 0)[0].tolist()
    15
    """

    pixels: Array
    labels: Array
    senders: Array
    foreign: Array
    prepare: Callable[..., tuple[Array, Array]] = struct.field(pytree_node=False)
    like: Samples | None = None

    def past_body(self, model: Model) -> tuple[Model, "Pooled"]:
        """As `Model.past_body`. A poison that changes the pixels leaves no features."""
        assert self.like is not None
        head, inputs = model.past_body(self.like)

        def prepare(both: Tree, y: Array, senders: Array) -> tuple[Array, Array]:
            return both[1], self.prepare(both[0], y, senders)[1]

        if head is model:
            return model, self
        return head, self.replace(pixels=(self.pixels, inputs.x), prepare=prepare)

    def scan(self, fn: Callable[..., tuple[Tree, Tree]], carry: Tree) -> tuple[Tree, Tree]:
        """`lax.scan` of `fn(carry, x, y, senders)` over the parts. Attackers' rows are poisoned."""

        def on_part(carry: Tree, part: Tree) -> tuple[Tree, Tree]:
            return fn(carry, *self.prepare(*part), part[2])

        return lax.scan(on_part, carry, (self.pixels, self.labels, self.senders))


class Pooling(NamedTuple):
    """The fixed shapes of a run's pools, for `round.pool`. Work on one costs its side squared.

    Attributes:
      parts, subsample: a round takes one in `subsample` of a client's samples, in so many parts.
      most: the most rows that one client brings to a part.
      sides: the numbers of rows to which a part may be padded, from the least.
      busy_devices: with more, the others would wait for the device of the largest pool.

    >>> Pooling(parts=1, subsample=4, most=3, sides=(8,), busy_devices=1).used(10)
    3
    """

    parts: int
    subsample: int
    most: int
    sides: tuple[int, ...]
    busy_devices: int

    @classmethod
    def of(cls, facts: Facts, members: int, parts: int = 1, subsample: int = 1) -> "Pooling":
        """For pools of at most `members` clients."""
        rows = -(-facts.train_sizes // (subsample * parts))
        largest = np.sort(rows)[::-1][:members].tolist()
        # Rounded up, so that partitions of about one size share their compiled round.
        side = min(-(-sum(largest) // 8) * 8, len(largest) * largest[0])
        if facts.graph is None:
            return cls(parts, subsample, largest[0], (side,), 1)
        neighbours, mask = (table[:_GRAPHS_READ] for table in facts.graph)
        real = rows + (rows[neighbours] * mask).sum(2)
        costs = real.astype(float) ** 2
        busy = round(float(costs.sum() / costs.max(1).sum()))
        return cls(parts, subsample, largest[0], (*shorter_sides(real, side), side), busy)

    def used(self, sizes: Array) -> Array:
        """How many of their `sizes` samples clients bring to a round."""
        return -(-sizes // self.subsample)

    def on_server(self, round: Round, fn: Callable[[Pooled], Tree], heard: Array) -> Tree:
        train, everyone = trees.take(round.federation.train, round.ids), jnp.ones_like(heard)
        counts = self.used(train.size) * heard
        members = _Members(jnp.arange(len(heard)), counts, everyone, round.attackers)
        rows = self._gathered(_shuffled(round, train), members, operator.call)
        return fn(_pooled(round, rows, members, trees.take(train, 0)))

    def on_peers(
        self, round: Round, fn: Callable[..., Tree], neighbours: Array, heard: Array, *stacks: Tree
    ) -> Tree:
        axis, train = round.federation.axis, round.federation.train
        ids = jnp.column_stack([round.ids, neighbours])
        present = jnp.pad(heard, [(0, 0), (1, 0)], constant_values=True)
        foreign = trees.repeat(jnp.arange(ids.shape[1]) > 0, len(ids))
        counts = jnp.where(present, self.used(train.size)[ids], 0)

        def of_peer(rows: Tree, members: _Members, like: Samples, *own: Tree) -> Tree:
            def on_side(side: int) -> Tree:
                cut = jax.tree.map(lambda part: part[:, :side], rows)
                return fn(_pooled(round, cut, members, like), *own)

            if axis.chunk > 1 or axis.lockstep:  # under `vmap` every side would run
                return on_side(self.sides[-1])
            choice = jnp.sum(jnp.array(self.sides[:-1], int) < (rows[2] >= 0).sum(1).max())
            return lax.switch(choice, [partial(on_side, side) for side in self.sides])

        return axis.map_fetching(
            lambda pool, members, *_: self._gathered(pool, members, axis.fetch),
            of_peer,
            _shuffled(round, train),
            _Members(ids, counts, foreign, round.attackers[ids]),
            train.replace(x=None, y=None),
            *stacks,
        )

    def _gathered(self, pool: Tree, members: _Members, fetch: Callable[..., Tree]) -> Tree:
        """[parts, N] pixels, labels and senders. `fetch` applies `_read` where the rows lie."""

        def rows_of(part: Array) -> tuple[Array, Array, Array]:
            places = part + self.parts * jnp.arange(self.most)
            used = (places[None] < members.counts[:, None]).ravel()
            first = jnp.argsort(~used)[: self.sides[-1]]
            return first // self.most, places[first % self.most], used[first]

        senders, places, used = jax.vmap(rows_of)(jnp.arange(self.parts))
        pixels, y = fetch(_read, pool, members.ids[senders], places)
        return pixels, y.astype(jnp.int32), jnp.where(used, senders, -1)


def shorter_sides(needs: Rows, longest: int) -> tuple[int, ...]:
    """Sides below `longest`, for pools of `needs` samples, each padded to the next side up.

    The side that saves most is added, for as long as the padded pools cost over `WASTE` times the
    real ones.
    """
    sizes = np.clip(-(-needs // 8) * 8, LEAST_SIDE, longest)
    sizes, counts = np.unique(sizes, return_counts=True)

    def cost(sides: list[int]) -> float:
        ladder = np.sort([*sides, longest]).astype(float)
        return float(counts @ ladder[np.searchsorted(ladder, sizes)] ** 2)

    chosen: list[int] = []
    least = cost(sizes.tolist())
    while cost(chosen) > WASTE * least and len(chosen) + 1 < MOST_SIDES:
        chosen.append(min(sizes.tolist(), key=lambda side: cost([*chosen, side])))
    return tuple(sorted(chosen))


def _shuffled(round: Round, train: Any) -> tuple[Samples, Array]:
    """The clients' samples, with the [clients, capacity] order in which this round uses them."""
    shuffle = partial(keys.shuffled, capacity=train.capacity)
    return train, round.federation.axis.map(shuffle, round.keys("samples"), train.size)


def _read(pool: tuple[Samples, Array], clients: Array, places: Array) -> tuple[Tree, Array]:
    train, orders = pool
    rows = orders[clients, jnp.minimum(places, train.capacity - 1)]
    found = train.columns((clients, rows))
    return (found["x"], found["features"]), found["y"]


def _pooled(round: Round, rows: Tree, members: _Members, like: Samples) -> Pooled:
    poison = partial(round.pipeline.attack.poison, classes=round.trainer.model.classes)

    def prepare(pixels: Array, y: Array, senders: Array) -> Tree:
        x = like.standardised(pixels)
        return trees.where((members.foreign & members.attacks)[senders], poison(x, y), (x, y))

    (pixels, features), labels, senders = rows
    if features is not None:
        program = jaxprs.trace(poison, like.standardised(pixels[0]), labels[0]).jaxpr
        features = features if program.outvars[0] is program.invars[0] else None
    return Pooled(
        pixels, labels, senders, members.foreign, prepare, like.replace(features=features)
    )
