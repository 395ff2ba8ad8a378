"""One client's local optimisation, and its losses and gradients in evaluation mode."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array, lax
from numpy.typing import NDArray

from lightyear_jax.compute.cpu import dense
from lightyear_jax.compute.rows import even_chunk, gradient_chunk
from lightyear_jax.compute.samples import Samples, Step
from lightyear_jax.core import keys, trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.host import plugins
from lightyear_jax.models.adapter import Model, products_in
from lightyear_jax.models.divided import Divided, Names
from lightyear_jax.models.first_layer import AfterFirstLayer
from lightyear_jax.training import losses, metrics, optimizers, sample_space
from lightyear_jax.training.augment import augment
from lightyear_jax.training.options import TrainOptions

Rows = NDArray[Any]
Poison = Callable[[Array, Array], tuple[Array, Array]]


class Trainer(struct.PyTreeNode):
    """A model with its training options. Parameters are optimised in float32, whatever their type.

    Attributes:
      poison: what an attacker does to each training batch.
      steer: what it does to each of the optimiser's steps.
      after_first_layer: the rest of the model, if its first layer is best trained in sample space.
      rounds: the length of the run, if the schedule depends on it.
      amount: where clients differ, this one's epochs or steps, or in a round each one's. The
        options then have the largest.

    >>> from lightyear_jax import build
    >>> trainer = build({"train.lr": 0.5, "train.warmup": 3})[0].trainer
    >>> [float(trainer.learning_rate(round)) for round in range(5)]
    [0.125, 0.25, 0.375, 0.5, 0.5]
    """

    options: TrainOptions
    model: Model = struct.field(pytree_node=False)
    poison: Poison | None = struct.field(pytree_node=False, default=None)
    after_first_layer: AfterFirstLayer | None = struct.field(pytree_node=False, default=None)
    rounds: int | None = None
    steer: Callable[[Tree], Tree] | None = struct.field(pytree_node=False, default=None)
    amount: Array | None = None

    def learning_rate(self, round: Array | int) -> Array:
        """lr · lr_decay^t · s(t) · min(1, (t + 1)/(w + 1)), in round t from 0, with w of warm-up.

        `cosine` has s = ½(1 + cos(π (t − w)/(T − w))), and `step` has s =
        step_factor^⌊t/step_rounds⌋. An own schedule gives lr · s itself.
        """
        options, rounds = self.options, self.rounds
        schedule, warmup = options.schedule, options.warmup
        rate = schedule.function(round) if isinstance(schedule, plugins.Own) else options.lr
        rate *= jnp.power(options.lr_decay, round)
        if schedule == "cosine":
            assert rounds is not None
            done = jnp.maximum(jnp.minimum(round, rounds - 1) - warmup, 0)
            rate *= jnp.cos(jnp.pi / 2 * done / jnp.maximum(rounds - warmup, 1)) ** 2
        elif schedule == "step":
            rate *= jnp.power(options.step_factor, round // options.step_rounds)
        return jnp.asarray(rate * jnp.minimum(1, (round + 1) / (warmup + 1)) if warmup else rate)

    def steps(self, size: Any) -> Any:
        """K, the batches of a round, for a client of `size` samples."""
        unit, amount = self.options.amount
        amount = amount if self.amount is None else self.amount
        return amount * (-(-size // self.options.batch_size) if unit == "epochs" else size > 0)

    def span(self, size: Array, round: Array) -> Array:
        """Kη, for `size` samples. K steps of plain SGD move by −Kη times their mean gradient."""
        return jnp.asarray(self.steps(size) * self.learning_rate(round))

    def visits(self, sizes: Rows) -> Rows:
        """The samples that each client trains on in a round. An epoch's last batch may be short."""
        size = self.options.batch_size
        epochs, rest = np.divmod(self.steps(sizes), np.maximum(-(-sizes // size), 1))
        return np.asarray(epochs * sizes + rest * size)

    def require_plain_sgd(self, what: str) -> None:
        """For a method that reads a round's mean gradient off its update."""
        train = self.options
        if train.optimizer != "sgd" or train.momentum or train.clip_norm or not train.lr:
            raise InputError(
                f"{what} hold only under plain SGD. Set train.optimizer = sgd "
                "and train.lr above 0, and unset train.momentum and train.clip_norm."
            )

    def new_optimizer(self, variables: Variables) -> Tree:
        return self._optimizer(0).init(trees.floats(self.model.join(variables)["params"]))

    def fit(
        self,
        key: Array,
        variables: Variables,
        optimizer: Tree,
        samples: Samples,
        round: Array,
        *,
        penalty: Callable[[Tree], Array] | None = None,
        transform: Callable[..., Tree] | None = None,
        probe: Callable[[Tree, Tree], Tree] | None = None,
        one_batch: bool = False,
    ) -> tuple[Variables, Tree]:
        """Train for a round, and return the new variables and optimiser state.

        Personal parameters are trained too, but the hooks and `train.proximal` do not see them.

        Args:
          penalty: parameters -> an extra term of the loss.
          transform: gradient, or (gradient, a key of the step's own) -> what the optimiser gets.
          probe: (parameters, gradient) -> the point whose gradient is used instead, as in SAM.
          one_batch: take a single step, whatever `train.epochs` says.
        """
        shared = partial(trees.within, like=variables["params"])
        rest, variables = self.after_first_layer, self.model.join(variables)
        is_plain = not (penalty or transform or probe or one_batch or self.poison)
        if rest and is_plain and sample_space.is_exact(self.options):
            with products_in(rest.precision):
                fitted = self._fit_in_sample_space(rest, key, variables, samples, round)
            return self.model.divide(fitted), optimizer
        rule = self._optimizer(round)
        first = trees.floats(variables["params"])
        penalties = [penalty] if penalty else []
        if self.options.proximal is not None:
            penalties.append(losses.proximal(shared(first), self.options.proximal))

        @partial(jax.grad, has_aux=True)
        def gradient(params: Tree, trainer: Trainer, *batch: Any) -> tuple[Array, Variables]:
            loss, buffers = trainer._training_loss(variables, params, *batch)
            return loss + sum(penalty(shared(params)) for penalty in penalties), buffers

        def step(carry: Tree, key: Array, rows: Array, share: Array) -> Tree:
            params, buffers, optimizer = carry
            x, y = untouched = samples.batch(rows)
            if self.options.augment:
                x, y = augment(keys.derive(key, "augment"), x, y, self.options.augment)
            if self.poison:
                x, y = self.poison(x, y)
            trainer, inputs = (
                self._past_body(samples, True) if x is untouched[0] else (self, samples)
            )
            x = x if inputs is samples else inputs.batch(rows)[0]
            batch = (trainer, buffers, key, x, y, share, samples.class_weights)
            grads, buffers = gradient(params, *batch)
            if probe:
                point = probe(shared(params), shared(grads))
                grads, _ = gradient(trees.joined(point, params), *batch)
            if transform:
                edited = _with_key(transform, shared(grads), keys.derive(key, "transform"))
                grads = trees.joined(edited, grads)
            updates, optimizer = rule.update(grads, optimizer, params)
            if self.steer:
                updates = trees.joined(self.steer(shared(updates)), updates)
            updates = updates if samples.lockstep else dense.updated_last(updates)
            return optax.apply_updates(params, updates), buffers, optimizer

        optimizer = optimizers.reseeded(optimizer, keys.derive(key, "optimizer"))
        start = (first, _buffers(variables), optimizer)
        params, buffers, optimizer = self._epochs(step, start, key, samples, one_batch)
        fitted = {**buffers, "params": trees.merge(params, variables["params"])}
        return self.model.divide(fitted), optimizer

    def fit_only(
        self, names: Names, key: Array, variables: Variables, samples: Samples, round: Array
    ) -> Variables:
        """Train the parameters `names` with a fresh optimiser. No other is differentiated."""
        joined = self.model.join(variables)
        others = frozenset(trees.named_leaves({"params": joined["params"]})) - names
        model = Divided(self.model, others).holding(joined)
        trainer, free = self.replace(model=model, after_first_layer=None), model.divide(joined)
        if steer := self.steer:
            still = trees.zeros_like(trees.floats(variables["params"]))
            trainer = trainer.replace(
                steer=lambda step: trees.within(steer(trees.joined(step, still)), step)
            )
        fitted, _ = trainer.fit(key, free, trainer.new_optimizer(free), samples, round)
        return self.model.divide(trees.joined(fitted, joined))

    def with_options(self, **changes: Any) -> "Trainer":
        """New `epochs` or `steps` take the place of both."""
        if changes.keys() & {"epochs", "steps"}:
            options = self.options.replace(**{"steps": None} | changes)
            return self.replace(options=options, amount=None)
        return self.replace(options=self.options.replace(**changes))

    def loss(self, variables: Variables, samples: Samples) -> Array:
        """The mean loss in evaluation mode; NaN on an empty split."""
        mean = samples.total(self.losses(variables, samples)) / jnp.maximum(samples.size, 1)
        return jnp.where(samples.size > 0, mean, jnp.nan)

    def losses(self, variables: Variables, samples: Samples, errors: float = 0) -> Array:
        """[capacity]: each sample's loss in evaluation mode, plus `errors` times its soft error."""
        (trainer, samples), weights = self._past_body(samples), samples.class_weights
        return jnp.asarray(
            samples.map(lambda x, y: trainer._losses(variables, weights, x, y, errors))
        )

    def calibration(self, variables: Variables, samples: Samples) -> Array:
        """[3]: accuracy, expected calibration error, and mean confidence."""
        return metrics.calibration(*self.model.predictor(variables, samples))

    def gradient(self, variables: Variables, samples: Samples) -> Tree:
        """The gradient of `loss` in the float parameters, summed a chunk at a time."""
        most = self.model.differentiated(samples.chunk or 1) if samples.lockstep else None
        chunk = gradient_chunk(samples.x.shape[1:], samples.capacity, most)
        trainer, samples = self._past_body(samples)

        def chunk_loss(params: Tree, index: Array) -> Array:
            rows = index * chunk + jnp.arange(chunk)
            model = trees.merge({"params": params}, variables)
            x, y = samples.batch(jnp.minimum(rows, samples.size - 1))
            values = trainer._losses(model, samples.class_weights, x, y)
            return jnp.where(rows < samples.size, values, 0).sum() / samples.size

        return _summed_gradient(chunk_loss, variables, -(-samples.walked // chunk))

    def training_gradient(self, key: Array, variables: Variables, samples: Samples) -> Tree:
        """As `gradient`, but in training mode, over the samples' batches in their own order."""
        size = self.options.batch_size
        fitting = self.model.differentiated(samples.chunk or 1) // size if samples.lockstep else 0
        together = even_chunk(-(-samples.capacity // size), max(1, fitting))
        trainer, samples = self._past_body(samples, trains=True)

        def batch_loss(params: Tree, index: Array) -> Array:
            places = index * size + jnp.arange(size)
            x, y = samples.batch(places % samples.size)
            batch = (jax.random.fold_in(key, index), x, y, (places < samples.size) / samples.size)
            buffers, weights = _buffers(variables), samples.class_weights
            return trainer._training_loss(variables, params, buffers, *batch, weights)[0]

        def chunk_loss(params: Tree, index: Array) -> Array:
            indices = index * together + jnp.arange(together)
            return jax.vmap(batch_loss, (None, 0))(params, indices).sum()

        chunks = -(-samples.walked // (together * size))
        return _summed_gradient(chunk_loss if together > 1 else batch_loss, variables, chunks)

    def _past_body(self, samples: Samples, trains: bool = False) -> tuple["Trainer", Samples]:
        model, samples = self.model.past_body(samples, trains)
        return self.replace(model=model), samples

    def _epochs(
        self, step: Step, carry: Tree, key: Array, samples: Samples, one_batch: bool = False
    ) -> Tree:
        unit, amount = self.options.amount
        if self.amount is not None and self.amount.ndim:
            raise InputError(
                f"train.{unit} differs by client, and this trainer is no one client's. Train in "
                "round.train, or choose an amount with trainer.with_options."
            )
        if not one_batch and (unit == "steps" or self.amount is not None):
            most = self.replace(amount=None).steps(samples.capacity)
            counts = (self.steps(samples.size), most)
            return samples.fold_steps(step, carry, key, self.options.batch_size, *counts)

        def epoch(index: Array, carry: Tree) -> Tree:
            own = jax.random.fold_in(key, index)
            return samples.fold(step, carry, own, self.options.batch_size, one_batch)

        return lax.fori_loop(0, 1 if one_batch else amount, epoch, carry)

    def _fit_in_sample_space(
        self,
        rest: AfterFirstLayer,
        key: Array,
        variables: Variables,
        samples: Samples,
        round: Array,
    ) -> Variables:
        weights, rate = variables["params"], self.learning_rate(round)
        images, labels = samples.batch(slice(None))
        space = sample_space.SampleSpace.of(images, trees.named_leaves(weights)[rest.weight])
        loss = partial(self.replace(model=rest)._training_loss, variables)
        gradient = jax.grad(loss, argnums=(0, 3), has_aux=True)

        def step(carry: Tree, key: Array, rows: Array, share: Array) -> Tree:
            params, buffers, moves = carry
            batch = (key, space.results(moves, rows), labels[rows], share, samples.class_weights)
            (grads, slopes), buffers = gradient(params, buffers, *batch)
            return trees.add(params, grads, -rate), buffers, moves.at[rows].add(-rate * slopes)

        start = (trees.floats(rest.without_weight(weights)), _buffers(variables), space.unmoved)
        params, buffers, moves = self._epochs(step, start, key, samples)
        weights = trees.merge(rest.with_weight(weights, space.moved_weight(moves)), weights)
        return {**buffers, "params": trees.merge(params, weights)}

    def _losses(
        self, variables: Variables, weights: Array | None, x: Array, y: Array, errors: float = 0
    ) -> Array:
        logits = self.model.logits(variables, x)
        values = losses.per_image(logits, y, weights, self.options)
        return values + errors * losses.soft_errors(logits, y, weights, 0.5) if errors else values

    def _training_loss(
        self, like: Variables, params: Tree, buffers: Variables, *batch: Any
    ) -> tuple[Array, Variables]:
        key, x, y, share, class_weights = batch
        weights = trees.merge(params, like["params"])
        if self.options.precision == "bfloat16":
            x = x.astype(jnp.bfloat16) if jnp.issubdtype(x.dtype, jnp.floating) else x
            weights = jax.tree.map(
                lambda old, new: old if new is None else new.astype(jnp.bfloat16), weights, params
            )
        logits, updated = self.model.train({**buffers, "params": weights}, x, key)
        values = losses.per_image(logits, y, class_weights, self.options)
        return jnp.sum(jnp.where(share > 0, share * values, 0)), _buffers(updated)

    def _optimizer(self, round: Array | int) -> Any:
        options = self.options
        extras = (options.momentum, options.weight_decay, options.clip_norm)
        return optimizers.create(options.optimizer, self.learning_rate(round), *extras)


def _with_key(transform: Callable[..., Tree], grads: Tree, key: Array) -> Tree:
    """`transform(grads)`, or `transform(grads, key)` if it requires a second argument."""
    return transform(grads, **dict.fromkeys(plugins.required(transform)[1:2], key))


def _summed_gradient(
    loss: Callable[[Tree, Array], Array], variables: Variables, count: Array | int
) -> Tree:
    """The gradient of Σ loss(float parameters, index), over `count` indices."""
    params, gradient = trees.floats(variables["params"]), jax.grad(loss)
    return lax.fori_loop(
        0,
        count,
        lambda index, total: trees.add(total, gradient(params, index)),
        trees.zeros_like(params),
    )


def _buffers(variables: Variables) -> Variables:
    return {name: tree for name, tree in variables.items() if name != "params"}
