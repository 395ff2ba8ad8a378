"""LIGHTYEAR's agreement: the centred alignment of two models' tangent kernels."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from lightyear_jax.compute.rows import map_rows
from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import keys, trees
from lightyear_jax.core.errors import InputError, suggest
from lightyear_jax.core.tasks import Task
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.kernels.calling import AnyModel, bind
from lightyear_jax.kernels.network_function import Network, as_function, on_one_sample, real_rows
from lightyear_jax.kernels.structured import DEFAULT_BUDGET, TangentKernel
from lightyear_jax.models.adapter import Model, as_logits, products_in
from lightyear_jax.models.anatomy import Anatomy
from lightyear_jax.models.linear import Linear

Score = Literal["logits", "softmax", "full"]
PIXELS = 32


class Signature(NamedTuple):
    """A centred kernel of unit norm: either itself, or features Φ of which it is Φ Φᵀ."""

    kernel: Array | None = None
    features: Array | None = None

    def alignment(self, other: "Signature") -> Array:
        if self.features is None or other.features is None:
            return trees.dot(self.kernel, other.kernel)
        return jnp.sum(jnp.matmul(self.features.T, other.features, precision="highest") ** 2)


def agreement(
    model: AnyModel,
    variables_a: Tree,
    variables_b: Tree,
    x: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    layer: str | None = None,
    score: Score = "logits",
) -> Array:
    """A = ⟨K̃_a, K̃_b⟩_F, with K̃ = H K H / ‖H K H‖_F and H the centring matrix.

    K is a model's NTK on `x` in the final layer's parameters, traced over outputs. For a model with
    outputs at each pixel, its rows are a fixed random sample of 32 pixels an image. The result is
    NaN if a model is not finite or its centred kernel is zero.

    Args:
      model: as in `empirical_ntk`.
      variables_a, variables_b: two sets of its variables. For NNX, these may be two modules.
      x: [n, ...] inputs.
      mask: [n], true for the real rows.
      layer: the final layer's name. By default, the last submodule whose parameters are used.
      score: differentiate the `logits` or their `softmax`; `full` is the logits in all layers.

    A single layer's kernel depends on its inputs alone, so any two agree:

    >>> import flax.linen as nn
    >>> model, x = nn.Dense(3), jnp.arange(8.0).reshape(4, 2)
    >>> a, b = (model.init(jax.random.key(seed), x) for seed in (0, 1))
    >>> round(float(agreement(model, a, b, x)), 4)
    1.0
    """
    if score not in get_args(Score):
        raise InputError(f"Unknown score {score!r}. {suggest(score, get_args(Score))}")
    x, real = real_rows(x, mask)
    a, b = (signature(model, one, x, real, layer, score) for one in (variables_a, variables_b))
    return a.alignment(b)


def agreement_with(
    model: Model, variables: Variables, samples: Samples, rows: int, layer: str | None, score: Score
) -> Callable[[Variables], Array]:
    """`agreement` with `variables`, as a function of other variables, on a client's samples.

    The first kernel is formed only once. Each has at most `rows` samples, or pixels.

    >>> from lightyear_jax import build
    >>> method, federation = build({"model.hidden": 4})
    >>> model, samples = method.trainer.model, trees.take(federation.validation, 0)
    >>> own = model.init(jax.random.key(0))
    >>> round(float(jax.jit(agreement_with(model, own, samples, 16, None, "logits"))(own)), 4)
    1.0
    """
    has_positions = Task.of(samples.y) in (Task.SEGMENTATION, Task.NEXT_TOKEN)
    samples = samples.head(-(-rows // (PIXELS if has_positions else 1)))
    if layer is None:  # another may lie within a frozen body
        model, samples = model.past_body(samples)
    x, chunk = samples.standardised(samples.x), samples.chunk if samples.lockstep else None

    def signature_of(variables: Variables) -> Signature:
        if score == "full":
            return signature(model, variables, x, samples.real, layer, score, chunk)
        # The final layer has a kernel even if it is frozen or personal.
        return signature(
            model.whole, model.complete(variables), x, samples.real, layer, score, chunk
        )

    own = signature_of(variables)
    return lambda theirs: own.alignment(signature_of(theirs))


def signature(
    model: AnyModel,
    variables: Tree,
    x: Array,
    real: Array,
    layer: str | None,
    score: Score,
    chunk: int | None = None,
) -> Signature:
    """Given a `chunk` of images to evaluate at once, the loop over them has a fixed length."""
    network, params = as_function(model, variables)
    with products_in(network.precision):
        anatomy = Anatomy(on_one_sample(network), params, x[0])
    with jax.default_matmul_precision("highest"):
        layers = None if score == "full" else _final_layers(anatomy) if layer is None else [layer]
        names = anatomy.parameters(layers)
        *grid, classes = jax.eval_shape(network, params, x[:1]).shape[1:] or (1,)
        pixels = _sampled_pixels(len(x), math.prod(grid))
        rows = jnp.repeat(real, pixels.shape[1])
        head = next(iter(anatomy.linear_layers(names)), None)
        is_head = head and head.is_output and {head.weight, head.bias} >= set(names)
        if head and is_head and head.fan_out == classes:
            of_images = jax.vmap(network.fast(partial(_head_inputs, anatomy, head, params)))
            used = len(x) if chunk else jnp.max(jnp.where(real, jnp.arange(len(x)) + 1, 0))
            with jax.default_matmul_precision(network.precision):  # `vmap` asks for it again
                found = map_rows(of_images, (x, pixels), used, chunk or anatomy.chunk(x.shape[1:]))
            features, logits = (lax.collapse(part, 0, 2) for part in found)
            if score == "softmax":
                result = _of_kernel(features @ features.T * _softmax_overlap(logits), rows)
            else:
                result = _of_features(features, rows)
        else:
            kernel = _general_kernel(network, params, x, pixels, classes, layers, score)
            result = _of_kernel(kernel, rows)
    broken = jnp.where(trees.is_finite(bind(model, variables).arrays), 0, jnp.nan)
    return Signature(*jax.tree.map(lambda part: part + broken, result))


def _final_layers(anatomy: Anatomy) -> list[str]:
    """Among parameters that no submodules group, the last product's."""
    if final := anatomy.final_layer():
        return [final]
    layers = anatomy.in_order(anatomy.linear_layers(anatomy.parameters()))
    return layers[-1].names if len(layers) > 1 else [""]


