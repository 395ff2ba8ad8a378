"""A rule is a method's `[method]` table: its options, and what it needs of the run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from lightyear_jax.core import keys, trees
from lightyear_jax.core.options import Options, option
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.data.dataset import Role, Rows
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.methods.rounds.method import Method
from lightyear_jax.network.attacks import Attack
from lightyear_jax.training.trainer import Trainer


@dataclass(frozen=True)
class RunFacts:
    """What is known of a run before anything compiles.

    Attributes:
      degree: the most neighbours that any client has; for a server, `topology.degree`.
      attackers: how many clients attack.
      memory: the bytes that a device may use.
      capacities: the padded length of each split.
      shared_validation: the size of the server's validation set, once it is chosen.
    """

    trainer: Trainer
    attack: Attack
    train_sizes: Rows
    validation_sizes: Rows
    degree: int
    attackers: int
    segmentation: bool
    memory: int
    capacities: Sequence[int]
    shared_validation: int = 0

    @property
    def clients(self) -> int:
        return len(self.train_sizes)


class Rule(Options):
    """The base of every method's options.

    Attributes:
      train_defaults: its own defaults for `[train]` keys.
      ignored_train_keys: those that it never reads.
      uses_total_rounds: whether a schedule depends on the length of the run.
    """

    train_defaults: ClassVar[Mapping[str, Any]] = {}
    ignored_train_keys: ClassVar[frozenset[str]] = frozenset()
    uses_total_rounds: ClassVar[bool] = False
    uses_graph: ClassVar[bool] = False

    @property
    def needs_shared_validation(self) -> bool:
        return False

    @property
    def input_projection(self) -> int | None:
        return None

    def resolve(self, facts: RunFacts) -> Self:
        """Refuse a setting that the rule cannot serve, and fill in options that depend on it."""
        return self

    def bind(self, facts: RunFacts) -> "Round[Rule]":
        raise NotImplementedError

    def clients_at_once(self, facts: RunFacts) -> int:
        """How many clients a round works on side by side, and so how many devices it can use."""
        return facts.clients

    def client_memory(self, facts: RunFacts) -> int:
        """About how many bytes one client's work holds while it runs."""
        trainer, model = facts.trainer, facts.trainer.model
        optimizer = trees.nbytes(jax.eval_shape(trainer.new_optimizer, model.shapes))
        each = trees.nbytes(model.example) + model.activation_bytes
        activations = each * trainer.options.batch_size
        if trainer.after_first_layer:
            rows = facts.capacities[Role.TRAIN]
            activations += rows * (4 * rows + each)
        return 2 * trees.nbytes(model.shapes) + optimizer + activations

    def judging_memory(self, facts: RunFacts, images: int) -> int:
        """The same for judging one model on validation data, of which it takes `images` at once."""
        return 0

    def working_copies(self, facts: RunFacts) -> int:
        """About how many models a round holds, beside its state."""
        return 2 * facts.clients


class SharingRule(Rule):
    """A rule whose clients send their models."""

    batch_stats: Literal["shared", "local"] = option(
        "shared", "average BatchNorm statistics or not"
    )

    def shared_part(self, variables: Variables) -> Variables:
        """The collections that are sent and averaged."""
        return dict(variables) if self.batch_stats == "shared" else {"params": variables["params"]}


R = TypeVar("R", bound=Rule, covariant=True)


class Round(Method, Generic[R]):
    """A rule, bound to a model, its training and an attack."""

    rule: R
    trainer: Trainer
    attack: Attack
    kinds: tuple[type, ...] = struct.field(pytree_node=False, default=(), kw_only=True)

    def __post_init__(self) -> None:
        # JAX can take dataclasses of like fields for equal, and `jit` would reuse another's trace.
        object.__setattr__(self, "kinds", (type(self), type(self.rule), type(self.attack)))

    def initial_model(self, key: Array, pretrained: Tree) -> Variables:
        return dict(trees.merge(pretrained, self.trainer.model.init(keys.derive(key, "init"))))

    def initial_models(self, key: Array, federation: Federation, same: bool) -> Variables:
        """A padded stack of starting models."""
        if same:
            return dict(
                trees.repeat(self.initial_model(key, federation.pretrained), len(federation.ids))
            )
        seeds = keys.per_client(key, federation.ids)
        return dict(federation.axis.map(self.initial_model, seeds, shared=(federation.pretrained,)))

    def mean_model(self, stack: Variables) -> Variables:
        """The mean of the real clients' rows of a padded stack."""
        if not (leaves := jax.tree.leaves(stack)):
            return stack
        real = jnp.arange(len(leaves[0])) < self.clients
        mean = trees.weighted_sum(trees.floats(stack), real / self.clients)
        return dict(trees.merge(mean, trees.take(stack, 0)))
