"""Kernel evolution on Jacobians that several clients send: its options, memory and bytes."""

from typing import Literal

import jax
from jax import Array

from lightyear_jax.compute.coding import sparse_bits
from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.options import Options, option
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.kernels import evolution
from lightyear_jax.kernels.compressed_jacobians import JacobianCodec
from lightyear_jax.kernels.network_function import Network
from lightyear_jax.kernels.ntk import Backend
from lightyear_jax.kernels.structured import DEFAULT_BUDGET
from lightyear_jax.models.adapter import Model


class Evolution(Options):
    """The options of `evolve`, and how a sample's Jacobian travels to where its kernel is formed.

    >>> from lightyear_jax import build
    >>> model = build({"model.hidden": 1})[0].trainer.model  # 805 weights and 10 classes
    >>> Evolution().sample_bytes(model), Evolution(bits=8).sample_bytes(model)
    (32244, 8094)
    """

    steps: tuple[int, ...] = option(
        evolution.STEPS, "the numbers of steps to choose among", ge=1, le=1_000_000
    )
    loss: evolution.Loss = option("cross_entropy", "the loss that the outputs descend")
    solver: evolution.Solver = option(
        "auto", "chebyshev; or for squared loss eigh, which is auto, or expm"
    )
    tolerance: float = option(
        evolution.TOLERANCE, "relative error of a chebyshev step", ge=1e-6, lt=1
    )
    backend: Backend = option("auto", "how the kernel is computed")
    top_k: float | None = option(None, "share of each Jacobian tensor that is sent", gt=0, le=1)
    bits: int | None = option(None, "quantise each Jacobian tensor to this many bits", ge=1, le=24)
    send: Literal["jacobian", "factors"] = option(
        "jacobian", "or each layer's inputs and sensitivities, whose product it is"
    )

    @property
    def codec(self) -> JacobianCodec | None:
        compressed = self.top_k is not None or self.bits is not None
        return JacobianCodec(self.top_k, self.bits) if compressed else None

    def check(self) -> None:
        """Refuse options that contradict each other."""
        evolution.check_settings(self.steps, self.loss, self.solver)
        if self.codec and self.backend != "auto":
            raise InputError("Compressed Jacobians are formed explicitly. Unset method.backend.")
        if self.codec and self.send == "factors":
            raise InputError("method.top_k and method.bits act on Jacobians. Unset method.send.")

    def evolve(
        self,
        model: Model,
        variables: Variables,
        x: Array,
        y: Array,
        senders: Array,
        foreign: Array,
        most: int,
        lr: Array,
    ) -> tuple[Variables, Array]:
        """The evolved variables, and the number of steps that was chosen.

        Args:
          senders: [N], the member that each row came from, or -1 for padding.
          foreign: [members], false for the receiver itself, whose rows are never compressed.
          most: the most rows of any sender.
        """

        precision = "highest" if model.precision == "highest" else "tensorfloat32"

        def tangent(network: Network, params: Tree, x: Array) -> evolution.Tangent:
            if self.codec is None:
                return evolution.exact_tangent(network, params, x, self.backend, precision)
            return self.codec.tangent(network, params, x, senders, foreign, most)

        settings = (lr, self.steps, self.loss, self.solver, self.tolerance)
        variables, info = evolution.evolve_along(
            tangent, model, variables, x, y, senders >= 0, *settings, precision=precision
        )
        return variables, info["best_step"]

    def work_bytes(self, model: Model, side: int, most: int) -> int:
        """About what one evolution on `side` samples holds."""
        weights, activations = trees.nbytes(model.shapes), side * model.activation_bytes
        if self.codec:
            jacobians = 3 * weights * max(side, most * model.classes)
        elif self.backend in ("jacrev", "neural_tangents"):
            jacobians = min(DEFAULT_BUDGET, (2 * side * weights + activations) * model.classes)
        else:
            sensitivities = side * trees.nbytes(model.anatomy.program.layer_results)
            copies = 2 if model.on_cpu else 1.5
            jacobians = min(DEFAULT_BUDGET, int(copies * sensitivities * model.classes))
        kernel, candidates = 4 * side**2, len(self.steps) * weights
        if model.on_cpu:
            kernels = kernel * (3 if self.loss == "cross_entropy" else 8)
            return kernels + max(jacobians, activations) + 3 * candidates // 2
        # The solver's matrices are gone before the candidates are formed.
        beside = side * trees.nbytes(model.example) + max(jacobians, activations)
        return max(kernel * (9 if self.solver == "expm" else 3), beside + 9 * candidates // 4)

    def sample_bytes(self, model: Model) -> int:
        """One sample's Jacobian, outputs and label."""
        entries = _jacobian_entries(model)
        bits = sum(sparse_bits(size, self.top_k, self.bits or 32) for size in entries.values())
        if self.send == "factors":
            bits = 32 * _factor_entries(model, entries)
        return -(-bits // 8) + 4 * model.classes + 4

    def range_bytes(self, model: Model) -> int:
        """The quantiser's ranges, which go with each sender's Jacobians."""
        return 8 * len(_jacobian_entries(model)) if self.bits else 0


def _jacobian_entries(model: Model) -> dict[str, int]:
    leaves = trees.named_leaves(jax.eval_shape(trees.floats, model.shapes["params"]))
    return {name: model.classes * leaf.size for name, leaf in leaves.items()}


def _factor_entries(model: Model, entries: dict[str, int]) -> int:
    """A sample's Jacobian in a linear layer is a ⊗ δ_c, for its input a and each class's δ_c.

    An output layer's δ is known. Other tensors go whole, as does a layer for which that is less.
    """
    for layer in model.anatomy.linear_layers(list(entries)):
        inputs, results = layer.eqn.invars[1 - layer.side].aval.size, layer.eqn.outvars[0].aval.size
        factors = inputs + (0 if layer.is_output else model.classes * results)
        entries[layer.weight] = min(factors, sum(map(entries.pop, layer.names)))
    return int(sum(entries.values()))
