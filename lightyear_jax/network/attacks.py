"""Attacks. Only the copy that an attacker sends is corrupted; its own model trains normally."""

from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.compute.mapping import ClientAxis
from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.options import Options, option
from lightyear_jax.core.trees import Tree
from lightyear_jax.models.adapter import Model
from lightyear_jax.training.metrics import Predict


class Attack(Options):
    """Nobody attacks."""

    poisons_data: ClassVar[bool] = False
    reads_updates: ClassVar[bool] = False
    measure_name: ClassVar[str | None] = None

    def check(self, model: Model) -> None:
        """Refuse a model on which the attack has no meaning."""

    def poison(self, x: Array, y: Array, classes: int) -> tuple[Array, Array]:
        """A batch as the attacker trains on it."""
        return x, y

    def corrupt(
        self,
        model: Model,
        axis: ClientAxis,
        keys: Array,
        start: Tree,
        trained: Tree,
        attackers: Array,
        honest: Array,
    ) -> Tree:
        """The stack that is sent, from stacks of float variables before and after training."""
        return trained

    def measure(self, predict: Predict, samples: Samples) -> Array:
        """A targeted attack's effect on one model, reported as `measure_name`."""
        raise NotImplementedError


class ModelAttack(Attack):
    """An attack that forges the weights."""

    negative_variance: bool = option(False, "let BatchNorm variances go negative")

    def observe(self, start: Tree, trained: Tree, honest: Array) -> Tree:
        """What the attackers learn from the honest clients."""
        return None

    def forge(self, key: Array, own: Tree, observed: Tree, model: Model) -> Tree:
        raise NotImplementedError

    def corrupt(
        self,
        model: Model,
        axis: ClientAxis,
        keys: Array,
        start: Tree,
        trained: Tree,
        attackers: Array,
        honest: Array,
    ) -> Tree:
        # A cohort may hold no honest client. The attackers then observe each other.
        observed = self.observe(start, trained, jnp.where(honest.any(), honest, attackers))

        def repair(path: Any, leaf: Array) -> Array:
            is_variance = trees.path_name(path).endswith("/var") and path[0].key != "params"
            return jnp.abs(leaf) if is_variance and not self.negative_variance else leaf

        def send(key: Array, own: Tree, attacks: Array, observed: Tree) -> Tree:
            def forged() -> Tree:
                return jax.tree.map_with_path(repair, self.forge(key, own, observed, model))

            return lax.cond(attacks, forged, lambda: own)

        return axis.map(send, keys, trained, attackers, shared=(observed,))


class Noise(ModelAttack):
    """θ ⊙ (1 + s z), or θ + s z, for standard normal z."""

    scale: float = option(1.205, "s", ge=0)
    additive: bool = option(False, "add the noise, as the paper says, unlike its code")

    def forge(self, key: Array, own: Tree, observed: Tree, model: Model) -> Tree:
        def noisy(key: Array, leaf: Array) -> Array:
            noise = self.scale * jax.random.normal(key, leaf.shape, leaf.dtype)
            return leaf + (noise if self.additive else leaf * noise)

        return trees.map_random(noisy, key, own)


class SignFlip(ModelAttack):
    """−a θ."""

    scale: float = option(1.0, "a")

    def forge(self, key: Array, own: Tree, observed: Tree, model: Model) -> Tree:
        return trees.scale(own, -self.scale)


class Random(ModelAttack):
    """A fresh initialisation, new each round."""

    def forge(self, key: Array, own: Tree, observed: Tree, model: Model) -> Tree:
        fresh = trees.floats(model.init(key))
        return {collection: fresh[collection] for collection in own}


class Dynamic(Noise):
    """noise, sign_flip or random, drawn each round by each attacker."""

    def forge(self, key: Array, own: Tree, observed: Tree, model: Model) -> Tree:
        choice, key = jax.random.split(key)
        attacks = (Noise(scale=self.scale, additive=self.additive), SignFlip(), Random())
        branches = [lambda attack=a: attack.forge(key, own, observed, model) for a in attacks]
        return lax.switch(jax.random.randint(choice, (), 0, len(attacks)), branches)


class Head(ModelAttack):
    """θ with its final layer times −5, which the logits score cannot see."""

    scale: float = option(-5.0, "factor on the final layer")

    def forge(self, key: Array, own: Tree, observed: Tree, model: Model) -> Tree:
        head = model.final_parameters

        def scaled(path: Any, leaf: Array) -> Array:
            return self.scale * leaf if trees.path_name(path) in head else leaf

        return {**own, "params": jax.tree.map_with_path(scaled, own["params"])}


class Ipm(ModelAttack):
    """The honest clients' mean starting point, minus ε times their mean update."""

    reads_updates: ClassVar[bool] = True

    epsilon: float = option(2.0, "ε")

    def observe(self, start: Tree, trained: Tree, honest: Array) -> Tree:
        before, after = (trees.weighted_sum(s, honest / honest.sum()) for s in (start, trained))
        return trees.add(before, trees.subtract(after, before), -self.epsilon)

    def forge(self, key: Array, own: Tree, observed: Tree, model: Model) -> Tree:
        return observed


