"""What neighbours sent: read one model at a time on a CPU, and all at once in lockstep."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.compute.hoisting import Hoisted
from lightyear_jax.compute.mapping import ClientAxis, Visit
from lightyear_jax.compute.samples import Samples, map_clients
from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree

Scorers = Callable[[Samples, Tree], Callable[[Tree], Tree]]
"""(a client's samples, its row of a stack) -> its function of what one neighbour sent."""

_GATHER_OVER_PRODUCT = 32  # gathering one model costs about as much as this many rows of a product


class Links(NamedTuple):
    """A round's graph, as [clients, degree] arrays with a slot for each neighbour.

    Attributes:
      neighbours: the senders' ids.
      offered, sent, heard: flags of the messages that could be asked for, that left their sender,
        and that arrived.
    """

    neighbours: Array
    offered: Array
    sent: Array
    heard: Array


@dataclass(frozen=True)
class Exchange:
    """A round's messages on its graph. Arrays of [clients, degree] have a slot a neighbour.

    Attributes:
      sent: a stack of float trees, one from each client.
      neighbours, mask: [clients, degree] ids, and which slots are real.
      senders: how many of the stack's rows are no padding, if that is known.
    """

    axis: ClientAxis
    sent: Tree
    neighbours: Array
    mask: Array
    senders: int | None = field(default=None, kw_only=True)

    @staticmethod
    def on(
        axis: ClientAxis, sent: Tree, neighbours: Array, mask: Array, senders: int | None = None
    ) -> "Exchange":
        if axis.gathers:  # once, and outside any loop
            sent = lax.with_sharding_constraint(sent, axis.replicated)
        kind = _BatchedExchange if axis.lockstep else Exchange
        return kind(axis, sent, neighbours, mask, senders=senders)

    def among(self, slots: Array) -> "Exchange":
        """With nothing in the other slots."""
        return replace(self, mask=self.mask & slots)

    def scores(self, scorer: Scorers, samples: Samples, own: Tree, among: Array) -> Tree:
        """[clients, degree]: each client's score of sent[j] in the slots `among`, else NaN.

        A score that is a tree of numbers gives a tree of such arrays.
        """

        def score(own: Tree, theirs: Tree) -> Tree:
            return _as_scores(scorer(*own)(theirs))

        own = (samples, own)
        # Every device's block is visited apart, and would repeat what a scorer does beforehand.
        rows = jax.eval_shape(partial(trees.take, index=0), (own, self.sent))
        room = trees.nbytes(rows[1]) if self.axis.blocks > 1 else 0
        hoisted = Hoisted(score, *rows, most_bytes=room)
        prepared = self.axis.map(hoisted.prepare, own)

        def visitor(own: Tree) -> Visit:
            return lambda row, slot, theirs: jax.tree.map(
                lambda row, one: row.at[slot].set(one), row, hoisted.finish(*own, theirs)
            )

        blank = jnp.full(self.mask.shape[1], jnp.nan, jnp.float32)
        return self.axis.fold_neighbours(
            lambda _: jax.tree.map(lambda _: blank, hoisted.shapes),
            visitor,
            (prepared, own),
            self.sent,
            self.neighbours,
            among,
            costly=True,
        )

    def add(self, base: Tree, weights: Tree, base_weight: Array | None = None) -> Tree:
        """base_weight_i · base_i + Σ_j w_ij sent_j. A neighbour of weight zero is never read.

        `weights` is [clients, degree], or a tree with such an array for each tensor.
        """

        def start(own: Tree) -> Tree:
            return own[0] if base_weight is None else trees.scale(own[0], own[2])

        def visitor(own: Tree) -> Visit:
            return lambda total, slot, theirs: jax.tree.map(
                lambda w, total, theirs: trees.add(total, theirs, w[slot]), own[1], total, theirs
            )

        own = (base, weights, base_weight)
        active = self.mask & (jnp.stack(jax.tree.leaves(weights)) != 0).any(0)
        return self.axis.fold_neighbours(start, visitor, own, self.sent, self.neighbours, active)

    def mix(self, base: Tree, weights: Array) -> Tree:
        """base_i + Σ_j w_ij (sent_j − base_i)."""
        return self.add(base, weights, 1 - jnp.where(self.mask, weights, 0).sum(1))


class _BatchedExchange(Exchange):
    def scores(self, scorer: Scorers, samples: Samples, own: Tree, among: Array) -> Tree:
        """On a dense graph all clients score one sender at a time, which is one large batch."""
        axis, clients, degree = self.axis, self.senders or len(self.mask), self.mask.shape[1]

        def of_client(samples: Samples, own: Tree, ids: Array, block: Tree) -> Tree:
            score = scorer(samples, own)
            if 2 * degree >= clients:
                everyone = jnp.arange(clients)
                return trees.take(lax.map(lambda j: score(axis.broadcast(block, j)), everyone), ids)
            return lax.map(lambda j: score(axis.fetch(trees.take, block, j)), ids)

        scores = map_clients(axis, of_client, samples, own, self.neighbours, blocks=(self.sent,))
        return jax.tree.map(lambda one: jnp.where(among, one, jnp.nan), _as_scores(scores))

    def add(self, base: Tree, weights: Tree, base_weight: Array | None = None) -> Tree:
        clients, degree = self.mask.shape
        added = _by_product if clients <= _GATHER_OVER_PRODUCT * degree else _by_gathers

        def take_in(total: Tree, block: Tree, first: Array, ids: Array, weights: Tree) -> Tree:
            rows = (ids - first).clip(0, len(ids) - 1)
            here = rows == ids - first
            return jax.tree.map(
                lambda w, a, b: added(a, b, rows, jnp.where(here, w, 0)),
                weights,
                total,
                block,
            )

        if base_weight is not None:
            base = jax.tree.map(lambda leaf: trees.along_rows(base_weight, leaf) * leaf, base)
        weights = jax.tree.map(lambda w: jnp.where(self.mask, w, 0).astype(jnp.float32), weights)
        return self.axis.fold_blocks(take_in, base, self.sent, self.neighbours, weights)


@dataclass(frozen=True)
class TailoredExchange(Exchange):
    """In its `forged` slots, client i hears tailored_i. That is one more model a client.

    Attributes:
      plain: the exchange in the other slots.
    """

    plain: Exchange
    tailored: Tree
    forged: Array

    @classmethod
    def over(cls, exchange: Exchange, tailored: Tree, forged: Array) -> "TailoredExchange":
        whole = (exchange.axis, exchange.sent, exchange.neighbours, exchange.mask)
        return cls(*whole, exchange.among(~forged), tailored, forged & exchange.mask)

    def scores(self, scorer: Scorers, samples: Samples, own: Tree, among: Array) -> Tree:
        def score(samples: Samples, own: Tree, theirs: Tree) -> Tree:
            return _as_scores(scorer(samples, own)(theirs))

        asked = among & self.forged
        only = (asked.any(1), samples.profile)
        once = map_clients(self.axis, score, samples, own, self.tailored, only=only)
        others = self.plain.scores(scorer, samples, own, among & ~self.forged)
        return jax.tree.map(lambda a, b: jnp.where(asked, a[:, None], b), once, others)

    def add(self, base: Tree, weights: Tree, base_weight: Array | None = None) -> Tree:
        def added(weights: Array, total: Tree, tailored: Tree) -> Tree:
            weight = jnp.where(self.forged, weights, 0).sum(1).astype(jnp.float32)
            return trees.where(weight != 0, jax.vmap(trees.add)(total, tailored, weight), total)

        total = self.plain.add(base, weights, base_weight)
        return jax.tree.map(added, weights, total, self.tailored)


def _as_scores(found: Tree) -> Tree:
    return jax.tree.map(lambda one: jnp.asarray(one, jnp.float32), found)


def _by_product(total: Tree, block: Tree, rows: Array, weights: Array) -> Tree:
    """total_i + Σ_k weights[i, k] · block[rows[i, k]], where 0 · NaN is 0."""
    size = len(rows)
    matrix = jnp.zeros((size, size), weights.dtype).at[jnp.arange(size)[:, None], rows].add(weights)

    def added(total: Array, sent: Array) -> Array:
        is_broken = ~jnp.isfinite(sent).reshape(size, -1).all(1)
        hears_broken = ((matrix != 0) & is_broken[None]).any(1)
        sound = jnp.where(jnp.isfinite(sent), sent, 0)
        total += jnp.tensordot(matrix, sound, 1, precision="highest")
        return jnp.where(trees.along_rows(hears_broken, total), jnp.nan, total)

    return jax.tree.map(added, total, block)


def _by_gathers(total: Tree, block: Tree, rows: Array, weights: Array) -> Tree:
    """The same sum, a slot at a time."""

    def with_slot(slot: Array, total: Tree) -> Tree:
        def added(total: Array, sent: Array) -> Array:
            weight = trees.along_rows(weights[:, slot], total)
            return total + jnp.where(weight != 0, weight * sent[rows[:, slot]], 0)

        return jax.tree.map(added, total, block)

    return lax.fori_loop(0, rows.shape[1], with_slot, total, unroll=8)
