"""FedProx (Li et al., 2020)."""

from lightyear_jax.core.options import option
from lightyear_jax.methods.rounds.client import Client, proximal
from lightyear_jax.methods.server.fedvg import AveragingRule


class FedProx(AveragingRule):
    """FedAvg, with (μ/2) ‖w − θ‖² added to the local loss."""

    mu: float = option(0.01, "μ", ge=0)

    def train(self, client: Client) -> Client:
        return client.fit(penalty=proximal(client.params, self.mu))
