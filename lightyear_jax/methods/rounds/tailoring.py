"""Letting an attack choose a message for each receiver, by trying the rule on data of its own."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from lightyear_jax.compute.samples import Listing, Samples, Split
from lightyear_jax.core import keys, trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.exchange import Exchange, TailoredExchange
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.methods.rounds.round import Round
from lightyear_jax.methods.rounds.turn import Turn
from lightyear_jax.stages import Messages
from lightyear_jax.stages.attack import observable
from lightyear_jax.stages.receivers import Receivers


def for_peers(
    round: Round[object],
    turn: Turn,
    messages: Messages,
    exchange: Exchange,
    weights: Array,
    models: Variables,
    outcome: Callable[[Turn, Exchange], Tree],
    encode: Callable[[Tree], Tree] = lambda sent: sent,
) -> Exchange:
    """The exchange in which each peer hears its own message from the attackers.

    Args:
      weights: [clients, degree], of a peer that trusts every neighbour.
      models: a stack of the peers' variables.
      outcome: the stack of their next models, had this been the turn and the exchange.
      encode: what the links do to a stack of messages.
    """
    forged = exchange.mask & turn.attackers[exchange.neighbours]
    honest_weights = jnp.where(exchange.mask & ~forged, weights, 0)
    forged_weight = jnp.where(forged, weights, 0).sum(1)
    own = trees.floats({name: models[name] for name in messages.models})
    disguised = _disguised(turn)

    def rehearse(tailored: Tree) -> Tree:
        victims = exchange.among((turn.honest & forged.any(1))[:, None])
        return outcome(disguised, TailoredExchange.over(victims, encode(tailored), forged))

    consensus = exchange.mix(own, jax.vmap(trees.normalised)(honest_weights))
    odds = jnp.where(forged_weight > 0, honest_weights.sum(1) / forged_weight, 0)
    tailored = _tailored(round, turn, messages, own, consensus, odds, rehearse, models)
    return TailoredExchange.over(exchange, encode(tailored), forged)


def for_server(
    round: Round[object],
    turn: Turn,
    messages: Messages,
    models: Variables,
    outcome: Callable[[Turn, Messages], Tree],
) -> Messages:
    """The messages with the attackers' replaced. `outcome` gives the server's next model."""

    def replaced(tailored: Tree) -> Messages:
        rows = trees.repeat(trees.take(tailored, 0), len(turn.ids))
        return messages.replace(models=trees.where(turn.attackers, rows, messages.models))

    def rehearse(tailored: Tree) -> Tree:
        return trees.repeat(outcome(disguised, replaced(tailored)), 1)

    disguised, honest = _disguised(turn), turn.honest & messages.present
    own = trees.take(messages.starts, slice(1))
    mean = trees.repeat(trees.weighted_sum(messages.models, trees.normalised(honest)), 1)
    odds = honest.sum()[None] / jnp.maximum(turn.attackers.sum(), 1)
    consensus = trees.where(honest.any(), mean, own)
    return replaced(_tailored(round, turn, messages, own, consensus, odds, rehearse, models))


def _tailored(
    round: Round[object],
    turn: Turn,
    messages: Messages,
    own: Tree,
    consensus: Tree,
    odds: Array,
    rehearse: Callable[[Tree], Tree],
    models: Variables,
) -> Tree:
    federation = turn.federation
    receivers = Receivers(
        messages=messages,
        honest=observable(messages, turn.honest, turn.attackers),
        own=own,
        consensus=consensus,
        odds=odds,
        rehearse=rehearse,
        draw=partial(_pooled, federation),
        variables=trees.take(models, federation.attackers[turn.rows].argmax()),
        trainer=round.trainer,
        axis=federation.axis,
    )
    return round.pipeline.attack.tailored(turn.derived("attack"), receivers)


def _disguised(turn: Turn) -> Turn:
    """The turn as attackers can imagine it: with their samples in every split, and another key."""
    federation, key = turn.federation, turn.derived("rehearsal")

    def filled(name: str, source: Split) -> Split | None:
        split = getattr(federation, name)
        if not (isinstance(split, Samples) and split.capacity):  # a rule never reads a listing
            return split  # type: ignore[no-any-return]
        x, y = _drawn(
            federation, source, keys.derive(key, name), split.x.shape[: split.size.ndim + 1]
        )
        return split.replace(x=x.astype(split.x.dtype), y=y)

    train = federation.train
    sources = {"train": train, "validation": federation.validation, "shared_validation": train}
    splits = {name: filled(name, source) for name, source in sources.items()}
    return turn._replace(key=key, federation=federation.replace(**splits))


def _pooled(federation: Federation, key: Array, count: int) -> Samples:
    train = federation.train
    like = train.pool if isinstance(train, Listing) else trees.take(train, 0)
    assert like is not None
    x, y = _drawn(federation, train, key, (count,))
    return like.replace(x=x, y=y, size=jnp.array(count), class_weights=None, profile=None)


def _drawn(
    federation: Federation, split: Split, key: Array, shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """Pixels and labels, each drawn from all the attackers' samples in `split`."""
    ends = jnp.cumsum(jnp.where(federation.attackers, split.size, 0))
    places = jax.random.randint(key, shape, 0, ends[-1])
    owners = jnp.searchsorted(ends, places, side="right", method="scan_unrolled")
    rows = ends[owners] - 1 - places
    if isinstance(split, Samples):
        return split.x[owners, rows], split.y[owners, rows]
    assert split.pool is not None
    return split.pool.x[split.rows[owners, rows]], split.pool.y[split.rows[owners, rows]]
