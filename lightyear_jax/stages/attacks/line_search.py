"""Searching a line for the message that moves a rule farthest (Allouah et al., 2023)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.stages import option
from lightyear_jax.stages.attack import Receivers
from lightyear_jax.stages.attacks.crowd import Crowd

_GROWTH, _SHRINKAGE = 2.0, 0.8


def tries_option() -> Any:
    return option(20, "how often the rule is tried each round", ge=1, le=1000)


def stride_option() -> Any:
    return option(10.0, "the first step along the line")


def farthest(
    receivers: Receivers, crowd: Crowd, base: Array, slope: Array, tries: int, stride: float
) -> Tree:
    """For each receiver, the update μ + base + τ · slope that leaves it farthest from the crowd.

    From τ = 0 it tries τ + δ, and moves if that is better. δ doubles until the first failure, and
    shrinks from then on.
    """

    def messages(taus: Array) -> Tree:
        return jax.vmap(lambda tau: crowd.shifted(base + tau * slope))(taus)

    def attempt(index: Array, carry: Tree) -> Tree:
        taus, strides, grows, best = carry
        tried = jnp.where(index > 0, taus + strides, 0)
        outcome = receivers.rehearse(messages(tried))["params"]
        distances = jax.vmap(trees.distance, (0, None))(outcome, crowd.model["params"])
        is_better = distances > best
        grows &= is_better
        strides *= jnp.where(index > 0, jnp.where(grows, _GROWTH, _SHRINKAGE), 1)
        return jnp.where(is_better, tried, taus), strides, grows, jnp.fmax(distances, best)

    zeros = jnp.zeros(len(receivers.odds), slope.dtype)
    first = (zeros, zeros + stride, zeros == 0, zeros - 1)
    return messages(lax.fori_loop(0, tries, attempt, first)[0])
