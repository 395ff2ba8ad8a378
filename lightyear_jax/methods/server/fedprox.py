"""FedProx (Li et al., 2020)."""

from lightyear_jax.methods import Client, option
from lightyear_jax.methods.parts.averaging import AveragingRule
from lightyear_jax.training.losses import proximal


class FedProx(AveragingRule):
    """FedAvg, with (μ/2) ‖w − θ‖² added to the local loss."""

    mu: float = option(0.01, "pull towards the server's weights", ge=0)

    def train(self, client: Client) -> Client:
        return client.fit(penalty=proximal(client.params, self.mu))
