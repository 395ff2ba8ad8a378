"""The methods, and what writing another takes: subclass `PeerRule` or `ServerRule`."""

from lightyear_jax.core.options import option
from lightyear_jax.methods.rounds.client import Client
from lightyear_jax.methods.rounds.cohort import Cohort
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.methods.rounds.method import Method, State
from lightyear_jax.methods.rounds.peer_round import Peer, PeerRule
from lightyear_jax.methods.rounds.server_round import ServerRule

__all__ = [
    "Client",
    "Cohort",
    "Federation",
    "Method",
    "Peer",
    "PeerRule",
    "ServerRule",
    "State",
    "option",
]
