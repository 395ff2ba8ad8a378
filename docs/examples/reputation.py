"""A peer rule with a state for each neighbour: how often that one's model has been of use.

lightyear run method.name=docs/examples/reputation.py:Reputation attack.name=noise attack.clients=3
"""

import jax.numpy as jnp

from lightyear_jax.methods import PeerRule, option, resolved


class Reputation(PeerRule):
    """Weigh each neighbour by a moving mean of its verdicts, and shun those of ill repute."""

    slack: float = option(1.5, "the worst loss of a good model, over that of the start", gt=0)
    smoothing: float = option(0.7, "share of a reputation that is kept each round", ge=0, lt=1)
    least: float = option(0.5, "the least reputation that is trusted", ge=0, le=1)
    clients: int = resolved()

    def resolve(self, facts):
        return self.replace(clients=facts.clients)

    def new_memory(self, key, model):
        """It goes by id, so it outlasts a graph that changes."""
        return jnp.full(self.clients, 0.5)

    def scorer(self, peer):
        before = peer.loss(peer.start)
        return lambda theirs: peer.loss(theirs) / before

    def decide(self, peer, scores):
        is_good = scores <= self.slack  # a broken model scores NaN, and fails
        reputations = self.smoothing * peer.memory[peer.neighbours] + (1 - self.smoothing) * is_good
        trust = jnp.where(is_good & (reputations >= self.least), reputations, 0)
        heard = jnp.where(peer.present, peer.neighbours, self.clients)  # past the end: no write
        memory = peer.memory.at[heard].set(reputations)
        return trust / (1 + trust.sum()), memory, {"reputation": memory}
