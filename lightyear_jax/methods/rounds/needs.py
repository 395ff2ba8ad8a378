"""What a method declares to a run, and what the run tells it before anything compiles."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lightyear_jax.aggregators.vectors import Bound
from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import errors
from lightyear_jax.core.tasks import Task
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.data.dataset import Rows
from lightyear_jax.models.adapter import Model
from lightyear_jax.models.divided import PERSONAL
from lightyear_jax.stages.pipeline import Feature, Pipeline
from lightyear_jax.stages.stage import Senders
from lightyear_jax.training.trainer import Trainer

BatchStats = Literal["shared", "local"]
Weighting = Literal["uniform", "size", "metropolis"]
_BUFFER = 10


@dataclass(frozen=True)
class Needs:
    """All that a run must know of a method.

    Attributes:
      links: whether its clients talk to a server, to their neighbours on a graph, or to nobody.
      cohort: how many clients a server samples each round. None takes all.
      selection: a `Selection`, or a function like one, that chooses them in place of chance.
      concurrency: how many clients are at work at once, for a server that never waits. Its cohort
        is then the next to arrive: by default 10, and at most half of those at work.
      shared_validation: whether it reads `federation.shared_validation`.
      validation_by_client: whether that set must keep each client's samples together.
      batch_stats: whether BatchNorm statistics are sent, or stay with their client.
      message: (trainer, a client's variables, the shared validation set) -> what that client sends
        in their place, such as predictions.
      weighting: how a peer that suspects nobody weighs its neighbours, which an attack may know.
      fixed_sum: a promise that the server reads nothing of its clients but a sum of their updates
        whose weights do not depend on them. Only then can `[privacy]` state an ε.
      trains: whether clients train by gradients, through `round.train`.
      personal: the names of those leaves of a model that stay with each client.
      projection: the number of dimensions to which inputs are projected.
      total_rounds: whether a schedule of its own depends on the length of the run.
      defaults: its own defaults for keys of `[train]`, `[server]` and `[clock]`.
      presets: the keys of `[train]`, `[server]` and `[compression]` that its options stand for.
      train_keys: which keys of `[train]` it reads: all, those of the learning rate, or none.
      degree: whether it reads `topology.degree`, though it has no graph.
      withstands, krum: the f that it was given, and whether it chooses by Krum's score.
      scores: what a peer reads of each neighbour to judge it, for the memory plan. A `PeerRule`
        that reads nothing has no `scorer`, and records no choices.
      copies: about how many models a round holds for each client, beside its state.
      work_bytes: what one client's work holds at once, where that exceeds its training.
      parallel: false if devices cannot share its clients' work.
      busy_devices: the most devices that it can keep busy, if that is fewer than one a client.

    >>> Needs(links="graph").but(copies=3).copies
    3
    """

    links: Literal["server", "graph", "none"] = "server"
    cohort: int | None = None
    shared_validation: bool = False
    validation_by_client: bool = False
    batch_stats: BatchStats = "shared"
    message: Callable[[Trainer, Variables, Samples | None], Tree] | None = None
    weighting: Weighting = "metropolis"
    fixed_sum: bool = False
    trains: bool = True
    personal: Callable[[Model], Collection[str]] = lambda model: ()
    projection: int | None = None
    total_rounds: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)
    presets: Mapping[str, Any] = field(default_factory=dict)
    train_keys: Literal["all", "rate", "none"] = "all"
    degree: bool = False
    withstands: int | None = None
    krum: bool = False
    scores: Literal["nothing", "weights", "outputs"] = "nothing"
    copies: float = 2
    work_bytes: Callable[["Facts"], int] = lambda facts: 0
    parallel: bool = True
    busy_devices: int | None = None
    selection: Any = None
    concurrency: int | None = None

    def but(self, **changes: Any) -> "Needs":
        return replace(self, **changes)

    def sent(self, variables: Variables) -> Variables:
        """The collections that leave a client."""
        if self.batch_stats == "local":
            return {"params": variables["params"]}
        return {name: tree for name, tree in variables.items() if name != PERSONAL}

    def cohort_of(self, clients: int) -> int:
        """How many of so many clients a round hears."""
        if self.concurrency and not self.cohort:
            return max(1, min(_BUFFER, min(self.concurrency, clients) // 2))
        return self.cohort or clients

    def senders(self, clients: int, attackers: int) -> Senders:
        count = min(self.cohort_of(clients), clients)
        expected = -(-attackers * count // clients)
        withstood = max(1, expected) if self.withstands is None else self.withstands
        return Senders(count, expected, withstood, self.krum)


@dataclass(frozen=True)
class Facts:
    """What `resolve` may know of a run.

    Attributes:
      train_sizes, validation_sizes: [clients] numbers of samples.
      degree: the most neighbours that any client has; for a server, `topology.degree`.
      attackers: how many clients attack.
      senders: how many send in a round, and how many attackers to expect among them.
      budget: the bytes that a device may use.
      capacities: the padded length of each split.
      graph: [graphs, clients, slots] neighbours and their mask, if there is a graph.
      dynamic: whether the graph changes between rounds.
      shared_validation: the size of the shared validation set, once it is chosen.

    >>> from lightyear_jax import build
    >>> from lightyear_jax.methods import FedAvg
    >>> class Whole(FedAvg):
    ...     def resolve(self, facts):
    ...         facts.refuse("it needs every entry of an update.", "compression")
    ...         return self
    >>> build({"compression.name": "top_k"}, method=Whole)
    Traceback (most recent call last):
    lightyear_jax.core.errors.InputError: [compression] has no meaning here: it needs every entry \
of an update.
    """

    trainer: Trainer
    pipeline: Pipeline
    train_sizes: Rows
    validation_sizes: Rows
    degree: int
    attackers: int
    senders: Senders
    task: Task
    budget: int
    capacities: Sequence[int]
    rounds: int
    eval_every: int
    graph: tuple[Rows, Rows] | None
    dynamic: bool
    differentiable: bool
    shared_validation: int = 0

    @property
    def clients(self) -> int:
        return len(self.train_sizes)

    @property
    def model(self) -> Model:
        return self.trainer.model

    @property
    def inputs(self) -> int:
        """How many messages reach a server's rule in a round, once `[defence]` has merged some."""
        defence, count = self.pipeline.defence, self.senders.count
        return defence.inputs(count) if defence else count

    def uses(self, feature: Feature) -> bool:
        return feature in self.pipeline.features

    def refuse(self, reason: str, *features: Feature) -> None:
        """Raise an `InputError` that ends with `reason`, if the run uses any of the `features`."""
        for feature in filter(self.uses, features):
            part = self.pipeline.features[feature]
            raise errors.InputError(f"{part} has no meaning here: {reason}")

    def refuse_new(self, message: str) -> None:
        """Refuse to begin a run. A stored one goes on, with a warning."""
        errors.refuse_new(message)

    def tolerated(self, rule: object, f: int | None, times: int = 2, spare: int = 0) -> int:
        """The attackers to withstand, for a rule that needs more than times · f + spare inputs.

        An unset `f` is `defence.f`, or else as many as a cohort expects.
        """
        if f is None:
            defence = self.pipeline.defence
            f = defence.f if defence and defence.f is not None else self.senders.withstood
        noun = "clients" if self.inputs == self.senders.count else "buckets"
        Bound(times, spare).refuse_beyond(type(rule).__name__, "method.f", self.inputs, f, noun)
        return f
