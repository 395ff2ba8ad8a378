"""A server that never waits: some clients are always at work, and a round hears the next few."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.core import keys, trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.clock import Clock
from lightyear_jax.methods.rounds import sampling

AT_WORK = "at work"
"""Its entry in the shared state."""


class Jobs(NamedTuple):
    """A row for each client at work.

    Attributes:
      ends: seconds from the start of this round, which keeps them precise in a long run.
      rounds: the round whose model the client fetched.
      places: that model's row in the stack of versions.
    """

    clients: Array
    ends: Array
    rounds: Array
    places: Array


class Arrivals(NamedTuple):
    """The jobs that have `ended` in a round of so many `seconds`, and those that go on."""

    ended: Jobs
    seconds: Array
    going: Jobs


def first(key: Array, clock: Clock, concurrency: int, model: Variables) -> Tree:
    """All who fetch in one round share a version, so there are never more versions than jobs."""
    ids = jnp.sort(sampling.distinct(keys.derive(key, "cohort", 0), len(clock.turn), concurrency))
    jobs = Jobs(ids, _lengths(clock, ids), 0 * ids, 0 * ids)
    return {
        "jobs": jobs._asdict(),
        "versions": trees.repeat(model, concurrency),
        "place": 0 * ids[0],
    }


def upcoming(key: Array, round: Array, clock: Clock, stored: Tree, count: int) -> Arrivals:
    """The next `count` jobs to end, in the order of their clients' ids.

    An idle client takes over from each at once, and may itself end within the round. One that has
    ended rests until the round does, so that nobody is heard twice in it.
    """
    jobs = Jobs(**stored["jobs"])
    idle = _idle(keys.derive(key, "successors", round), jobs.clients, len(clock.turn), count)
    successors = jnp.pad(idle, (0, count - len(idle)))
    lengths = jnp.where(jnp.arange(count) < len(idle), _lengths(clock, successors), jnp.inf)

    def end_one(jobs: Jobs, successor: Tree) -> tuple[Jobs, Tree]:
        slot = jobs.ends.argmin()
        ended, (id, length) = trees.take(jobs, slot), successor
        id = jnp.where(jnp.isfinite(length), id, ended.clients)
        begun = Jobs(id, ended.ends + length, round, stored["place"])
        return trees.put(jobs, slot, begun), (ended, slot)

    jobs, (ended, slots) = lax.scan(end_one, jobs, (successors, lengths))
    seconds = ended.ends[-1]
    # Whoever starts just as the round ends fetches its result.
    is_new = jnp.isinf(jobs.ends).at[slots].max(ended.ends == seconds)
    held = jnp.zeros(len(is_new), bool).at[jobs.places].max(~is_new)
    fetched = trees.repeat((round + 1, held.argmin()), len(held))
    new = Jobs(jobs.clients, _lengths(clock, jobs.clients), *fetched)
    going = trees.where(is_new, new, jobs._replace(ends=jobs.ends - seconds))
    return Arrivals(trees.take(ended, ended.clients.argsort()), seconds, going)


def stored_with(arrivals: Arrivals, stored: Tree, model: Variables) -> Tree:
    """The entry after a round that has made this `model`."""
    going = arrivals.going
    place = going.places[going.rounds.argmax()]
    versions = trees.put(stored["versions"], place, model)
    return {"jobs": going._asdict(), "versions": versions, "place": place}


def _lengths(clock: Clock, ids: Array) -> Array:
    turns = clock.of(ids).turn
    return jnp.asarray(turns if clock.deadline is None else jnp.minimum(turns, clock.deadline))


def _idle(key: Array, busy: Array, clients: int, count: int) -> Array:
    """At most `count` of the others, at random, and at no cost that follows their number."""
    idle = clients - len(busy)
    ranks = sampling.distinct(key, idle, min(count, idle))
    idle_below = jnp.sort(busy) - jnp.arange(len(busy))
    return ranks + jnp.searchsorted(idle_below, ranks, side="right")
