"""The methods, and what writing another takes: subclass `PeerRule` or `ServerRule`."""

from lightyear_jax.core.federation import Federation
from lightyear_jax.core.method import Method, State
from lightyear_jax.core.options import option
from lightyear_jax.methods.client import Client
from lightyear_jax.methods.cohort import Cohort
from lightyear_jax.methods.peer_round import Peer, PeerRule
from lightyear_jax.methods.server_round import ServerRule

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
