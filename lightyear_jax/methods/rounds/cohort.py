"""What a server receives in a round."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from lightyear_jax.compute.mapping import ClientAxis
from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.training.trainer import Trainer


class Cohort(struct.PyTreeNode):
    """The sampled clients' messages. Stacks and vectors have a row for each of them.

    Attributes:
      ids, sizes: [cohort] client ids, and their numbers of training samples.
      params: θ, the server's float parameters.
      models: a stack of the variables that were sent.
      updates: a stack of Δ_k = θ_k − θ.
      reports: a stack of what each client's `train` reported.
      memory: what the rule keeps on the server.
      validation: the shared validation set, if the rule asks for one.
      population: the number of clients, sampled or not.
      key: the rule's own, new each round.
      present: [cohort], false where a stage held a message back. Its size and update are zero.
      start: the server's variables. Collections that stay with the clients are the first one's.

    >>> from lightyear_jax import aggregators, build
    >>> from lightyear_jax.methods import ServerRule
    >>> class GeometricMedian(ServerRule):
    ...     def weigh(self, cohort):
    ...         return cohort.by_size(cohort.finite)
    ...     def update(self, cohort, weights):
    ...         step = aggregators.geometric_median(cohort.matrix(cohort.updates), mask=weights > 0)
    ...         return cohort.as_params(step), None
    >>> method, federation = build({}, method=GeometricMedian())
    """

    round: Array
    trainer: Trainer
    ids: Array
    sizes: Array
    params: Tree
    models: Variables
    updates: Tree
    reports: Tree
    memory: Tree
    validation: Samples | None
    population: int = struct.field(pytree_node=False)
    axis: ClientAxis = struct.field(pytree_node=False)
    key: Array
    present: Array
    start: Variables

    @property
    def finite(self) -> Array:
        """[cohort], false for a model that is absent, not finite, or whose squares overflow."""
        return jax.vmap(trees.is_finite)(self.models) & self.present

    def matrix(self, stack: Tree) -> Array:
        """A stack as [cohort, parameters], with zeros in the rows of models that are not finite."""
        return jnp.where(self.finite[:, None], trees.as_matrix(trees.floats(stack)), 0)

    def each(self, fn: Callable[..., Tree], *stacks: Tree, shared: tuple[Tree, ...] = ()) -> Tree:
        """`fn(*rows, *shared)` for each message, within the memory plan."""
        return self.axis.map(fn, *stacks, shared=shared)

    def as_params(self, vector: Array) -> Tree:
        """[parameters] numbers, in the shape of θ."""
        return trees.from_vector(vector, self.params)

    def by_size(self, kept: Array) -> Array:
        """FedAvg's weights over the clients `kept`."""
        return trees.normalised(jnp.where(kept, self.sizes, 0))

    def among_present(self, weights: Array) -> Array:
        """[cohort] weights with the same total, and none for a message that was not heard."""
        kept = jnp.where(self.present, weights, 0)
        total = jnp.where(jnp.isfinite(weights), weights, kept).sum()
        return kept * jnp.where(kept.sum() != 0, total / jnp.where(kept.sum(), kept.sum(), 1), 1)

    def overall(self, weights: Tree) -> Array:
        """[cohort]: each client's weight, averaged over tensors if they have their own."""
        return jnp.stack(jax.tree.leaves(weights)).astype(jnp.float32).mean(0)
