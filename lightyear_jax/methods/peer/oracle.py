"""The control that knows who attacks."""

from jax import Array

from lightyear_jax.core.trees import Tree
from lightyear_jax.methods import PeerRule
from lightyear_jax.methods.parts.damping import Damping, Form, form_option, gamma_option
from lightyear_jax.methods.rounds.gathering import Gathering


class Oracle(PeerRule):
    """LIGHTYEAR's aggregation over exactly the honest neighbours."""

    gamma: float = gamma_option()
    aggregation: Form = form_option()

    def combine(self, gathering: Gathering) -> tuple[Tree, Array, Array]:
        damping = Damping(self.gamma, self.aggregation, self.shared_floats)
        chosen = gathering.peers.honest & gathering.exchange.mask
        return *damping.average(gathering, chosen), gathering.scores(self.scorer)
