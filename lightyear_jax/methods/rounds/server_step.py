"""From a cohort's messages to the server's next state."""

from typing import TYPE_CHECKING

import chex
import jax
import jax.numpy as jnp
from jax import Array

from lightyear_jax.core import keys, trees
from lightyear_jax.core.errors import refusing
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.methods.rounds.cohort import Cohort
from lightyear_jax.methods.rounds.private_mean import PrivateMean
from lightyear_jax.methods.rounds.round import Parts
from lightyear_jax.training.server_optimizer import ServerOptimizer

if TYPE_CHECKING:
    from lightyear_jax.methods.rounds.server_round import ServerRule


def weights_of(rule: "ServerRule", cohort: Cohort, may_lack: bool) -> Tree:
    weights = rule.weigh(cohort)
    with refusing("A server rule's weigh must return [cohort] weights, or a tree of such."):
        chex.assert_shape(jax.tree.leaves(weights), cohort.ids.shape)
    if not may_lack:
        return weights
    return jax.tree.map(lambda one: _renormalised(one, jnp.asarray(cohort.present)), weights)


def private_update(
    rule: "ServerRule", privacy: PrivateMean, key: Array, cohort: Cohort, weights: Array
) -> tuple[Tree, Tree]:
    """The rule gets one update, the noisy mean. Whatever it does with that keeps the ε."""
    mean = trees.repeat(privacy.noised(key, trees.weighted_sum(cohort.updates, weights)), 1)
    one = jnp.ones(1, jnp.int32)
    hidden = {"ids": 0 * one, "sizes": one, "models": None, "reports": None, "present": True}
    return rule.update(cohort.replace(updates=mean, start=None, **hidden), 1.0 * one)


def applied(
    rule: "ServerRule",
    optimizer: ServerOptimizer | None,
    cohort: Cohort,
    weights: Tree,
    step: Tree,
    heard: Variables,
    server: Parts,
) -> Parts:
    """The server's next model, and its optimiser's next state if it has one."""
    assert cohort.key is not None
    model, after = server["model"], {}
    if optimizer:
        key = keys.derive(cohort.key, "optimizer")
        step, after["optimizer"] = optimizer.update(key, step, server["optimizer"], cohort.params)
    overall = mean_weights(weights)
    averaged = rule.aggregate({**heard, "params": None}, trees.normalised(overall))
    buffers = trees.where(overall.any(), averaged, trees.floats({**model, "params": None}))
    after["model"] = trees.merge({**buffers, "params": trees.add(cohort.params, step)}, model)
    return after


def mean_weights(weights: Tree) -> Array:
    """[cohort]: each client's weight, averaged over tensors if they have their own."""
    return jnp.stack(jax.tree.leaves(weights)).astype(jnp.float32).mean(0)


def _renormalised(weights: Array, present: Array) -> Array:
    """The same total, among those present."""
    kept = jnp.where(present, weights, 0)
    total = jnp.where(jnp.isfinite(weights), weights, kept).sum()
    return kept * jnp.where(kept.sum() != 0, total / kept.sum(), 1)
