"""What a server receives in a round."""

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

    @property
    def finite(self) -> Array:
        """[cohort], false for a model with NaN, infinity or weights whose squares overflow."""
        return jax.vmap(trees.is_finite)(self.models)

    def matrix(self, stack: Tree) -> Array:
        """A stack as [cohort, parameters], with zeros in the rows of models that are not finite."""
        rows = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(trees.floats(stack))]
        return jnp.where(self.finite[:, None], jnp.concatenate(rows, axis=1), 0)

    def by_size(self, kept: Array) -> Array:
        """FedAvg's weights over the clients `kept`."""
        return trees.normalised(jnp.where(kept, self.sizes, 0))


def squared_distances(rows: Array) -> Array:
    """[n, n]. Differences are taken first: a Gram matrix would cancel away the small ones."""
    return jnp.asarray(jax.lax.map(lambda row: ((rows - row[None]) ** 2).sum(1), rows))


def unit_rows(rows: Array) -> Array:
    lengths = jnp.linalg.norm(rows, axis=1, keepdims=True)
    return rows / jnp.where(lengths > 0, lengths, 1)
