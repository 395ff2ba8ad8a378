"""The two ends of the scale: no communication, and communication with honest peers only."""

from typing import ClassVar

from jax import Array

from lightyear_jax.methods.peer.lightyear import DampedAverage
from lightyear_jax.methods.rounds.peer_round import Peer, PeerRule


class Local(PeerRule):
    """Each client trains alone."""

    uses_graph: ClassVar[bool] = False


class Oracle(DampedAverage):
    """LIGHTYEAR's aggregation over exactly the honest neighbours."""

    def select(self, peer: Peer, scores: Array) -> Array:
        return peer.honest