class Alie(ModelAttack):
    """The honest mean minus z honest standard deviations, a coordinate at a time."""

    z: float = option(1.0, "how many standard deviations")

    def observe(self, start: Tree, trained: Tree, honest: Array) -> Tree:
        def shifted(stack: Array) -> Array:
            mean = trees.weighted_sum(stack, honest / honest.sum())
            variance = trees.weighted_sum((stack - mean[None]) ** 2, honest / honest.sum())
            return jnp.asarray(mean - self.z * jnp.sqrt(variance))

        return jax.tree.map(shifted, trained)

    def forge(self, key: Array, own: Tree, observed: Tree, model: Model) -> Tree:
        return observed


class NonFinite(ModelAttack):
    """Every weight NaN, infinite, or one given number."""

    value: Literal["nan", "inf"] | float = option("nan", "what to send, such as 1e30")

    def forge(self, key: Array, own: Tree, observed: Tree, model: Model) -> Tree:
        return jax.tree.map(lambda leaf: jnp.full_like(leaf, float(self.value)), own)


class LabelFlip(Attack):
    """The round's starting model, trained on the labels C − 1 − y."""

    poisons_data: ClassVar[bool] = True

    def poison(self, x: Array, y: Array, classes: int) -> tuple[Array, Array]:
        return x, classes - 1 - y


class Backdoor(Attack):
    """The round's starting model, trained to map a bright corner patch to one class."""

    poisons_data: ClassVar[bool] = True
    measure_name: ClassVar[str | None] = "attack_success"

    target: int = option(0, "the class that the patch should give", ge=0)
    patch: int = option(3, "side of the patch, in pixels", ge=1)
    share: float = option(0.5, "share of each batch that is patched", gt=0, le=1)

    def check(self, model: Model) -> None:
        _check_target(self.target, model)
        if self.patch >= min(model.input_shape[:2]):
            raise InputError(
                f"attack.patch = {self.patch} covers an image of {model.input_shape}. Lower it."
            )

    def poison(self, x: Array, y: Array, classes: int) -> tuple[Array, Array]:
        chosen = jnp.diff(jnp.floor(jnp.arange(len(x) + 1) * self.share)) > 0
        return trees.where(chosen, self._patched(x), x), trees.where(chosen, self.target + 0 * y, y)

    def measure(self, predict: Predict, samples: Samples) -> Array:
        """How often the patch turns another class into the target."""
        return _rate(lambda x: predict(self._patched(x)), samples, self.target, members=False)

    def _patched(self, x: Array) -> Array:
        return x.at[:, -self.patch :, -self.patch :].set(3.0)  # in standard deviations


class ClassDrop(ModelAttack):
    """θ with one class's bias at −10,000."""

    measure_name: ClassVar[str | None] = "target_recall"

    target: int = option(0, "the class to suppress", ge=0)

    def check(self, model: Model) -> None:
        _check_target(self.target, model)
        self._bias(model)

    def forge(self, key: Array, own: Tree, observed: Tree, model: Model) -> Tree:
        def lowered(path: Any, leaf: Array) -> Array:
            is_bias = trees.path_name(path) == self._bias(model)
            return leaf.at[self.target].set(-1e4) if is_bias else leaf

        return {**own, "params": jax.tree.map_with_path(lowered, own["params"])}

    def measure(self, predict: Predict, samples: Samples) -> Array:
        return _rate(predict, samples, self.target, members=True)

    def _bias(self, model: Model) -> str:
        leaves = trees.named_leaves(model.shapes["params"])
        biases = [name for name in model.final_parameters if leaves[name].shape == (model.classes,)]
        if len(biases) != 1:
            raise InputError(
                "class_drop needs a final layer with one bias a class, and this model has none. "
                "Choose another attack.name."
            )
        return biases[0]


ATTACKS: dict[str, type[Attack]] = {
    "none": Attack,
    "noise": Noise,
    "sign_flip": SignFlip,
    "random": Random,
    "dynamic": Dynamic,
    "head": Head,
    "label_flip": LabelFlip,
    "ipm": Ipm,
    "alie": Alie,
    "nan": NonFinite,
    "backdoor": Backdoor,
    "class_drop": ClassDrop,
}


def _check_target(target: int, model: Model) -> None:
    if target >= model.classes:
        raise InputError(f"attack.target = {target} is no class. Give 0 to {model.classes - 1}.")


def _rate(predict: Predict, samples: Samples, target: int, members: bool) -> Array:
    """The share of the target class's members, or of its non-members, predicted as the target."""

    def tally(x: Array, y: Array) -> Array:
        logits = predict(x)
        counted = ((y == target) == members) & (y < logits.shape[-1])  # masks may ignore pixels
        facts = jnp.stack([counted & (logits.argmax(-1) == target), counted], axis=1)
        return facts.reshape(len(x), 2, -1).sum(-1, dtype=jnp.float32)

    hits, counted = samples.total(samples.map(tally))
    return jnp.asarray(hits / counted)
