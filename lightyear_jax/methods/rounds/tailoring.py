"""Letting an attack choose a message for each receiver, by trying the rule on data of its own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lightyear_jax.compute.samples import Listing, Samples, Split
from lightyear_jax.core import keys, trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.exchange import TailoredExchange
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.methods.rounds.inbox import Inbox
from lightyear_jax.methods.rounds.round import Round
from lightyear_jax.stages.attack import Receivers, observable
from lightyear_jax.stages.stage import Messages


def for_peers(
    round: Round, inbox: Inbox, messages: Messages, encode: Callable[[Tree], Tree]
) -> Inbox:
    """The inbox in which each peer hears its own message from the attackers.

    `encode` is what the links do to a stack of messages.
    """
    exchange, forged = inbox.exchange, inbox.heard & round.attackers[inbox.links.neighbours]
    if round.is_rehearsal:
        tailored, exchange = round.trial, exchange.among((round.honest & forged.any(1))[:, None])
    else:
        weights = inbox.weights(round.needs.weighting)
        honest, attacking = jnp.where(forged, 0, weights), jnp.where(forged, weights, 0).sum(1)
        own = trees.floats(round.needs.sent(inbox.model))
        plain = inbox.carrying(messages.models) if round.needs.message else inbox
        consensus = plain.average(jax.vmap(trees.normalised)(honest), own)
        odds = jnp.where(attacking > 0, honest.sum(1) / attacking, 0)
        tailored = _tailored(round, messages, own, consensus, odds, inbox.model)
    return replace(inbox, exchange=TailoredExchange.over(exchange, encode(tailored), forged))


def for_server(round: Round, messages: Messages, models: Variables) -> Messages:
    """The messages with the attackers' replaced."""
    tailored = round.trial
    if not round.is_rehearsal:
        honest, own = round.honest & messages.present, trees.take(messages.starts, slice(1))
        mean = trees.repeat(trees.weighted_sum(messages.models, trees.normalised(honest)), 1)
        odds = honest.sum()[None] / jnp.maximum(round.attackers.sum(), 1)
        consensus = trees.where(honest.any(), mean, own)
        tailored = _tailored(round, messages, own, consensus, odds, models)
    rows = trees.repeat(trees.take(tailored, 0), len(round.ids))
    return messages.replace(models=trees.where(round.attackers, rows, messages.models))


def _tailored(
    round: Round, messages: Messages, own: Tree, consensus: Tree, odds: Array, models: Variables
) -> Tree:
    federation, seed = round.federation, round.key("rehearsal")
    disguised = _disguised(federation, seed)

    def rehearse(trial: Tree) -> Tree:
        outcome = round.outcome(round.rehearsal(trial, seed, disguised))
        return trees.floats(round.needs.sent(outcome))

    receivers = Receivers(
        messages=messages,
        honest=observable(messages, round.honest, round.attackers),
        own=own,
        consensus=consensus,
        odds=odds,
        rehearse=rehearse,
        draw=partial(_pooled, federation),
        variables=trees.take(models, federation.attackers[round.participants.rows].argmax()),
        trainer=round.trainer,
        axis=federation.axis,
    )
    return round.pipeline.attack.tailored(round.key("attack"), receivers)


def _disguised(federation: Federation, key: Array) -> Federation:
    """The federation as attackers can imagine it: with their own samples in every split."""

    def filled(name: str, split: Split | None, source: Split) -> Split | None:
        if not (isinstance(split, Samples) and split.capacity):  # a rule never reads a listing
            return split
        shape = split.x.shape[: split.size.ndim + 1]
        drawn = _drawn(federation, source, keys.derive(key, name), shape)
        return split.replace(**(drawn | {"x": drawn["x"].astype(split.x.dtype)}))

    train, validation = federation.train, federation.validation
    return federation.replace(
        train=filled("train", train, train),
        validation=filled("validation", validation, validation),
        shared_validation=filled("shared_validation", federation.shared_validation, train),
    )


def _pooled(federation: Federation, key: Array, count: int) -> Samples:
    train = federation.train
    like = train.pool if isinstance(train, Listing) else trees.take(train, 0)
    assert like is not None
    drawn = _drawn(federation, train, key, (count,))
    return like.replace(**drawn, size=jnp.array(count), class_weights=None, profile=None)


def _drawn(
    federation: Federation, split: Split, key: Array, shape: tuple[int, ...]
) -> dict[str, Any]:
    """The fields of samples that are each drawn from all the attackers' samples in `split`."""
    ends = jnp.cumsum(jnp.where(federation.attackers, split.size, 0))
    places = jax.random.randint(key, shape, 0, ends[-1])
    owners = jnp.searchsorted(ends, places, side="right", method="scan_unrolled")
    rows = ends[owners] - 1 - places
    source = split if isinstance(split, Samples) else split.pool
    assert source is not None
    at = (owners, rows) if isinstance(split, Samples) else split.rows[owners, rows]
    return source.columns(at) | {"head_model": source.head_model}
