"""The methods, and what writing another takes: subclass `PeerRule`, `ServerRule` or `Method`."""

from lightyear_jax.core.options import option
from lightyear_jax.methods.rounds.client import Client
from lightyear_jax.methods.rounds.cohort import Cohort
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.methods.rounds.gathering import Peer
from lightyear_jax.methods.rounds.method import Info, Method, State
from lightyear_jax.methods.rounds.peer_round import PeerRule
from lightyear_jax.methods.rounds.server_round import ServerRule
from lightyear_jax.training.trainer import Trainer

__all__ = [
    "Client",
    "Cohort",
    "Federation",
    "Info",
    "Method",
    "Peer",
    "PeerRule",
    "ServerRule",
    "State",
    "Trainer",
    "option",
]
