"""One interface over linen and NNX models."""

import copy
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import unfreeze
from flax.errors import InvalidRngError
from jax import Array

from lightyear_jax.compute.accelerator import for_accelerator
from lightyear_jax.compute.cpu.rewrite import for_cpu
from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError, refuse_new, warn
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.models import modes
from lightyear_jax.models.anatomy import Anatomy


def products_in(precision: str | None) -> AbstractContextManager[Any]:
    """Trace products in one of JAX's precisions. None leaves the caller's choice."""
    return jax.default_matmul_precision(precision) if precision else nullcontext()


def for_device(
    fn: Callable[..., Tree], on_cpu: bool | None, precision: str | None
) -> Callable[..., Tree]:
    """A function that calls a model with these attributes, rewritten for its device."""
    if jax.default_backend() == "cpu" if on_cpu is None else on_cpu:
        return for_cpu(fn)
    return for_accelerator(fn, in_bfloat16=precision == "bfloat16")


class Model:
    """A network that maps float NHWC batches, or tokens, to logits. Its variables are kept outside.

    Attributes:
      on_cpu: whether `train` and `logits` are rewritten for a CPU, or for an accelerator; None
        asks the default backend. `forward` is always the model as its author wrote it.
      frozen, personal: names of leaves, which only a `Divided` model has.
      precision: of the products in `train` and `logits`, by JAX's name; None is its default.
      fixed_norms: the paths of the BatchNorm layers that use their stored statistics in training.

    >>> from lightyear_jax import build
    >>> build({})[0].trainer.model.final_parameters
    ['head/bias', 'head/kernel']
    """

    on_cpu: bool | None = None
    precision: str | None = None
    frozen: frozenset[str] = frozenset()
    personal: frozenset[str] = frozenset()
    fixed_norms: frozenset[str] = frozenset()

    def __init__(self, input_shape: tuple[int, ...]) -> None:
        self.input_shape = input_shape

    def init(self, key: Array) -> Variables:
        raise NotImplementedError

    def forward(self, variables: Variables, x: Array, key: Array | None) -> tuple[Array, Variables]:
        """The outputs and the updated variables: in training mode with a key, else evaluating."""
        raise NotImplementedError

    def train(self, variables: Variables, x: Array, key: Array) -> tuple[Array, Variables]:
        outputs, updated = self._fast_forward(variables, x, key)
        return as_logits(outputs), trees.merge(updated, variables)

    def logits(self, variables: Variables, x: Array) -> Array:
        return as_logits(self._fast_forward(variables, x, None)[0])

    def past_body(self, samples: Samples, trains: bool = False) -> tuple["Model", Samples]:
        """A model and samples that give the same results: from a frozen body's features, if any."""
        head = samples.head_model
        if samples.features is None or head.uncut is not self or trains not in head.modes:
            return self, samples
        return head, samples.as_features()

    def predictor(
        self, variables: Variables, samples: Samples
    ) -> tuple[Callable[[Array], Array], Samples]:
        """`logits` as a function of a batch, and the samples to take its batches from."""
        model, samples = self.past_body(samples)
        return partial(model.logits, variables), samples

    @property
    def whole(self) -> "Model":
        """The model with its frozen and personal parameters where its author put them."""
        return self

    def with_fixed_norms(self, layers: frozenset[str]) -> "Model":
        fixed = copy.copy(self)
        fixed.fixed_norms = layers
        vars(fixed).pop("_fast_forward", None)  # it runs this model
        return fixed

    def divide(self, variables: Variables) -> Variables:
        """This model's variables, from the whole one's."""
        return variables

    def join(self, variables: Variables) -> Variables:
        """Undo `divide`, but for the frozen leaves."""
        return variables

    def complete(self, variables: Variables) -> Variables:
        """Undo `divide`."""
        return variables

    @cached_property
    def _fast_forward(self) -> Callable[..., tuple[Array, Variables]]:
        def forward(variables: Variables, x: Array, key: Array | None) -> tuple[Array, Variables]:
            with products_in(self.precision):
                return self.forward(variables, x, key)

        # A round calls the model in several places, and `jit` traces it once for each shape.
        return jax.jit(for_device(forward, self.on_cpu, self.precision))

    @property
    def takes_tokens(self) -> bool:
        return len(self.input_shape) == 1

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        """The shape of a batch of one image."""
        dtype = jnp.int32 if self.takes_tokens else jnp.float32
        return jax.ShapeDtypeStruct((1, *self.input_shape), dtype)

    @cached_property
    def shapes(self) -> Variables:
        return dict(jax.eval_shape(lambda: self.init(jax.random.key(0))))

    @cached_property
    def classes(self) -> int:
        return int(self.anatomy.program.result.shape[-1])

    @cached_property
    def anatomy(self) -> Anatomy:
        def outputs(params: Tree, rest: tuple[Variables, Array]) -> Array:
            return as_logits(self.forward({**rest[0], "params": params}, rest[1], None)[0])

        return Anatomy(outputs, self.shapes["params"], (self.shapes, self.example))

    @cached_property
    def final_parameters(self) -> list[str]:
        """The names of the final layer's parameters."""
        return self.anatomy.parameters([self.anatomy.final_layer()])

    @property
    def head(self) -> frozenset[str]:
        """The names of the final layer's leaves, such as `params/head/bias`, shared or not."""
        return frozenset(f"params/{name}" for name in self.whole.final_parameters)

    @cached_property
    def batch_norms(self) -> dict[str, frozenset[str]]:
        """The names of the leaves of each layer that has a running variance, by its path."""
        layers = defaultdict(set)
        for name in trees.named_leaves(self.shapes):
            layers[name.partition("/")[2].rpartition("/")[0]].add(name)
        return {
            layer: frozenset(leaves)
            for layer, leaves in layers.items()
            if any(name.endswith("/var") and not name.startswith("params/") for name in leaves)
        }

    @cached_property
    def chunk(self) -> int:
        """How many images to evaluate at once."""
        return self.anatomy.chunk(self.input_shape)

    @cached_property
    def forward_bytes(self) -> int:
        """About what evaluating the model holds for one image, with the image."""
        if self.on_cpu:
            return trees.nbytes(self.example) + self.activation_bytes // 4
        return self.anatomy.program.forward_bytes()

    @cached_property
    def activation_bytes(self) -> int:
        """About what differentiating the model holds for one image, beside the image itself.

        The multiples are fitted to the analyses of the CPU's compiler, and of a GPU's.
        """
        program, results = self.anatomy.program, self.anatomy.program.layer_results
        if self.on_cpu:
            maps = trees.nbytes([result for result in results if result.ndim > 3])
            return 1 + 2 * trees.nbytes(results) + maps
        backward = 2 * max(map(trees.nbytes, results), default=0)
        return max(1, program.stored_bytes() + backward - trees.nbytes(self.example))

    def differentiated(self, evaluated: int) -> int:
        """How many images' gradient fits in the memory that so many take to evaluate."""
        return max(
            1,
            evaluated * self.forward_bytes // (trees.nbytes(self.example) + self.activation_bytes),
        )


