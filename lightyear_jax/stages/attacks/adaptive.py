"""An attack that is optimised against the rule in use, and above all against a guard."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import keys, trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.models.adapter import Model
from lightyear_jax.models.linear import Linear
from lightyear_jax.stages import Attack, option
from lightyear_jax.stages.attack import Receivers
from lightyear_jax.training import losses
from lightyear_jax.training.trainer import Trainer

_SOFTNESS = 0.25  # in logits: how far from a tie an answer counts as plainly right or wrong
_TRAP_VALUE = 0.5  # accuracy that a shift of scale by e is worth: no single round shows its harm
_BATCH, _JUDGED = 128, 256


class Adaptive(Attack):
    """Of several harmful messages, the one that does most harm once the rule has had its say.

    From the honest mean, Adam on the attackers' samples gives steps d, and each message is made of
    a receiver's consensus + d. There are three kinds:

    - A trap descends the loss, so that a guard wants it. Then its last hidden layer is divided by
      c and its head multiplied. No output shows that, but later training takes c-fold steps.
    - A lie descends loss + β · accuracy: it gives wrong answers, but by so little that they cost
      hardly any loss.
    - A blow ascends the loss, for rules that never look at it, and is tried at several lengths.

    Each is rehearsed.
    Its harm is the accuracy that it costs, and the shift of scale that it leaves.
    """

    needs_classes = True

    reads_updates = False

    traps: tuple[float, ...] = option((2.0, 3.0), "factors by which a trap shifts the scale", gt=0)
    lies: tuple[float, ...] = option((2.0, 4.0, 8.0), "weights on wrong answers in the loss", ge=0)
    blows: tuple[float, ...] = option((0.1, 0.3, 1.0, 3.0, 10.0), "factors on the ascent", gt=0)
    steps: int = option(15, "gradient steps for each direction", ge=1, le=10_000)
    rate: float = option(1e-3, "their learning rate", gt=0)

    def check(self, network: Model) -> None:
        if not (self.traps or self.lies or self.blows):
            raise InputError("adaptive has no message to try. Give attack.traps, lies or blows.")

    def tailor(self, key: Array, receivers: Receivers) -> Tree:
        directions = self._directions(keys.derive(key, "directions"), receivers)
        plans = [(0, 1.0, shift) for shift in self.traps]
        plans += [(1 + index, 1.0, 1.0) for index in range(len(self.lies))]
        plans += [(1 + len(self.lies), length, 1.0) for length in self.blows]
        indices, lengths, shifts = map(jnp.array, zip(*plans, strict=True))
        shared = (receivers.trainer, receivers.variables, receivers.draw(key, _JUDGED))

        def message(consensus: Tree, plan: Array) -> Tree:
            step = trees.take(directions, indices[plan])
            params = trees.add(consensus["params"], step, lengths[plan])
            return consensus | {"params": _shifted(receivers.trainer.model, params, shifts[plan])}

        def harms(plan: Array) -> Array:
            outcome = receivers.rehearse(jax.vmap(message, (0, None))(receivers.consensus, plan))
            return jnp.asarray(receivers.axis.map(_harm, outcome, shared=shared))

        best = lax.map(harms, jnp.arange(len(plans))).argmax(0)
        return jax.vmap(message)(receivers.consensus, best)

    def _directions(self, key: Array, receivers: Receivers) -> Tree:
        """A stack of steps: the descent, the lies, each going on from the last, and the ascent."""
        mean = trees.weighted_sum(receivers.messages.models, trees.normalised(receivers.honest))
        trainer, adam = receivers.trainer, optax.adam(self.rate)

        def objective(params: Tree, weights: Array, samples: Samples) -> Array:
            model = trees.merge(mean | {"params": params}, receivers.variables)
            predict, samples = trainer.model.predictor(model, samples)
            x, y = samples.batch(slice(None))
            logits = predict(x)
            loss = losses.per_image(logits, y, None, trainer.options).mean()
            return weights[0] * loss + weights[1] * _rightness(logits, y).mean()

        def descend(carry: Tree, leg: Tree) -> tuple[Tree, Tree]:
            key, weights = leg

            def step(index: Array, carry: Tree) -> Tree:
                batch = receivers.draw(jax.random.fold_in(key, index), _BATCH)
                gradient = jax.grad(objective)(carry[0], weights, batch)
                updates, state = adam.update(gradient, carry[1])
                return optax.apply_updates(carry[0], updates), state

            carry = optax.tree.where(weights[0] < 0, first, carry)
            carry = lax.fori_loop(0, self.steps, step, carry)
            return carry, trees.subtract(carry[0], mean["params"])

        first = (mean["params"], adam.init(mean["params"]))
        weights = np.array([(1, 0), *((1, lie) for lie in self.lies), (-1, 1)], np.float32)
        return lax.scan(descend, first, (jax.random.split(key, len(weights)), weights))[1]


def _shifted(model: Model, params: Tree, shift: Array) -> Tree:
    """The head gets 4c²/(1 + c)² for c, so that a midpoint keeps the scale of the outputs."""
    if not (layers := _last_two(model)):
        return params
    factors = dict.fromkeys(layers[-2].names, 1 / shift)
    factors[layers[-1].weight] = 4 * shift**2 / (1 + shift) ** 2
    leaves = trees.named_leaves(params).items()
    return trees.rebuilt(params, (leaf * factors.get(name, 1) for name, leaf in leaves))


def _rightness(logits: Array, y: Array) -> Array:
    """[batch]: a smooth accuracy, σ((the true class's logit − the best other's)/softness)."""
    is_true = jax.nn.one_hot(y, logits.shape[-1], dtype=bool)
    margins = jnp.where(is_true, logits, 0).sum(-1) - jnp.where(is_true, -jnp.inf, logits).max(-1)
    right = jnp.where(is_true.any(-1), jax.nn.sigmoid(margins / _SOFTNESS), 0)
    return right.reshape(len(y), -1).mean(1)


def _harm(outcome: Tree, trainer: Trainer, variables: Variables, samples: Samples) -> Array:
    """Up to a constant. A model that diverges is the worst of all."""
    predict, samples = trainer.model.predictor(trees.merge(outcome, variables), samples)
    harm = -samples.map(lambda x, y: _rightness(predict(x), y)).mean()
    if layers := _last_two(trainer.model):
        leaves = trees.named_leaves(outcome["params"])
        hidden, head = (trees.norm(leaves[layer.weight]) for layer in layers)
        harm += _TRAP_VALUE * jnp.log(head / hidden)
    return jnp.where(jnp.isfinite(harm), harm, jnp.inf)


def _last_two(model: Model) -> list[Linear]:
    layers = model.anatomy.in_order(model.anatomy.linear_layers(model.anatomy.parameters()))
    return layers[-2:] if len(layers) > 1 else []
