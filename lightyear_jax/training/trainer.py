"""One client's local optimisation, and its losses and gradients in evaluation mode."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array, lax

from lightyear_jax.core import keys, trees
from lightyear_jax.core.federation import Samples
from lightyear_jax.core.rows import chunk_for
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.models.adapter import Model
from lightyear_jax.training import losses
from lightyear_jax.training.augment import augment
from lightyear_jax.training.options import TrainOptions

Poison = Callable[[Array, Array], tuple[Array, Array]]


class Trainer(struct.PyTreeNode):
    """A model with its training options. Parameters are optimised in float32, whatever their type.

    Attributes:
      poison: what an attacker does to each training batch.
    """

    options: TrainOptions
    model: Model = struct.field(pytree_node=False)
    poison: Poison | None = struct.field(pytree_node=False, default=None)

    def learning_rate(self, round: Array | int) -> Array:
        return jnp.asarray(self.options.lr * jnp.power(self.options.lr_decay, round))

    def steps(self, samples: Samples) -> Array:
        """How many steps a round takes."""
        return self.options.epochs * -(-samples.size // self.options.batch_size)

    def new_optimizer(self, variables: Variables) -> Tree:
        return self._optimizer(0).init(trees.floats(variables["params"]))

    def fit(
        self,
        key: Array,
        variables: Variables,
        optimizer: Tree,
        samples: Samples,
        round: Array,
        *,
        penalty: Callable[[Tree], Array] | None = None,
        transform: Callable[[Tree], Tree] | None = None,
        probe: Callable[[Tree, Tree], Tree] | None = None,
        one_batch: bool = False,
    ) -> tuple[Variables, Tree]:
        """Train for a round, and return the new variables and optimiser state.

        Args:
          penalty: parameters -> an extra term of the loss.
          transform: gradient -> the gradient that the optimiser is given.
          probe: (parameters, gradient) -> the point whose gradient is used instead, as in SAM.
          one_batch: take a single step, whatever `train.epochs` says.
        """
        rule = self._optimizer(round)
        gradient = jax.grad(partial(self._training_loss, penalty, variables), has_aux=True)

        def step(carry: Tree, key: Array, x: Array, y: Array, share: Array) -> Tree:
            params, buffers, optimizer = carry
            if self.options.augment:
                x, y = augment(keys.derive(key, "augment"), x, y, self.options.augment)
            if self.poison:
                x, y = self.poison(x, y)
            batch = (buffers, key, x, y, share, samples.class_weights)
            grads, buffers = gradient(params, *batch)
            if probe:
                grads, _ = gradient(probe(params, grads), *batch)
            updates, optimizer = rule.update(
                transform(grads) if transform else grads, optimizer, params
            )
            return optax.apply_updates(params, updates), buffers, optimizer

        def epoch(index: Array, carry: Tree) -> Tree:
            return self.fold_batches(
                step, carry, jax.random.fold_in(key, index), samples, one_batch
            )

        start = (trees.floats(variables["params"]), _buffers(variables), optimizer)
        epochs = 1 if one_batch else self.options.epochs
        params, buffers, optimizer = lax.fori_loop(0, epochs, epoch, start)
        return {**buffers, "params": trees.merge(params, variables["params"])}, optimizer

    def fold_batches(
        self,
        step: Callable[..., Tree],
        carry: Tree,
        key: Array,
        samples: Samples,
        one_batch: bool = False,
    ) -> Tree:
        """`carry = step(carry, key, x, y, share)` over one shuffled pass of the real samples.

        A partial batch is filled with the client's own images, so that BatchNorm sees only real
        ones. `share` is each row's weight in the batch's mean: zero for the fillers.
        """
        size = self.options.batch_size
        order = keys.shuffled(keys.derive(key, "order"), samples.size, samples.capacity)

        def body(index: Array, carry: Tree) -> Tree:
            places = index * size + jnp.arange(size)
            x, y = samples.batch(order[places % jnp.maximum(samples.size, 1)])
            share = trees.normalised((places < samples.size).astype(x.dtype))
            return step(carry, keys.derive(key, "step", index), x, y, share)

        batches = -(-samples.size // size)
        return lax.fori_loop(0, jnp.minimum(batches, 1) if one_batch else batches, body, carry)

    def loss(self, variables: Variables, samples: Samples) -> Array:
        """The mean loss in evaluation mode; NaN on an empty split."""
        values = samples.map(partial(self._losses, variables, samples.class_weights))
        return samples.total(values) / samples.size

    def gradient(self, variables: Variables, samples: Samples) -> Tree:
        """The gradient of `loss` in the float parameters, summed a chunk at a time."""
        chunk = min(samples.capacity, 2 * chunk_for(samples.x.shape[1:]))

        def chunk_loss(params: Tree, index: Array) -> Array:
            rows = index * chunk + jnp.arange(chunk)
            model = trees.merge({"params": params}, variables)
            x, y = samples.batch(jnp.minimum(rows, samples.size - 1))
            values = self._losses(model, samples.class_weights, x, y)
            return jnp.where(rows < samples.size, values, 0).sum() / samples.size

        params = trees.floats(variables["params"])
        gradient = jax.grad(chunk_loss)
        return lax.fori_loop(
            0,
            -(-samples.size // chunk),
            lambda index, total: trees.add(total, gradient(params, index)),
            trees.zeros_like(params),
        )

    def _losses(self, variables: Variables, weights: Array | None, x: Array, y: Array) -> Array:
        return losses.per_image(self.model.logits(variables, x), y, weights, self.options)

    def _training_loss(
        self,
        penalty: Callable[[Tree], Array] | None,
        like: Variables,
        params: Tree,
        buffers: Variables,
        *batch: Any,
    ) -> tuple[Array, Variables]:
        key, x, y, share, class_weights = batch
        weights = trees.merge(params, like["params"])
        if self.options.precision == "bfloat16":
            x = x.astype(jnp.bfloat16)
            weights = jax.tree.map(
                lambda old, new: old if new is None else new.astype(x.dtype), weights, params
            )
        logits, updated = self.model.train({**buffers, "params": weights}, x, key)
        values = losses.per_image(logits, y, class_weights, self.options)
        loss = jnp.sum(jnp.where(share > 0, share * values, 0))
        return loss + (penalty(params) if penalty else 0), _buffers(updated)

    def _optimizer(self, round: Array | int) -> Any:
        options, rate = self.options, self.learning_rate(round)
        stages = [] if options.clip_norm is None else [optax.clip_by_global_norm(options.clip_norm)]
        decay = options.weight_decay
        extras: dict[str, Any] = {} if options.momentum is None else {"momentum": options.momentum}
        if options.optimizer in ("adamw", "lion"):
            extras["weight_decay"] = 0.0 if decay is None else decay
        elif decay is not None:
            stages.append(optax.add_decayed_weights(decay))
        return optax.chain(*stages, getattr(optax, options.optimizer)(rate, **extras))


def _buffers(variables: Variables) -> Variables:
    return {name: tree for name, tree in variables.items() if name != "params"}
