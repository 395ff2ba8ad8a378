"""DisPFL (Dai et al., 2022): personal sparse models."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lightyear_jax.compute.coding import largest, sparse_bits
from lightyear_jax.compute.mapping import ClientAxis
from lightyear_jax.core import keys, trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.traffic import payload
from lightyear_jax.methods import Client, PeerRule, option
from lightyear_jax.methods.parts.gossip import bits_option, in_bits
from lightyear_jax.methods.rounds.gathering import Gathering
from lightyear_jax.methods.rounds.rule import RunFacts


class DisPfl(PeerRule):
    """Train under a personal mask, prune and regrow it, then take w_i = m_i ⊙ Σ w_j / Σ m_j."""

    train_defaults: ClassVar[Mapping[str, Any]] = {
        "optimizer": "sgd",
        "lr": 0.1,
        "lr_decay": 0.998,
        "batch_size": 10,
        "weight_decay": 5e-4,
    }
    uses_total_rounds = True
    selective = False

    bits: int | None = bits_option()
    density: float = option(0.5, "share of the weights that a mask keeps", traced=False, gt=0, le=1)
    prune: float = option(
        0.5, "share of a mask that moves in round 0; then by a cosine", ge=0, le=1
    )

    def resolve(self, facts: RunFacts) -> Self:
        facts.pipeline.refuse_tailoring(
            "dispfl reads each message under its sender's mask. Choose another attack or method."
        )
        return self

    def new_memory(self, key: Array, model: Variables) -> Tree:
        def draw(key: Array, leaf: Array, kept: int) -> Array:
            return largest(jax.random.uniform(key, leaf.shape), jnp.ones(leaf.shape, bool), kept)

        params = trees.floats(model["params"])
        return trees.map_random(draw, key, params, erk_counts(params, self.density))

    def train(self, client: Client) -> Client:
        def with_params(params: Tree) -> Variables:
            return dict(trees.merge({"params": params}, client.model))

        mask = client.memory
        client = client.replace(model=with_params(_masked(client.params, mask)))
        client = client.fit(transform=lambda grads: _masked(grads, mask))
        share = self.prune / 2 * (1 + jnp.cos(jnp.pi * client.round / client.rounds))

        def move(mask: Array, weights: Array, gradient: Array) -> Array:
            count = jnp.ceil(share * mask.sum()).astype(int) * ~mask.all()
            kept = largest(jnp.abs(weights), mask, mask.sum() - count)
            return kept | largest(jnp.abs(gradient), ~kept, count)

        key = keys.derive(client.key, "regrow")
        batch = client.samples.drawn(key, client.trainer.options.batch_size)
        moved = jax.tree.map(
            move, mask, client.params, client.trainer.gradient(client.model, batch)
        )
        return client.replace(
            model=with_params(_masked(_masked(client.params, mask), moved)), memory=moved
        )

    def combine(self, gathering: Gathering) -> tuple[Tree, Array, Array]:
        peers, exchange = gathering.peers, gathering.exchange

        def with_counts(variables: Tree) -> Tree:
            ones = jax.tree.map(jnp.ones_like, variables)
            return tuple(
                {**t, "params": _masked(t["params"], peers.memory)} for t in (variables, ones)
            )

        everyone = exchange.mask.astype(jnp.float32)
        exchange = dataclasses.replace(exchange, sent=with_counts(exchange.sent))
        mean = _ratio(*exchange.add(with_counts(self.shared_floats(peers.model)), everyone))
        return {**mean, "params": _masked(mean["params"], peers.memory)}, everyone, everyone

    def global_model(self, mean: Callable[[Tree], Tree], per_client: dict[str, Tree]) -> Variables:
        """Each weight's mean over the clients that hold it."""
        model = mean(per_client["model"])
        holders = mean(jax.tree.map(lambda mask: mask.astype(jnp.float32), per_client["memory"]))
        return dict(trees.merge({"params": _ratio(trees.floats(model["params"]), holders)}, model))

    def encode(self, sent: Tree, axis: ClientAxis) -> Tree:
        return in_bits(sent, self.bits, axis)

    def message_bytes(self, shared: Variables) -> int:
        tensors = [leaf for leaf in jax.tree.leaves(shared["params"]) if payload(leaf)]
        total = payload({**shared, "params": None}, self.bits)
        for leaf, kept in zip(tensors, erk_counts(tensors, self.density), strict=True):
            share = None if kept == leaf.size else kept / leaf.size
            bits = sparse_bits(leaf.size, share, self.bits or 8 * leaf.dtype.itemsize)
            total += -(-bits // 8) + (8 if self.bits else 0)
        return total


def erk_counts(params: Tree, density: float) -> Tree:
    """How many weights of each tensor to keep: Erdős–Rényi–kernel, so in proportion to Σ shape."""
    leaves = jax.tree.leaves(params)
    sizes = np.array([math.prod(leaf.shape) for leaf in leaves])
    spans = np.array([max(1, sum(leaf.shape)) for leaf in leaves])
    dense = np.zeros(len(leaves), bool)
    counts = sizes.astype(float)
    while not dense.all():
        counts = np.where(
            dense, sizes, spans * (density * sizes.sum() - sizes[dense].sum()) / spans[~dense].sum()
        )
        if not np.any(counts > sizes):
            break
        dense |= counts > sizes
    return trees.rebuilt(params, np.clip(np.rint(counts), 1, sizes).astype(int).tolist())


def _masked(tree: Tree, mask: Tree) -> Tree:
    return jax.tree.map(lambda values, kept: jnp.where(kept, values, 0), tree, mask)


def _ratio(totals: Tree, counts: Tree) -> Tree:
    return jax.tree.map(lambda total, count: total / jnp.where(count > 0, count, 1), totals, counts)
