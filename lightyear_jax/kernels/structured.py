"""The exact NTK from layers' inputs and sensitivities, within a memory budget.

A layer computes z_t = a_t W at positions t, and δ_ct = ∂f_c/∂z_t is its sensitivity. Its Jacobian
is Σ_t a_t ⊗ δ_ct, so its share of the kernel takes one of these paths:

- `output`: the layer's result is the network's, so δ is the identity and the share is A Aᵀ;
- `factored`: Σ_ts (a_t · a'_s)(δ_t · δ'_s), which for one position is (A Aᵀ) ⊙ (Δ Δᵀ);
- `contracted`: for many positions, Σ_t a_t ⊗ δ_ct is formed for a block of samples;
- `channelwise`: so is that of a scale, a shift or a grouped filter, within each group of channels;
- `jacrev`: any other parameter is differentiated for a block of samples.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from lightyear_jax.compute.cpu.chunks import SCRATCH
from lightyear_jax.compute.rows import map_rows
from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.kernels.blocks import blockwise
from lightyear_jax.kernels.network_function import Network
from lightyear_jax.models.anatomy import Anatomy
from lightyear_jax.models.channelwise import Channelwise
from lightyear_jax.models.linear import Linear

Form = Literal["mean", "per_class", "untraced"]
DEFAULT_BUDGET = 2**30
_UNFORMED = ("output", "factored")  # the paths that form no Jacobian
_MOST_FACTORED_POSITIONS = 16
_LEAST_HALF = 256
_LEAST_TILE = 512
_TILES = 8  # held at once: the layers' shares, and the two products of each


class Inputs(struct.PyTreeNode):
    """A layer's. A bias adds 1 to their products, which saves a copy with a column of ones."""

    rows: Array
    bias: int = struct.field(pytree_node=False)

    def times(self, other: "Inputs") -> Array:
        """[n, m · positions], from [n, fan_in] rows and [m, ..., fan_in]."""
        return self.rows @ lax.collapse(other.rows, 0, other.rows.ndim - 1).T + self.bias


class Factors(NamedTuple):
    """What a block of samples brings to the kernel. Each array leads with the sample axis."""

    outputs: list[Inputs]
    factored: list[tuple[Inputs, Array]]
    jacobians: list[Array]


