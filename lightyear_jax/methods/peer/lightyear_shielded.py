"""LIGHTYEAR with the guard, and a shield against backdoors."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import stdtrit

from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import keys, trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Tree
from lightyear_jax.kernels import seen_directions
from lightyear_jax.methods import Peer, option
from lightyear_jax.methods.parts.agreement import AgreementRule
from lightyear_jax.methods.parts.damping import gamma_option
from lightyear_jax.methods.parts.guard import guarded
from lightyear_jax.methods.rounds.gathering import Gathering
from lightyear_jax.methods.rounds.rule import RunFacts
from lightyear_jax.models.adapter import Model

_CONFIDENCE = 0.975


class LightyearShielded(AgreementRule):
    """The guard, and of its step only the part that acts on inputs like one's own.

    Dense and convolution layers take that part. All other parameters, and BatchNorm's statistics,
    stay the client's own. So does everything, unless its validation split shows the step harmless.
    """

    copies_a_client = 4
    relies_on_score = False

    gamma: float = gamma_option(1.0)  # the filter shortens the step already
    strength: float = option(6.0, "how well seen a direction must be, over the mean", gt=0)
    images: int = option(256, "most training images that tell what is seen", ge=1)
    positions: int = option(4, "patches that a convolution takes from each of them", ge=1)
    margin: float = option(0.1, "rise in the loss, as a share, that must be ruled out", ge=0)

    def combine(self, gathering: Gathering) -> tuple[Tree, Array, Array]:
        scores = gathering.scores(self.scorer)
        chosen = guarded(gathering, self.damping, self.choose(gathering, scores))
        mixed, weights = self.damping.average(gathering, chosen)
        shielded = gathering.each_training(self._shielded, mixed["params"], gathering.keys)
        moves = chosen.any(1) & gathering.each_validating(self._is_harmless, shielded)
        own = self.shared_floats(gathering.peers.model)
        params = trees.where(moves, shielded, own["params"])
        return own | {"params": params}, jnp.where(moves[:, None], weights, 0), scores

    def resolve(self, facts: RunFacts) -> Self:
        if not seen_directions.linear_layers(facts.trainer.model):
            raise InputError(
                "lightyear_shielded shares dense and convolution layers alone, and the model has "
                "none. Use lightyear_guarded."
            )
        return super().resolve(facts)

    def working_bytes(self, model: Model) -> int:
        inputs = seen_directions.working_bytes(model, self.images, self.positions)
        return inputs + 3 * trees.nbytes(model.shapes)

    def least_validation(self, segmentation: bool) -> int:
        return max(2, super().least_validation(segmentation))

    def _shielded(self, peer: Peer, train: Samples, mixed: Tree, key: Array) -> Tree:
        own, model = trees.floats(peer.model["params"]), peer.trainer.model
        samples = train.drawn(keys.derive(key, "images"), self.images)
        inputs = seen_directions.layer_inputs(key, model, peer.model, samples, self.positions)
        step = seen_directions.seen_step(model, inputs, trees.subtract(mixed, own), self.strength)
        return trees.add(own, step)

    def _is_harmless(self, peer: Peer, params: Tree) -> Array:
        """A paired one-sided t-test, that the loss rises by less than `margin` of itself."""
        samples, n = peer.validation, peer.validation.size
        before = peer.trainer.losses(peer.model, samples)
        rises = peer.trainer.losses(trees.merge({"params": params}, peer.model), samples) - before
        mean = samples.total(rises) / n
        error = jnp.sqrt(samples.total((rises - mean) ** 2) / (n - 1) / n)
        quantiles = jnp.asarray(stdtrit(np.arange(samples.capacity + 1) - 1, _CONFIDENCE))
        return mean + quantiles[n] * error < self.margin * jnp.abs(samples.total(before)) / n
