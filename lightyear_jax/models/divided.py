"""A model as a federation sees it, when some of its parameters are frozen or personal."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import trees
from lightyear_jax.core.trees import Variables
from lightyear_jax.models.adapter import Model

PERSONAL = "_personal"
Names = frozenset[str]
"""Leaves of a model's variables, such as `params/head/bias`."""


class Divided(Model):
    """Its variables have None for each frozen or personal leaf, so `params` is what is shared.

    The personal leaves form a collection of their own, which no round sends. The frozen ones are
    in no client's variables: `holding` closes over their one copy. It also takes whole variables.
    """

    def __init__(self, whole: Model, frozen: Names, personal: Names = frozenset()) -> None:
        super().__init__(whole.input_shape)
        self._whole, self.frozen, self.personal = whole, frozen, personal
        self.on_cpu, self.precision = whole.on_cpu, whole.precision
        self._held: Variables | None = None

    @property
    def whole(self) -> Model:
        return self._whole

    def holding(self, variables: Variables) -> "Divided":
        """The same model, which takes its frozen leaves from `variables`."""
        bound = copy.copy(self)
        bound._held = self.frozen_part(variables)
        vars(bound).pop("anatomy", None)  # its program has the frozen leaves as constants
        return bound

    def past_body(self, samples: Samples, trains: bool = False) -> tuple[Model, Samples]:
        whole, inputs = self.whole.past_body(samples, trains)
        if whole is self.whole:
            return self, samples
        head = Divided(whole, self.frozen - samples.head_model.skipped, self.personal)
        head.shapes = self.shapes
        return head if self._held is None else head.holding(self._held), inputs

    def frozen_part(self, variables: Variables) -> Variables:
        return dict(trees.select(variables, lambda name: name in self.frozen))

    def divide(self, variables: Variables) -> Variables:
        apart = self.frozen | self.personal
        shared = dict(trees.select(variables, lambda name: name not in apart))
        own = trees.select(variables, lambda name: name in self.personal)
        return shared | ({PERSONAL: own} if self.personal else {})

    def join(self, variables: Variables) -> Variables:
        shared = {name: tree for name, tree in variables.items() if name != PERSONAL}
        return dict(trees.joined(shared, variables.get(PERSONAL)))

    def complete(self, variables: Variables) -> Variables:
        """Without `holding`, it can only be traced for its shapes: the frozen leaves are NaN."""

        def filled(leaf: Any) -> Any:
            is_missing = isinstance(leaf, jax.ShapeDtypeStruct)
            return jnp.full(leaf.shape, jnp.nan).astype(leaf.dtype) if is_missing else leaf

        held = self.frozen_part(self.whole.shapes) if self._held is None else self._held
        return dict(jax.tree.map(filled, trees.joined(self.join(variables), held)))

    def init(self, key: Array) -> Variables:
        return self.divide(self.whole.init(key))

    def forward(self, variables: Variables, x: Array, key: Array | None) -> tuple[Array, Variables]:
        return self._through(self.whole.forward, variables, x, key)

    def train(self, variables: Variables, x: Array, key: Array) -> tuple[Array, Variables]:
        return self._through(self.whole.train, variables, x, key)

    def logits(self, variables: Variables, x: Array) -> Array:
        return self.whole.logits(self.complete(variables), x)

    @cached_property
    def final_parameters(self) -> list[str]:
        """Those that are shared."""
        shared = trees.named_leaves(self.shapes["params"])
        return [name for name in self.whole.final_parameters if name in shared]

    @cached_property
    def chunk(self) -> int:
        return self.whole.chunk

    def _through(
        self, fn: Callable[..., Any], variables: Variables, x: Array, key: Array | None
    ) -> tuple[Array, Variables]:
        outputs, updated = fn(self.complete(variables), x, key)
        return outputs, trees.within(updated | {PERSONAL: updated}, variables)
