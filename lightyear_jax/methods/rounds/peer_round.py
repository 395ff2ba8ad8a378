"""The steps of a round among peers: send along the graph, and pool neighbours' samples."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax.numpy as jnp
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Tree
from lightyear_jax.links.exchange import Exchange, Links
from lightyear_jax.methods.rounds import tailoring
from lightyear_jax.methods.rounds.client import Trained
from lightyear_jax.methods.rounds.inbox import Inbox
from lightyear_jax.methods.rounds.method import Info, Parts, State
from lightyear_jax.methods.rounds.pooling import Pooling
from lightyear_jax.methods.rounds.public_copies import PublicCopies
from lightyear_jax.methods.rounds.round import Round
from lightyear_jax.methods.rounds.timing import Stopwatch, arrivals
from lightyear_jax.stages.pipeline import Feature


@dataclass
class PeerRound(Round):
    """A round of all peers. Its stacks are padded to divide among the devices.

    Attributes:
      copies: what takes the place of `[compression]`, where that codes updates.

    >>> from lightyear_jax import build
    >>> from lightyear_jax.methods import PeerRule
    >>> class Gossiping(PeerRule):
    ...     def run_round(self, round):
    ...         inbox = round.send(round.train())
    ...         return round.finish({"model": inbox.mix(inbox.weights("metropolis"))})
    >>> method, federation = build({}, method=Gossiping)
    """

    copies: PublicCopies | None = None

    def links(self, sending: Array | None = None) -> Links:
        """This round's graph, if the clients that [n] `sending` flags speak to all who listen."""
        if self.federation.graph is None:
            raise InputError('The method sends to neighbours, so declare Needs(links="graph").')
        neighbours, offered = self.federation.graph.at(self.number)
        offered &= (self.present if sending is None else sending)[neighbours]
        offered &= self.present[:, None]
        return self._delivered(Links(neighbours, offered, offered, offered), offered)

    def wait(self, links: Links) -> Links:
        """End an exchange, once all that is counted has travelled. The late `links` go unheard.

        A peer whose own work passes the deadline misses the round.
        """
        if not (watch := self._watch) or watch.load is None:
            return links
        self._drop_slow(watch)
        is_on = self.present[:, None] & self.present[links.neighbours]
        load, deadline = jnp.where(is_on, watch.load, 0), watch.clock.deadline
        times = arrivals(watch.clock, watch.busy, links.neighbours, load)
        watch.lap(jnp.where(load > 0, times, 0).max(1), self.present)
        if deadline is None:
            return links
        return links._replace(heard=links.heard & is_on & (times <= deadline))

    def send(
        self,
        trained: Trained,
        extra_bytes: int = 0,
        request: Callable[[Inbox], Array] | None = None,
    ) -> Inbox:
        """What each peer hears, after the attack, compression and losses.

        Args:
          extra_bytes: the size of whatever a message holds beside the model.
          request: gives [n, degree] flags of the messages that peers ask for. No other is sent.
        """
        if watch := self._watch:
            self._drop_slow(watch)
        forged = self._messages(trained)
        messages = self._compressed(forged, trained)
        model, step = trained.model, None
        if copies := self.copies:
            public = (self.key("compression"), self.own["compression"], messages, self._context)
            messages, self._own["compression"] = self.once(lambda: copies.published(*public))
            if self.needs.message is None:
                params = trees.floats(model["params"])
                # An attacker's copy is a forgery, so it judges by its true parameters.
                judged = trees.where(self.attackers, params, self._own["compression"]["copy"])
                model = trees.merge({"params": judged}, model)
                step = None if self.is_rehearsal else partial(copies.stepped, params, judged)

        def listen() -> Inbox:
            links, axis = self.links(messages.present), self.federation.axis
            ends = (links.neighbours, links.offered, self.federation.clients)
            exchange = Exchange.on(axis, messages.models, *ends)
            own = self._encoded(trees.floats(self.needs.sent(model)), model)
            offers = Inbox(self, links, exchange, own, trained.start, model, messages.sizes, step)
            return offers.over(self._delivered(links, request(offers)) if request else links)

        inbox = replace(self.once(listen), round=self, step=step)
        inbox = self._travelled(inbox, extra_bytes)
        if not self.pipeline.attack.tailors:
            return inbox
        seen = forged if self.needs.message else messages
        return tailoring.for_peers(self, inbox, seen, partial(self._tailored, inbox))

    def pool(
        self, pooling: Pooling, fn: Callable[..., Tree], links: Links, *stacks: Tree
    ) -> tuple[Tree, Array]:
        """`fn(pooled, *rows)` for each peer, on its own samples and those of whom it has heard.

        With the stack of results comes the number of samples that crossed a link.
        """
        self._applied.add("poison")
        links = self.wait(links)
        sent = jnp.where(links.sent, pooling.used(self.sizes)[links.neighbours], 0).sum()
        return pooling.on_peers(self, fn, links.neighbours, links.heard, *stacks), sent

    @property
    def message_bytes(self) -> int:
        size = super().message_bytes
        if self.copies is None:
            return size
        return self.copies.compression.message_bytes(size, self._message_shapes)

    def finish(
        self, per_client: Parts | None = None, shared: Parts | None = None, info: Info | None = None
    ) -> tuple[State, Info]:
        if self._watch and self._watch.load is not None:
            self.wait(self.links())
        return super().finish(per_client, shared, info)

    def _carry(self, watch: Stopwatch, load: Array) -> None:
        if load.ndim < 2:
            load = load.sum() * trees.normalised(self.links().sent)
        watch.load = load if watch.load is None else watch.load + load

    def _drop_slow(self, watch: Stopwatch) -> None:
        """The others still wait for them, until the deadline."""
        watch.least = jnp.maximum(watch.least, jnp.where(self.present, watch.busy, 0).max())
        self._drop_late(watch.busy)

    @property
    def _features(self) -> dict[Feature, str]:
        return super()._features | ({"stages": "[compression]"} if self.copies else {})

    def _delivered(self, links: Links, sent: Array) -> Links:
        heard = self.pipeline.links.delivered(self.seed, self.number, links.neighbours, sent)
        return links._replace(sent=sent, heard=heard)

    def _tailored(self, inbox: Inbox, stack: Tree) -> Tree:
        """A tailored message is encoded and quantised, but goes past what codes updates."""
        stack, compression = self._encoded(stack, inbox.model), self.pipeline.compression
        return self.federation.axis.map(compression.quantised, stack) if compression else stack

    def _travelled(self, inbox: Inbox, extra_bytes: int) -> Inbox:
        """Once its messages are counted, and without those that come late."""
        message, links = self._message_shapes, inbox.links
        size = self.pipeline.message_bytes(message) + extra_bytes
        counts = [(links.sent, size)]
        if self.copies:
            counts = self.copies.traffic(self._own["compression"], links, size, message)
        for count in counts:
            self.count(*count)
        in_time = self.wait(links)
        if self.copies:
            self._own["compression"] = self.copies.noted(self._own["compression"], in_time)
        return inbox if in_time is links else inbox.over(in_time)
