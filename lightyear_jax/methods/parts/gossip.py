"""Averaging with every neighbour."""

from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from lightyear_jax.compute.coding import quantised
from lightyear_jax.compute.mapping import ClientAxis
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.traffic import payload
from lightyear_jax.methods import Peer, PeerRule, option


def bits_option() -> Any:
    return option(None, "quantise each tensor sent to this many bits", ge=1, le=24)


def in_bits(sent: Tree, bits: int | None, axis: ClientAxis) -> Tree:
    """A stack of messages, each quantised on its own."""
    return sent if bits is None else axis.map(partial(quantised, bits=bits), sent)


class Gossip(PeerRule):
    """A rule that accepts every neighbour, and may quantise what it sends."""

    selective = False

    bits: int | None = bits_option()
    weighting: Literal["uniform", "size", "metropolis"] = option(
        "uniform", "weights of the average"
    )

    def weigh(self, peer: Peer, scores: Array) -> Array:
        return self.trusting_weights(peer)

    def trusting_weights(self, peer: Peer) -> Array:
        if self.weighting == "metropolis":
            return peer.metropolis_weights()
        own, theirs = (peer.size, peer.sizes) if self.weighting == "size" else (1, 1)
        theirs = jnp.where(peer.present, theirs, 0)
        return theirs / jnp.maximum(own + theirs.sum(), 1)

    def encode(self, sent: Tree, axis: ClientAxis) -> Tree:
        return in_bits(sent, self.bits, axis)

    def message_bytes(self, shared: Variables) -> int:
        return payload(shared, self.bits)
