"""DFedAvg (Sun, Li and Wang, 2022)."""

from lightyear_jax.methods.parts.gossip import Gossip


class DFedAvg(Gossip):
    """Train, then average with all neighbours."""
