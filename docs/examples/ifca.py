"""IFCA (Ghosh et al., 2020): the server keeps several models, and each client trains its best.

lightyear run method.name=docs/examples/ifca.py:Ifca method.clusters=3
"""

import jax
import jax.numpy as jnp

from lightyear_jax.methods import Algorithm, Needs, State, option, trees


class Ifca(Algorithm):
    """Each client joins the model of least loss on its data. Each model averages its clients."""

    clusters: int = option(2, "how many models the server keeps", ge=1)
    clients_per_round: int | None = option(None, "clients sampled a round; unset: all", ge=1)

    @property
    def needs(self):
        # The server reads only each cluster's sum of updates, so [privacy] can state an epsilon.
        return Needs(links="server", cohort=self.clients_per_round, fixed_sum=True)

    def first_state(self, start):
        models = jax.vmap(start.model)(jax.random.split(start.key, self.clusters))
        return State(0, {"cluster": jnp.zeros_like(start.federation.ids)}, {"models": models})

    def run_round(self, round):
        def best(samples, models, trainer):
            return jax.lax.map(lambda model: trainer.loss(model, samples), models).argmin()

        models = round.broadcast(round.shared["models"])
        cluster = round.each(best, on="train", shared=(models, round.trainer))
        cohort = round.send(round.train(models=trees.take(models, cluster)))
        models = round.average(cohort, models, groups=cluster)
        return round.finish({"cluster": cluster}, {"models": models}, info={"cluster": cluster})

    def model_parts(self, state):
        """Each client is scored on the model that it last joined."""
        return {}, trees.take(state.shared["models"], state.per_client["cluster"])

    def global_model(self, state, mean):
        """The model that most clients have joined."""
        shares = mean(jax.nn.one_hot(state.per_client["cluster"], self.clusters))
        return trees.take(state.shared["models"], shares.argmax())
