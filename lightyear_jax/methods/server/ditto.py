"""Ditto (Li et al., 2021)."""

from jax import Array

from lightyear_jax.core import keys, trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.methods import Client, Cohort, ServerRule, option
from lightyear_jax.training.losses import proximal


class Ditto(ServerRule):
    """FedAvg, and a personal v_k trained on loss + (λ/2) ‖v − θ‖². Clients are scored on v_k."""

    takes_plain_mean = True

    strength: float = option(0.5, "the pull of the personal model towards the server's", ge=0)

    def new_client_memory(self, model: Variables) -> Tree:
        return model

    def train(self, client: Client) -> Client:
        trainer = client.trainer.with_options(proximal=None)
        personal = client.replace(
            key=keys.derive(client.key, "personal"), model=client.memory, trainer=trainer
        )
        personal = personal.fit(penalty=proximal(client.params, self.strength))
        return client.fit().replace(memory=personal.model)

    def weigh(self, cohort: Cohort) -> Array:
        return trees.normalised(cohort.sizes)

    def personal_model(self, memory: Tree) -> Variables | None:
        return dict(memory)
