"""What NTK-DFL and NTK-FL share: evolving a model on several clients' samples."""

import math
from typing import Self

from jax import Array

from lightyear_jax import InputError, kernels
from lightyear_jax.methods import (
    Algorithm,
    Effort,
    Facts,
    Model,
    Needs,
    Pooled,
    Pooling,
    Variables,
    option,
    payload,
    resolved,
    trees,
)

MAX_SIDE = 46_000  # a kernel's entries must be countable in 32 bits


class KernelMethod(Algorithm, kernels.Evolution):
    """A method that trains by kernel evolution. η is `train.lr`.

    >>> KernelMethod().needs.train_keys
    'rate'
    """

    batches: int = option(1, "Jacobian batching: evolve on this many parts in turn", ge=1)
    subsample: int = option(1, "use one in this many samples a round", ge=1)
    projection: int | None = option(None, "project the inputs to this many dimensions", ge=1)
    pooling: Pooling = resolved()

    @property
    def needs(self) -> Needs:
        return Needs(
            trains=False,
            train_keys="rate",
            defaults={"train.lr": 0.01, "train.lr_decay": math.exp(-0.07)},
            batch_stats="local",
            projection=self.projection,
            work_bytes=self._kernel_bytes,
        )

    def pooling_for(self, facts: Facts, members: int) -> Self:
        """What `resolve` gives, where the samples of so many clients at most enter one kernel."""
        reason = "an NTK method's traffic is Jacobians. Set method.top_k or method.bits."
        facts.refuse(reason, "compression")
        if facts.task != "classification":
            raise InputError(
                f"NTK methods train classifiers, and the data has {facts.task.labels}. "
                "Choose another."
            )
        if facts.model.personal:
            raise InputError(
                "model.personal has no meaning here: others need all of a model's weights to take "
                "its Jacobian. Unset it, or choose another method."
            )
        self.check()
        if facts.differentiable and self.solver != "expm":
            raise InputError(
                "compute.differentiable needs an evolution of a fixed length and a finite "
                "derivative. Set method.loss = squared and method.solver = expm."
            )
        if self.batches * self.subsample > facts.train_sizes.max():
            raise InputError(
                f"method.batches × method.subsample exceeds the {facts.train_sizes.max()} "
                "samples of the largest client. Lower one of them."
            )
        planned = self.replace(pooling=Pooling.of(facts, members, self.batches, self.subsample))
        side, needed = planned.pooling.sides[-1], planned._kernel_bytes(facts)
        if side > MAX_SIDE or needed > facts.budget:
            raise InputError(
                f"A kernel over {side:,} samples of {members} clients needs about "
                f"{needed / 1e9:.3g} GB. The budget is {facts.budget / 1e9:.3g} GB, and the "
                f"limit {MAX_SIDE:,} samples. Lower data.samples_per_client or "
                "topology.degree, or raise method.batches or method.subsample."
            )
        return planned

    def evolved(
        self, network: Model, pooled: Pooled, model: Variables, lr: Array
    ) -> tuple[Variables, Array]:
        """The model after an evolution on each part of a pool, and the t chosen for each."""
        network, pooled = pooled.past_body(network)

        def on_part(
            model: Variables, x: Array, y: Array, senders: Array
        ) -> tuple[Variables, Array]:
            return self.evolve(network, model, x, y, senders, pooled.foreign, self.pooling.most, lr)

        return pooled.scan(on_part, model)

    def effort(self, facts: Facts, usual: Effort) -> Effort:
        used = -(-facts.train_sizes // self.subsample)
        size = used * float(self.sample_bytes(facts.model))
        return Effort(used * self.jacobian_work(facts.model), size)

    def weights_bytes(self, model: Model) -> int:
        """For each part the weights go out over each link, and the samples' Jacobians come back."""
        return self.batches * (payload(model.shapes["params"]) + self.range_bytes(model))

    def jacobian_work(self, model: Model) -> float:
        """Of one sample: a forward pass, and for each class a backward one, or half for factors."""
        return (1 + model.classes * (1 if self.send == "factors" else 2)) / 3

    def kernel_work(self, model: Model, samples: Array) -> Array:
        """Each pair of a part's samples takes a product for each number that one of them sent."""
        layers = model.whole.anatomy.linear_layers(model.whole.anatomy.parameters())
        forward = sum(layer.positions * layer.fan_in * layer.fan_out for layer in layers)
        numbers = 8 * self.sample_bytes(model) / (self.bits or 32)
        cost = numbers / (2 * self.batches * 3 * max(forward, trees.count(model.shapes["params"])))
        return cost * samples * samples

    def _kernel_bytes(self, facts: Facts) -> int:
        return self.work_bytes(facts.model, self.pooling.sides[-1], self.pooling.most)
