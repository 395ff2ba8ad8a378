"""The part of a step in weights that acts on inputs like some given ones.

A layer computes A W, where A has its inputs as rows: patches for a convolution, and a 1 for the
bias. C = AᵀA/rows is the input factor of its tangent kernel. Where C is small, a step D in W does
nothing that these inputs can show, and that is where a backdoor lives.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lightyear_jax.compute.lapack import solve_positive
from lightyear_jax.compute.rows import map_rows
from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.models.adapter import Model, for_device
from lightyear_jax.models.linear import Linear

Filter = tuple[Array, ...]
"""Matrices whose product is C (C + λ · tr(C)/dim(C) · I)⁻¹, from right to left."""


def filter_of(inputs: Array, strength: ArrayLike) -> Filter:
    """Solved in the smaller of A's two sides.

    Args:
      inputs: A, as [rows, features]. Rows of zeros change nothing.
      strength: λ.
    """
    rows, features = inputs.shape
    with jax.default_matmul_precision("highest"):
        gram = inputs @ inputs.T if rows < features else inputs.T @ inputs
        ridge = jnp.maximum(strength * jnp.trace(gram) / features, 1e-30)
        if rows < features:
            return solve_positive(gram, inputs, ridge), inputs.T
        return (solve_positive(gram, gram, ridge),)


def seen(filter: Filter, step: Array) -> Array:
    """Of a step D of [features, outputs]."""
    for matrix in filter:
        step = jnp.matmul(matrix.astype(step.dtype), step, precision="highest")
    return step


class SeenDirections(NamedTuple):
    """What a `model`'s layers see. A convolution gives `positions` random patches an image.

    >>> from lightyear_jax import build
    >>> [layer.weight for layer in SeenDirections(build({})[0].trainer.model).layers]
    ['Dense_0/kernel', 'head/kernel']
    """

    model: Model
    positions: int = 4

    @property
    def layers(self) -> list[Linear]:
        """The dense and convolution layers."""
        return self.model.anatomy.linear_layers(self.model.anatomy.parameters())

    def filters(
        self, key: Array, variables: Variables, samples: Samples, strength: ArrayLike
    ) -> list[Filter]:
        """Each layer's, from its inputs on `samples`."""
        return [filter_of(rows, strength) for rows in self.inputs(key, variables, samples)]

    def of_step(self, filters: list[Filter], step: Tree) -> Tree:
        """`seen` of a `step` in the parameters. It is zero outside dense and convolution layers."""
        steps = trees.named_leaves(step)
        found = {name: jnp.zeros_like(leaf) for name, leaf in steps.items()}
        for layer, filter in zip(self.layers, filters, strict=True):
            # The matrix only rearranges its parameters, so its transpose puts them back.
            whole, unpack = jax.vjp(layer.matrix, *(steps[name] for name in layer.names))
            parts = unpack(seen(filter, whole))
            found.update(zip(layer.names, parts, strict=True))
        return trees.rebuilt(step, found.values())

    def work_bytes(self, images: int) -> int:
        """Two copies of every layer's A, and of the largest system to solve."""
        sides = self._sides(images)
        return 8 * (sum(rows * features for rows, features in sides) + max(map(min, sides)) ** 2)

    def filter_bytes(self, images: int) -> int:
        sides = self._sides(images)
        return 4 * sum(
            features * (2 * rows if rows < features else features) for rows, features in sides
        )

    def _sides(self, images: int) -> list[tuple[int, int]]:
        return [
            (images * min(self.positions, one.positions), one.fan_in + 1) for one in self.layers
        ]

    def inputs(self, key: Array, variables: Variables, samples: Samples) -> list[Array]:
        """Each layer's A, on `samples`. Padding gives rows of zeros."""
        (model, samples), count = self.model.past_body(samples), self.positions
        layers = SeenDirections(model).layers

        def of_image(pixels: Array, key: Array) -> list[Array]:
            sample = (variables, samples.standardised(pixels[None]))
            _, operands = model.anatomy.run(variables["params"], sample, layers)
            found = []
            for layer, (operand, _) in zip(layers, operands, strict=True):
                rows = layer.input_rows(operand)
                if count < layer.positions:
                    rows = rows[jax.random.randint(key, (count,), 0, layer.positions)]
                found.append(rows)
            return found

        of_images = jax.vmap(for_device(lambda pair: of_image(*pair), model.on_cpu, None))
        pairs = (samples.x, jax.random.split(key, samples.capacity))
        found = map_rows(of_images, pairs, samples.walked, samples.chunk or model.chunk)
        return [
            jnp.where(samples.real[:, None, None], a, 0).reshape(-1, a.shape[-1]) for a in found
        ]