def _sampled_pixels(images: int, positions: int) -> Array:
    """[images, pixels] positions, the same for every model."""
    if positions <= PIXELS:
        return jnp.tile(jnp.arange(positions), (images, 1))
    return jnp.asarray(keys.host_rng(0, "pixels").integers(positions, size=(images, PIXELS)))


def _head_inputs(
    anatomy: Anatomy, head: Linear, params: Tree, row: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The head's inputs and the logits of an image, a row for each of its sampled pixels."""
    image, pixels = row
    logits, [(operand, _)] = anatomy.run(params, image, [head])
    chosen = pixels if head.positions > 1 else slice(None)
    return head.input_rows(operand)[chosen], logits.reshape(head.positions, -1)[chosen]


def _softmax_overlap(logits: Array) -> Array:
    """tr(D_a D_b) for D = diag(p) − p pᵀ, as an inner product, which cancels less."""
    p = jax.nn.softmax(as_logits(logits))
    slopes = lax.collapse(p[:, :, None] * (jnp.eye(p.shape[1])[None] - p[:, None, :]), 1)
    return slopes @ slopes.T


def _general_kernel(
    network: Network,
    params: Tree,
    x: Array,
    pixels: Array,
    classes: int,
    layers: list[str] | None,
    score: Score,
) -> Array:
    def outputs(params: Tree, row: tuple[Array, Array]) -> Array:
        logits = network(params, x[row[0]][None]).reshape(-1, classes)
        logits = logits[row[1]] if len(logits) > 1 else logits.reshape(classes)
        return jax.nn.softmax(as_logits(logits)) if score == "softmax" else logits

    rows = (jnp.repeat(jnp.arange(len(x)), pixels.shape[1]), pixels.ravel())
    anatomy = Anatomy(outputs, params, trees.take(rows, 0))
    plan = TangentKernel(anatomy, network, params, anatomy.parameters(layers))
    return plan(rows, None, "mean", DEFAULT_BUDGET)


def _centred(matrix: Array, real: Array) -> Array:
    """H · matrix over the real rows. Starting from one of them makes equal rows cancel exactly."""
    shifted = jnp.where(real[:, None], matrix - matrix[real.argmax()][None], 0)
    return jnp.where(real[:, None], shifted - shifted.sum(0, keepdims=True) / real.sum(), 0)


def _of_features(features: Array, real: Array) -> Signature:
    scale = jnp.abs(jnp.where(real[:, None], features, 0)).max()
    centred = _centred(features / scale, real)
    spread = jnp.abs(centred).max()
    centred /= jnp.where(spread > 8 * np.finfo(centred.dtype).eps, spread, jnp.nan)
    if centred.shape[1] < len(centred):
        return Signature(features=centred / jnp.sqrt(jnp.linalg.norm(centred.T @ centred)))
    kernel = centred @ centred.T
    return Signature(kernel=kernel / jnp.linalg.norm(kernel))


def _of_kernel(kernel: Array, real: Array) -> Signature:
    kernel = jnp.where(real[:, None] & real[None], kernel, 0)
    centred = _centred(_centred(kernel / jnp.abs(kernel).max(), real).T, real)
    above_rounding = jnp.abs(centred).max() > 8 * np.finfo(centred.dtype).eps
    return Signature(kernel=centred / jnp.where(above_rounding, jnp.linalg.norm(centred), jnp.nan))
