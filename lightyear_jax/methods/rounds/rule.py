"""A rule is a method's `[method]` table: its options, and what it needs of the run."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from lightyear_jax.core.options import option
from lightyear_jax.core.tasks import Task
from lightyear_jax.core.trees import Variables
from lightyear_jax.data.dataset import Rows
from lightyear_jax.models.adapter import Model
from lightyear_jax.models.divided import PERSONAL
from lightyear_jax.stages.pipeline import Pipeline
from lightyear_jax.stages.stage import Roster
from lightyear_jax.training.trainer import Trainer

if TYPE_CHECKING:
    from lightyear_jax.methods.rounds.round import Round

BatchStats = Literal["shared", "local"]


@dataclass(frozen=True)
class RunFacts:
    """What is known of a run before anything compiles.

    Attributes:
      degree: the most neighbours that any client has; for a server, `topology.degree`.
      attackers: how many clients attack.
      budget: the bytes that a device may use.
      capacities: the padded length of each split.
      slots, dynamic: the padded number of neighbours, and whether they change between rounds.
      graph: [graphs, clients, slots] neighbours and their mask, unless there is a server.
      shared_validation: the size of the server's validation set, once it is chosen.
    """

    trainer: Trainer
    pipeline: Pipeline
    train_sizes: Rows
    validation_sizes: Rows
    degree: int
    attackers: int
    task: Task
    budget: int
    capacities: Sequence[int]
    rounds: int
    eval_every: int
    slots: int
    dynamic: bool
    shared_validation: int = 0
    graph: tuple[Rows, Rows] | None = None

    @property
    def clients(self) -> int:
        return len(self.train_sizes)

    @property
    def segmentation(self) -> bool:
        return self.task is Task.SEGMENTATION


class Rule(Protocol):
    def resolve(self, facts: RunFacts) -> "Rule":
        """Refuse a run that the rule cannot serve, and fill in the options that depend on it."""

    def bind(self, facts: RunFacts) -> "Round[Any]": ...


class Traits(NamedTuple):
    """What a rule may tell the config and the runner, by attributes of these names.

    Attributes:
      unused: its keys that mean nothing beside its other values.
      train_defaults, server_defaults: its own defaults for the keys of those tables.
      personal_leaves: the names of those of a model's leaves that it keeps personal.
      ignored_train_keys: those that it never reads.
      uses_total_rounds: whether a schedule of its own depends on the length of the run.
      uses_degree: whether it reads `topology.degree`, though it has no graph.
      validates_in_batches: whether the order of the shared validation set matters to it.
      selective: whether the run records who accepted whom.
      copies_a_client: about how many models a round holds for each client, beside its state.
      keeps_own_models: whether each client trains on from a model of its own, by gradients.
      clients_per_round: the size of its cohort, if it samples one.
      attackers_withstood: the f that the user gave it.
      scores_by_krum: whether it chooses by Krum's score, which an attack may know.
    """

    unused: frozenset[str] = frozenset()
    train_defaults: Mapping[str, Any] = {}
    server_defaults: Mapping[str, Any] = {}
    personal_leaves: Callable[[Model], Collection[str]] = lambda model: ()
    ignored_train_keys: frozenset[str] = frozenset()
    uses_total_rounds: bool = False
    uses_graph: bool = False
    uses_degree: bool = False
    needs_shared_validation: bool = False
    validates_in_batches: bool = False
    input_projection: int | None = None
    selective: bool = False
    copies_a_client: float = 2
    keeps_own_models: bool = False
    clients_per_round: int | None = None
    attackers_withstood: int | None = None
    scores_by_krum: bool = False

    @classmethod
    def of(cls, rule: object) -> "Traits":
        return cls(**{name: getattr(rule, name) for name in cls._fields if hasattr(rule, name)})


def roster_of(traits: Traits, clients: int, attackers: int) -> Roster:
    senders = min(traits.clients_per_round or clients, clients)
    expected, given = -(-attackers * senders // clients), traits.attackers_withstood
    withstood = max(1, expected) if given is None else given
    return Roster(senders, expected, withstood, traits.scores_by_krum)


def batch_stats_option() -> Any:
    return option("shared", "average BatchNorm statistics or not")


def shared_part(batch_stats: BatchStats, variables: Variables) -> Variables:
    """The collections that are sent and averaged."""
    if batch_stats == "local":
        return {"params": variables["params"]}
    return {name: tree for name, tree in variables.items() if name != PERSONAL}
