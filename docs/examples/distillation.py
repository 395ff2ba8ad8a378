"""Peers of unequal widths learn from each other's predictions on public images, and send no weight.

lightyear run method.name=docs/examples/distillation.py:Distillation data.holdout=256
"""

import jax
import jax.numpy as jnp
import optax

from lightyear_jax.methods import Algorithm, Needs, State, option, trees


class Distillation(Algorithm):
    """Train on one's own labels, and towards the mean prediction of the last round's neighbours."""

    widths: tuple[float, ...] = option((1.0, 0.5, 0.25), "shares of the width, in turn", gt=0, le=1)
    images: int = option(128, "most public images that are predicted", ge=1)
    strength: float = option(1.0, "weight of the neighbours' predictions in the loss", ge=0)

    @property
    def needs(self):
        return Needs(links="graph", shared_validation=True, message=self.predictions)

    def predictions(self, trainer, model, public):
        images, _ = public.batch(slice(self.images))  # their labels are never read
        return jax.nn.log_softmax(trainer.model.logits(model, images))

    def first_state(self, start):
        def equip(key, model, width, public):
            # As short data is padded, so is a narrow model: its further units are zero for good.
            def units(path, leaf):
                is_head = trees.path_name(path) in start.trainer.model.final_parameters
                kept = is_head | (jnp.arange(leaf.shape[-1]) < width * leaf.shape[-1])
                return jnp.broadcast_to(kept, leaf.shape)

            mask = jax.tree.map_with_path(units, model["params"])
            model = model | {"params": jax.tree.map(jnp.multiply, mask, model["params"])}
            targets = jnp.zeros_like(self.predictions(start.trainer, model, public))
            own = {"model": model, "memory": {"mask": mask, "targets": targets}}
            return own | {"optimizer": start.trainer.new_optimizer(model)}

        widths = jnp.array(self.widths)[start.federation.ids % len(self.widths)]
        public = (start.federation.shared_validation,)
        return State(0, start.each(equip, start.models(same=False), widths, shared=public), {})

    def train(self, client):
        def disagreement(params):
            model = trees.merge({"params": params}, client.model)
            own = self.predictions(client.trainer, model, client.broadcast)
            return self.strength * optax.softmax_cross_entropy(own, client.memory["targets"]).mean()

        def within_width(grads):
            return jax.tree.map(jnp.multiply, client.memory["mask"], grads)

        return client.fit(penalty=disagreement, transform=within_width)

    def run_round(self, round):
        inbox = round.send(round.train(self.train, broadcast=round.federation.shared_validation))
        targets = jax.nn.softmax(inbox.average(inbox.weights())["params"])
        return round.finish({"memory": round.own["memory"] | {"targets": targets}})