class TangentKernel:
    """The NTK of a program from one sample to [classes], over the parameters `names`."""

    def __init__(
        self,
        anatomy: Anatomy,
        network: Network,
        params: Tree,
        names: Sequence[str],
        structured: bool = True,
    ) -> None:
        self.anatomy, self._network, self.params = anatomy, network, params
        self.classes: int = anatomy.program.result.size
        self.layers = anatomy.linear_layers(names) if structured else []
        taken = {name: self._path(one) for one in self.layers for name in (one.weight, one.bias)}
        rest = [name for name in names if name not in taken]
        self.channelwise = anatomy.channelwise_layers(rest) if structured else []
        taken |= {layer.weight: "channelwise" for layer in self.channelwise}
        self.paths = {name: taken.get(name, "jacrev") for name in names}

    def __call__(self, x: Tree, x2: Tree | None, form: Form, budget: int) -> Array:
        """[n, m] averaged over classes, [classes, n, m], or [n, m, classes, classes]."""
        classes, longest = (
            jnp.arange(self.classes),
            max(trees.length(x), trees.length(x if x2 is None else x2)),
        )
        sides = 1 if x2 is None else 2

        def block(classes: int, entries: int = 1) -> int:
            """The most samples a side, whose factors and a few tiles fit in the budget."""
            each, tile = self._bytes_a_sample(classes), 4 * _TILES * entries
            if sides * longest * each <= budget and tile * trees.length(x) * longest <= 2 * budget:
                return longest
            return max(1, min(longest - 1, budget // (2 * each), math.isqrt(budget // tile)))

        if form == "per_class":
            return jnp.asarray(
                lax.map(lambda c: self._sum(x, x2, c[None, None], block(1)), classes)
            )
        if form == "untraced":
            return self._sum(x, x2, classes[None], block(self.classes, self.classes**2), form)
        # Classes taken together share the products of their inputs, unless that leaves tiny tiles.
        if (together := block(self.classes)) >= min(longest, _LEAST_TILE):
            return self._sum(x, x2, classes[None], together, form)
        return self._sum(x, x2, classes[:, None], block(1), form)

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
        wide = [leaves[name] for name, path in self.paths.items() if path not in _UNFORMED]
        inputs = sum(4 * layer.positions * layer.fan_in for layer in self.layers)
        per_class = self.anatomy.program.activation_bytes() + 2 * trees.nbytes(wide)
        return 1 + inputs + classes * per_class

    def _chunk(self, classes: int, block: int) -> int:
        """How many samples to differentiate at once. On a CPU their sensitivities stay cached."""
        if not self._network.on_cpu or all(path in _UNFORMED for path in self.paths.values()):
            return block
        sensitivities = classes * trees.count(self.anatomy.program.layer_results)
        return max(4, max(SCRATCH, trees.count(self.params) // 2) // max(1, sensitivities))

    def _sum(
        self, x: Tree, x2: Tree | None, groups: Array, block: int, form: Form = "per_class"
    ) -> Array:
        """Over [groups, classes], a group at a time, with at most `block` samples a side."""
        is_untraced = form == "untraced"
        chunk = self._chunk(groups.shape[1], block)
        scale = 1 / self.classes if form == "mean" else 1

        def factors(group: Array, samples: Tree) -> Factors:
            of_chunk = jax.vmap(lambda one: self._factors(one, groups[group], is_untraced))
            found: Factors = map_rows(of_chunk, samples, trees.length(samples), chunk)
            return found

        def against(group: Array, rows: Tree) -> Callable[[Tree | None], Array]:
            left, count = factors(group, rows), groups.shape[1]

            def tile(columns: Tree | None) -> Array:
                right = left if columns is None else factors(group, columns)
                if is_untraced:
                    return _untraced_gram(left, right, count)
                return scale * (
                    _own_gram(left, count) if right is left else _gram(left, right, count)
                )

            return tile

        if max(trees.length(x), trees.length(x if x2 is None else x2)) > block:
            return blockwise(against, x, x2, block, len(groups))
        if len(groups) == 1:
            return against(jnp.int32(0), x)(x2)
        zero = trees.zeros_like(jax.eval_shape(lambda: against(jnp.int32(0), x)(x2)))
        return jnp.asarray(lax.fori_loop(0, len(groups), lambda g, h: h + against(g, x)(x2), zero))

    def _factors(self, sample: Tree, classes: Array, keeps_classes: bool) -> Factors:
        leaves = trees.named_leaves(self.params)
        others = {name: leaves[name] for name, path in self.paths.items() if path == "jacrev"}
        layers: list[Linear | Channelwise] = [*self.layers, *self.channelwise]
        count = len(self.layers)
        results = [layer.eqn.outvars[0].aval for layer in layers]
        nudges = [jnp.zeros(result.shape, result.dtype) for result in results]

        def run(nudges: list[Array], others: dict[str, Array]) -> tuple[Array, Tree]:
            return self.anatomy.run(list({**leaves, **others}.values()), sample, layers, nudges)

        outputs, pull, inputs = jax.vjp(self._network.fast(run), nudges, others, has_aux=True)
        cotangents = jax.nn.one_hot(classes, self.classes, dtype=outputs.dtype)
        sensitivities, jacobians = jax.vmap(pull)(cotangents)
        factors = Factors([], [], [jacobian.ravel() for jacobian in jacobians.values()])
        seen = [(a, delta) for (a, _), delta in zip(inputs, sensitivities, strict=True)]
        for thin, pair in zip(self.channelwise, seen[count:], strict=True):
            factors.jacobians.append(jax.vmap(thin.gradient, (None, 0))(*pair).ravel())
        for layer, (operand, sensitivity) in zip(self.layers, seen[:count], strict=True):
            a = Inputs(layer.input_rows(operand, with_ones=False), int(bool(layer.bias)))
            delta = jax.vmap(layer.output_rows)(sensitivity)
            if self.paths[layer.weight] == "output":
                factors.outputs.append(trees.take(a, 0))
            elif not keeps_classes and (head := self._head_after(layer)):
                # δ_ch = σ'_h W_hc, so Σ_c δ_ch δ'_ch needs only δ's length along the row W_h.
                weight = inputs[self.layers.index(head)][1][:, classes].T
                lengths = jnp.maximum(jnp.linalg.norm(weight, axis=0), 1e-30)
                factors.factored.append((a, ((delta[:, 0] * weight).sum(0) / lengths)[None]))
            elif self.paths[layer.weight] == "factored":
                factors.factored.append((a, lax.collapse(delta.swapaxes(0, 1), 1)))
            else:
                order = "cio" if keeps_classes else "ico"  # the latter needs no transposition
                jacobian = jnp.einsum(f"ti,cto->{order}", layer.input_rows(operand), delta)
                factors.jacobians.append(jacobian.ravel())
        return factors


def _gram(left: Factors, right: Factors, classes: int) -> Array:
    shares = [classes * a.times(b) for a, b in zip(left.outputs, right.outputs, strict=True)]
    shares += [a @ b.T for a, b in zip(left.jacobians, right.jacobians, strict=True)]

    def at_position(a: Inputs, delta: Array, b: Inputs, epsilon: Array) -> Array:
        pairs = a.times(b) * (delta @ lax.collapse(epsilon, 0, 2).T)
        return pairs.reshape(len(delta), len(epsilon), -1).sum(-1)

    shares += map(partial(_over_positions, at_position), left.factored, right.factored)
    return sum(shares[1:], shares[0])


def _untraced_gram(left: Factors, right: Factors, classes: int) -> Array:
    """[n, m, classes, classes], from factors whose last axes lead with the class."""

    def pairs(a: Array, b: Array) -> Array:
        a, b = (one.reshape(*one.shape[:-1], classes, -1) for one in (a, b))
        return jnp.einsum("ncp,m...dp->nm...cd", a, b)

    shares = [
        a.times(b)[:, :, None, None] * jnp.eye(classes, dtype=a.rows.dtype)[None, None]
        for a, b in zip(left.outputs, right.outputs, strict=True)
    ]
    shares += map(pairs, left.jacobians, right.jacobians)

    def at_position(a: Inputs, delta: Array, b: Inputs, epsilon: Array) -> Array:
        overlaps = a.times(b).reshape(len(delta), len(epsilon), -1, 1, 1)
        return (overlaps * pairs(delta, epsilon)).sum(2)

    shares += map(partial(_over_positions, at_position), left.factored, right.factored)
    return sum(shares[1:], shares[0])


def _over_positions(
    term: Callable[..., Array], left: tuple[Inputs, Array], right: tuple[Inputs, Array]
) -> Array:
    """Σ_t term(a_t, δ_t, *right), for a layer's [samples, positions, ...] factors."""

    def at(position: Array | int) -> Array:
        return term(*jax.tree.map(lambda factor: factor[:, position], left), *right)

    if (positions := left[1].shape[1]) == 1:
        return at(0)
    zero = trees.zeros_like(jax.eval_shape(at, 0))
    return jnp.asarray(lax.fori_loop(0, positions, lambda t, total: total + at(t), zero))


def _own_gram(factors: Factors, classes: int) -> Array:
    """The same for one set of samples. Symmetry saves up to half of the products."""
    half = trees.length(factors) // 2
    if half < _LEAST_HALF:
        return _gram(factors, factors, classes)
    top, bottom = trees.take(factors, slice(half)), trees.take(factors, slice(half, None))
    # Each tile is summed by itself. One fused sum would hold every layer's products at once.
    first, corner, last = lax.optimization_barrier(
        (_own_gram(top, classes), _gram(top, bottom, classes), _own_gram(bottom, classes))
    )
    return jnp.block([[first, corner], [corner.T, last]])
