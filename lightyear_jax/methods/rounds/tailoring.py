"""Letting an attack choose a message for each receiver, by trying the rule on data of its own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.exchange import TailoredExchange
from lightyear_jax.methods.rounds import attackers_data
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
    reached = round.honest & forged.any(1)
    if round.is_rehearsal:
        tailored, exchange = round.trial, exchange.among(reached[:, None])
    else:
        weights = inbox.weights(round.needs.weighting)
        honest, attacking = jnp.where(forged, 0, weights), jnp.where(forged, weights, 0).sum(1)
        own = trees.floats(round.needs.sent(inbox.model))
        plain = inbox.carrying(messages.models) if round.needs.message else inbox
        consensus = plain.average(jax.vmap(trees.normalised)(honest), own)
        odds = jnp.where(attacking > 0, honest.sum(1) / attacking, 0)
        start = trees.joined(trees.floats(inbox.start["params"]), own["params"])  # if none is kept
        updates = trees.subtract(own["params"], start)
        facts = {"own": own, "consensus": consensus, "odds": odds, "updates": updates}
        tailored = _tailored(round, messages, inbox.model, reached=reached, **facts)
    return replace(inbox, exchange=TailoredExchange.over(exchange, encode(tailored), forged))


def for_server(round: Round, messages: Messages, models: Variables) -> Messages:
    """The messages with the attackers' replaced."""
    tailored = round.trial
    if not round.is_rehearsal:
        honest, own = round.honest & messages.present, trees.take(messages.starts, slice(1))
        mean = trees.repeat(trees.weighted_sum(messages.models, trees.normalised(honest)), 1)
        odds = honest.sum()[None] / jnp.maximum(round.attackers.sum(), 1)
        consensus = trees.where(honest.any(), mean, own)
        updates = trees.subtract(consensus["params"], own["params"])
        facts = {"own": own, "consensus": consensus, "odds": odds, "updates": updates}
        tailored = _tailored(round, messages, models, reached=round.attackers.any()[None], **facts)
    rows = trees.repeat(trees.take(tailored, 0), len(round.ids))
    return messages.replace(models=trees.where(round.attackers, rows, messages.models))


def _tailored(round: Round, messages: Messages, models: Variables, **facts: Any) -> Tree:
    federation, seed = round.federation, round.key("rehearsal")
    disguised = attackers_data.disguised(federation, seed)

    def rehearse(trial: Tree) -> Tree:
        outcome = round.outcome(round.rehearsal(trial, seed, disguised))
        return trees.floats(round.needs.sent(outcome))

    receivers = Receivers(
        messages=messages,
        honest=observable(messages.present, round.honest, round.attackers),
        rehearse=rehearse,
        draw=partial(attackers_data.pooled, federation),
        variables=trees.take(models, federation.attackers[round.participants.rows].argmax()),
        trainer=round.trainer,
        axis=federation.axis,
        round=round.number,
        **facts,
    )
    return round.attack.tailored(round.key("attack"), receivers)
