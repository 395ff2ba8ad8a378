"""The control without communication."""

from lightyear_jax.methods import PeerRule


class Local(PeerRule):
    """Each client trains alone."""

    uses_graph = False