class LinenModel(Model):
    def __init__(self, module: nn.Module, input_shape: tuple[int, ...]) -> None:
        super().__init__(input_shape)
        self.module = module

    def init(self, key: Array) -> Variables:
        x, module = jnp.zeros_like(self.example), modes.with_fields(self.module, train=False)
        mode: dict[str, Any] = modes.arguments(module.__call__, train=False)
        variables = dict(unfreeze(nn.meta.unbox(module.init(key, x, **mode))))
        return self._without_sown(variables, x)

    def forward(self, variables: Variables, x: Array, key: Array | None) -> tuple[Array, Variables]:
        module = modes.with_fields(self.module, train=key is not None)
        mode: dict[str, Any] = modes.arguments(module.__call__, train=key is not None)
        buffers = [name for name in variables if name != "params"]
        try:
            only = None if key is None else self.fixed_norms
            with modes.evaluating(only) if key is None or only else nullcontext():
                outputs, updated = module.apply(variables, x, rngs=key, mutable=buffers, **mode)
        except InvalidRngError as error:
            cause = str(error).partition(" (http")[0]
            raise InputError(
                f"The model draws random numbers in evaluation ({cause}). "
                "Give its __call__ a train argument, and draw only if that is true."
            ) from None
        return outputs, {**variables, **updated}

    def _without_sown(self, variables: Variables, x: Array) -> Variables:
        """A collection that `sow` lengthens with each call is a log, and no part of the model."""
        leaves = partial(jax.tree.leaves, is_leaf=lambda node: isinstance(node, tuple))
        if not any(isinstance(leaf, tuple) for leaf in leaves(variables)):
            return variables
        _, after = jax.eval_shape(self.forward, variables, x, None)
        grown = [
            n
            for n in variables
            if len(jax.tree.leaves(after[n])) > len(jax.tree.leaves(variables[n]))
        ]
        for name in grown:
            dropped = f"What the model sows into {name} is not added to the loss."
            if "loss" in name.lower():
                refuse_new(
                    f"{dropped} To train without it, sow it into intermediates, or not at all."
                )
            else:
                warn(dropped)
        return {name: tree for name, tree in variables.items() if name not in grown}


def as_logits(outputs: Array) -> Array:
    outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
    if outputs.shape[-1] == 1:  # one sigmoid logit z is the softmax of (0, z)
        return jnp.concatenate([jnp.zeros_like(outputs), outputs], axis=-1)
    return outputs
