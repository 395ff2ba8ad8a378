"""The exact NTK from layers' inputs and sensitivities, within a memory budget.

A layer computes z_t = a_t W at positions t, and δ_ct = ∂f_c/∂z_t is its sensitivity. Its Jacobian
is Σ_t a_t ⊗ δ_ct, so its share of the kernel takes one of these paths:

- `output`: the layer's result is the network's, so δ is the identity and the share is A Aᵀ;
- `factored`: Σ_ts (a_t · a'_s)(δ_t · δ'_s), which for one position is (A Aᵀ) ⊙ (Δ Δᵀ);
- `contracted`: for many positions, Σ_t a_t ⊗ δ_ct is formed for a block of samples;
- `jacrev`: any other parameter is differentiated for a block of samples.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.kernels.blocks import blockwise
from lightyear_jax.kernels.network_function import Network
from lightyear_jax.models.anatomy import Anatomy
from lightyear_jax.models.linear import Linear

DEFAULT_BUDGET = 2**30
_MOST_FACTORED_POSITIONS = 16
_LEAST_HALF = 256


class Factors(NamedTuple):
    """What a block of samples brings to the kernel. Each array leads with the sample axis."""

    outputs: list[Array]
    factored: list[tuple[Array, Array]]
    jacobians: list[Array]


class TangentKernel:
    """The NTK of `fn(params, sample) -> [classes]`, over the parameters within `layers`."""

    def __init__(
        self,
        fn: Network,
        params: Tree,
        sample: Tree,
        layers: Sequence[str] | None = None,
        structured: bool = True,
    ) -> None:
        self.params, self._fast = params, fn.fast
        self.anatomy = Anatomy(fn, params, sample)
        self.classes: int = self.anatomy.program.result.size
        names = self.anatomy.parameters(layers)
        self.layers = self.anatomy.linear_layers(names) if structured else []
        taken = {name: self._path(one) for one in self.layers for name in (one.weight, one.bias)}
        self.paths = {name: taken.get(name, "jacrev") for name in names}

    def __call__(self, x: Tree, x2: Tree | None, per_class: bool, budget: int) -> Array:
        """[n, m] averaged over classes, or [classes, n, m]."""
        samples = sum(len(jax.tree.leaves(side)[0]) for side in (x, x2) if side is not None)
        classes = jnp.arange(self.classes)
        if not per_class and samples * self._bytes_a_sample(self.classes) <= budget:
            return self._matrix(x, x2, classes, samples) / self.classes

        def of_class(index: Array) -> Array:
            fitting = budget // self._bytes_a_sample(1)
            return self._matrix(x, x2, index[None], samples if samples <= fitting else fitting // 2)

        if per_class:
            return jnp.asarray(lax.map(of_class, classes))
        zero = trees.zeros_like(jax.eval_shape(of_class, classes[0]))
        total = lax.fori_loop(0, self.classes, lambda c, total: total + of_class(c), zero)
        return jnp.asarray(total / self.classes)

    def _path(self, layer: Linear) -> str:
        if layer.is_output and layer.positions == 1:
            return "output"
        sensitivities = self.classes * layer.fan_out
        cheaper = layer.positions**2 * (layer.fan_in + sensitivities) < layer.fan_in * sensitivities
        few = layer.positions <= _MOST_FACTORED_POSITIONS
        return "factored" if layer.positions == 1 or (few and cheaper) else "contracted"

    def _head_after(self, layer: Linear) -> Linear | None:
        """The plain dense output layer that `layer`, also dense, feeds through an activation."""
        for head in self.layers:
            plain = head.eqn.params["dimension_numbers"] == (((1,), (0,)), ((), ()))
            shapes = (layer.result.aval.shape, head.eqn.invars[1].aval.shape)
            fits = shapes == ((1, layer.fan_out), (layer.fan_out, self.classes))
            is_head = plain and fits and head.side == 1 and self.paths[head.weight] == "output"
            if is_head and self.anatomy.feeds_elementwise(layer, head):
                return head
        return None

    def _bytes_a_sample(self, classes: int) -> int:
        leaves = trees.named_leaves(self.params)
        wide = [
            leaves[name] for name, path in self.paths.items() if path in ("contracted", "jacrev")
        ]
        inputs = sum(4 * layer.positions * layer.fan_in for layer in self.layers)
        per_class = self.anatomy.program.activation_bytes() + 2 * trees.nbytes(wide)
        return 1 + inputs + classes * per_class

    def _matrix(self, x: Tree, x2: Tree | None, classes: Array, block: int) -> Array:
        """The kernel summed over `classes`, with at most `block` samples' factors a side."""
        factors = jax.vmap(partial(self._factors, classes=classes))
        columns = x if x2 is None else x2
        n, m = (len(jax.tree.leaves(side)[0]) for side in (x, columns))
        if max(n, m) <= block:
            left = factors(x)
            return (
                _own_gram(left, len(classes))
                if x2 is None
                else _gram(left, factors(x2), len(classes))
            )

        def against(rows: Tree) -> Callable[[Tree], Array]:
            left = factors(rows)
            return lambda others: _gram(left, factors(others), len(classes))

        return blockwise(against, x, columns, block)

    def _factors(self, sample: Tree, classes: Array) -> Factors:
        leaves = trees.named_leaves(self.params)
        others = {name: leaves[name] for name, path in self.paths.items() if path == "jacrev"}
        results = [layer.eqn.outvars[0].aval for layer in self.layers]
        nudges = [jnp.zeros(result.shape, result.dtype) for result in results]

        def run(nudges: list[Array], others: dict[str, Array]) -> tuple[Array, Tree]:
            return self.anatomy.run(
                list({**leaves, **others}.values()), sample, self.layers, nudges
            )

        outputs, pull, inputs = jax.vjp(self._fast(run), nudges, others, has_aux=True)
        cotangents = jax.nn.one_hot(classes, self.classes, dtype=outputs.dtype)
        sensitivities, jacobians = jax.vmap(pull)(cotangents)
        factors = Factors([], [], [jacobian.ravel() for jacobian in jacobians.values()])
        for layer, (operand, _), sensitivity in zip(
            self.layers, inputs, sensitivities, strict=True
        ):
            a, delta = layer.input_rows(operand), jax.vmap(layer.output_rows)(sensitivity)
            if self.paths[layer.weight] == "output":
                factors.outputs.append(a[0])
            elif head := self._head_after(layer):
                # δ_ch = σ'_h W_hc, so Σ_c δ_ch δ'_ch needs only δ's length along the row W_h.
                weight = inputs[self.layers.index(head)][1][:, classes].T
                lengths = jnp.maximum(jnp.linalg.norm(weight, axis=0), 1e-30)
                factors.factored.append((a, ((delta[:, 0] * weight).sum(0) / lengths)[None]))
            elif self.paths[layer.weight] == "factored":
                factors.factored.append((a, lax.collapse(delta.swapaxes(0, 1), 1)))
            else:
                factors.jacobians.append(jnp.einsum("ti,cto->ico", a, delta).ravel())
        return factors


def _gram(left: Factors, right: Factors, classes: int) -> Array:
    shares = [classes * (a @ b.T) for a, b in zip(left.outputs, right.outputs, strict=True)]
    shares += [a @ b.T for a, b in zip(left.jacobians, right.jacobians, strict=True)]
    for (a, delta), (b, epsilon) in zip(left.factored, right.factored, strict=True):
        for position in range(a.shape[1]):
            inputs = a[:, position] @ lax.collapse(b, 0, 2).T
            pairs = inputs * (delta[:, position] @ lax.collapse(epsilon, 0, 2).T)
            shares.append(pairs.reshape(len(a), len(b), -1).sum(-1))
    return sum(shares[1:], shares[0])


def _own_gram(factors: Factors, classes: int) -> Array:
    """The same for one set of samples. Symmetry saves up to half of the products."""
    half = len(jax.tree.leaves(factors)[0]) // 2
    if half < _LEAST_HALF:
        return _gram(factors, factors, classes)
    top, bottom = trees.take(factors, slice(half)), trees.take(factors, slice(half, None))
    corner = _gram(top, bottom, classes)
    return jnp.block([[_own_gram(top, classes), corner], [corner.T, _own_gram(bottom, classes)]])
