"""Everything that a run needs, checked on the host before anything compiles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from lightyear_jax.compute.mapping import AXIS
from lightyear_jax.config import loading, parsing
from lightyear_jax.config.dotted import Source
from lightyear_jax.config.loading import LoadedConfig
from lightyear_jax.config.resolved import Config
from lightyear_jax.core.errors import InputError, for_stored_run, warn
from lightyear_jax.core.keys import host_rng
from lightyear_jax.core.trees import Tree
from lightyear_jax.data import capacity, leaks, shared_validation, splits
from lightyear_jax.data.client_arrays import ClientArrays, place
from lightyear_jax.data.dataset import Dataset, Rows, Subset
from lightyear_jax.data.statistics import Scales
from lightyear_jax.host import plugins
from lightyear_jax.links import topology
from lightyear_jax.links.clock import for_each_client
from lightyear_jax.methods import Facts, Federation, Method
from lightyear_jax.methods.rounds.bound import BoundMethod
from lightyear_jax.methods.rounds.federation import Graph
from lightyear_jax.models import catalogue, patterns
from lightyear_jax.models.adapter import Model
from lightyear_jax.models.zoo.small import MLP
from lightyear_jax.runs.placing import devices, placement
from lightyear_jax.runs.placing.placement import Footprint
from lightyear_jax.runs.preparing import frozen_features, private_inputs, starting, trials
from lightyear_jax.runs.preparing.frozen_features import Heads
from lightyear_jax.runs.storing.folder import Record
from lightyear_jax.runs.storing.upgrades import OUTDATED
from lightyear_jax.training import sample_space
from lightyear_jax.training.trainer import Trainer


@dataclass(frozen=True)
class Experiment:
    loaded: LoadedConfig
    method: BoundMethod
    facts: Facts
    arrays: ClientArrays
    attackers: Rows
    graph: tuple[Rows, Rows] | None
    shared_validation: tuple[Rows, Rows] | None
    pretrained: Tree
    footprint: Footprint
    heads: Heads

    @property
    def config(self) -> Config:
        return self.loaded.config

    def with_chunk(self, chunk: int) -> "Experiment":
        """With at most so many clients side by side, which changes only the rounding."""
        arrays, footprint = placement.with_chunk(self.method, self.facts, self.arrays, chunk)
        return replace(self, arrays=arrays, footprint=footprint)

    def with_features(self, federation: Federation, weights: Tree) -> Federation:
        """With what a frozen body makes of its samples, if `weights` has all of that body."""
        shared = self.shared_validation[0] if self.shared_validation else None
        return frozen_features.attached(federation, self.heads, self.arrays, shared, weights)

    def federation(self) -> Federation:
        """Put the data on the devices."""
        arrays, dataset = self.arrays, self.loaded.dataset
        axis, clients = arrays.axis, self.method.clients
        test = dataset.global_test
        attacks, graph = np.isin(np.arange(clients), self.attackers), None
        if self.graph is not None:
            ghosts = [(0, 0), (0, axis.padded(clients) - clients), (0, 0)]
            by_client = NamedSharding(axis.mesh, PartitionSpec(None, AXIS))
            graph = Graph(*(place(np.pad(table, ghosts), by_client) for table in self.graph))
        global_test, shared = None, self.shared_validation
        if len(test):
            global_test = arrays.shared(dataset.x[test], dataset.y[test], axis.chunk)

        def number(value: int) -> jax.Array:
            return place(np.asarray(value, np.int32), axis.replicated)

        return Federation(
            train=arrays.split(Subset.TRAIN),
            validation=arrays.split(Subset.VALIDATION),
            test=arrays.split(Subset.TEST),
            shared_validation=shared
            and arrays.shared(*shared, placement.side_by_side(self.method, axis)),
            global_test=global_test,
            graph=graph,
            attackers=arrays.per_client(attacks),
            rounds=number(self.config.run.rounds),
            pretrained=jax.tree.map(lambda array: place(array, axis.replicated), self.pretrained),
            clients=clients,
            axis=axis,
            poisoners=arrays.profile(Subset.TRAIN, attacks & self.config.attack.part.poisons_data),
            attack_start=number(self.config.attack.head.start),
            attack_stop=(stop := self.config.attack.head.stop) and number(stop),
        )


def build(
    config: Source,
    *,
    model: Any = None,
    data: Any = None,
    method: Any = None,
    attack: Any = None,
    stages: Sequence[Any] | None = None,
) -> tuple[Method, Federation]:
    """The method and federation that `run` would use, for a loop of your own.

    >>> config = {"method.name": "dfedavg", "data.clients": 2, "model.hidden": 1}
    >>> method, federation = build(config)
    >>> key = jax.random.key(0)
    >>> state, info = jax.jit(method.step)(key, jax.jit(method.init)(key, federation), federation)
    >>> int(state.round), int(info["bytes_sent"])
    (1, 6440)
    """
    parsed = parsing.load(
        config, model=model, data=data, method=method, attack=attack, stages=stages
    )
    experiment = prepare(loading.load(parsed))
    # A random body depends on the key that `init` will be given.
    return experiment.method, experiment.with_features(
        experiment.federation(), experiment.pretrained
    )


def prepare(loaded: LoadedConfig, begun: Record | None = None) -> Experiment:
    """`begun` is the description of a stored run that it continues, and goes on as it began."""
    with for_stored_run(begun is not None):
        return _prepare(loaded, begun or {})


def _prepare(loaded: LoadedConfig, begun: Record) -> Experiment:
    config, dataset, outdated = loaded.config, loaded.dataset, begun.get("outdated", ())
    seed, clients = config.run.seed, config.data.clients
    offered = devices.available(config.compute)
    attackers = _attackers(config)
    leaks.check(dataset)
    apart = begun.get("splits_apart", config.privacy.is_on)
    assignment = splits.assign(dataset, config.data, seed, apart)
    graph = None
    if config.needs.links == "graph":
        graph = topology.draw(config.topology, clients, max(1, config.run.rounds), seed)
    base = create_model(config, dataset)
    catalogue.check_output(base, len(dataset.classes), dataset.task)
    if dataset.coding.get("is_causal") and config.model.name not in catalogue.MODELS:
        trials.of_causality(base, dataset.coding["vocabulary"])
    model = _divided(config, base, fixes_norms="statistics" not in outdated)
    capacities = capacity.capacities(dataset, assignment, config.data)
    sizes = assignment.sizes[Subset.TRAIN].astype(int)
    clock = config.clock and config.clock.drawn(clients, dataset.client_site_names, seed)
    pipeline = config.pipeline.replace(clock=clock, amounts=_amounts(config))
    with plugins.blame_user_code():
        trainer = _trainer(config, model, sizes.mean(), capacities[Subset.TRAIN])
        senders = config.needs.senders(clients, len(attackers))
        for stage in (pipeline.attack, *pipeline.stages.values()):
            trials.of_stage(stage, model, dataset.y)
        trials.of_own_functions(trainer, pipeline.server, config.eval, dataset.y)
        pipeline = pipeline.resolve(senders)
    facts = Facts(
        trainer=trainer,
        pipeline=pipeline,
        train_sizes=sizes,
        validation_sizes=assignment.sizes[Subset.VALIDATION].astype(int),
        capacities=capacities,
        degree=config.topology.degree if graph is None else int(graph[1].sum(2).max()),
        attackers=len(attackers),
        senders=senders,
        task=dataset.task,
        budget=placement.largest_budget(config.compute, offered),
        rounds=config.run.rounds,
        eval_every=config.eval.every,
        differentiable=config.compute.differentiable,
        dynamic=config.topology.dynamic,
        graph=graph,
    )
    with plugins.blame_user_code():
        method = BoundMethod.of(config.method.part.resolve(facts), facts)
    shared = None
    if method.needs.shared_validation:
        sources = (dataset, loaded.external, assignment, config.data, seed)
        shared = shared_validation.select(*sources, by_client=method.needs.validation_by_client)
        facts = replace(facts, shared_validation=len(shared[1]))
    if config.eval.ranked_average and len(dataset.global_test) < 2:
        raise InputError(
            "eval.ranked_average needs the source's test set, and it has none. Unset it."
        )
    weights, scales = starting.weights_and_scales(config, dataset, base)
    if begun:
        scales = Scales(np.array([begun["mean"], begun["std"]]), _array(begun.get("target_scale")))
    elif method.states_epsilon:
        private_inputs.check(config, dataset, assignment)
        scales = private_inputs.scales(config.data, dataset, scales)
    if "scales" in outdated and method.privacy:
        method = method.replace(privacy=method.privacy.replace(gap=OUTDATED["scales"]))
    arrays_on = partial(
        ClientArrays,
        dataset,
        assignment,
        config.data,
        capacities,
        config.train.class_weights,
        config.train.batch_size,
        known=scales,
    )
    plan = partial(placement.plan, config.compute, offered, method, facts)
    heads = Heads.of(facts, method.needs, len(dataset.y))
    try:
        arrays, footprint = plan(partial(arrays_on, widths=heads.widths))
    except InputError:  # the run may still fit without features
        heads, (arrays, footprint) = Heads(), plan(arrays_on)
    _ = arrays.statistics  # refuses a wrong data.mean or data.std
    experiment = Experiment(
        loaded, method, facts, arrays, attackers, graph, shared, weights, footprint, heads
    )
    if begun.get("chunk") and config.compute.chunk is None:
        return experiment.with_chunk(begun["chunk"])
    return experiment


def create_model(config: Config, dataset: Dataset) -> Model:
    projection = config.needs.projection
    if projection and config.model.name in catalogue.MODELS and config.model.part is not MLP:
        raise InputError(
            f"method.projection turns images into vectors, which {config.model.name} cannot read. "
            "Use the mlp, or unset it."
        )
    device = (devices.on_cpu(config.compute), config.compute.precision)
    source, classes, image = config.model.part, len(dataset.classes), dataset.x.shape[1:]
    vocabulary = dataset.coding.get("vocabulary")
    options = catalogue.with_vocabulary(source, config.model.options, vocabulary)
    return catalogue.create(source, options, classes, image, projection, *device)


def _array(values: list[Any] | None) -> Rows | None:
    return None if values is None else np.array(values)


def _divided(config: Config, base: Model, fixes_norms: bool) -> Model:
    head, kept = config.model.head, frozenset(config.needs.personal(base))
    frozen, personal = head.patterns("frozen"), head.patterns("personal")
    return patterns.divided(base, frozen, personal, head.lora, kept, fixes_norms)


def _amounts(config: Config) -> Rows | None:
    """Each client's epochs or steps, if they are a list and the method reads them."""
    unit, amount = config.train.amount
    if not isinstance(amount, tuple) or f"train.{unit}" in config.ignored:
        return None
    return for_each_client(f"train.{unit}", amount, config.data.clients).astype(np.int32)


def _trainer(config: Config, model: Model, size: float, capacity: int) -> Trainer:
    unit, amount = config.train.amount
    train = config.train.without_zeros().replace(**{unit: int(np.max(amount, initial=1))})
    rest = sample_space.rest_of(model, train, size, capacity)
    rounds = config.run.rounds if train.schedule == "cosine" else None
    return Trainer(train, model, after_first_layer=rest, rounds=rounds)


def _attackers(config: Config) -> Rows:
    """Their ids. A larger count adds to the same attackers, so counts compare fairly."""
    chosen, clients = config.attack.head.clients, config.data.clients
    if isinstance(chosen, tuple) and (
        len(set(chosen)) < len(chosen) or max(chosen, default=0) >= clients
    ):
        raise InputError(
            f"attack.clients = {list(chosen)} is not valid. "
            f"Give distinct ids from 0 to {clients - 1}."
        )
    count = len(chosen) if isinstance(chosen, tuple) else chosen
    if count >= clients:
        raise InputError(
            f"attack.clients makes {count} of {clients} clients attack, which leaves no honest one "
            f"to score. Lower it to {clients - 1} or fewer."
        )
    if count and (start := config.attack.head.start) > config.run.rounds:
        warn(f"Nobody attacks yet: attack.start = {start} is past the last round.")
    if isinstance(chosen, tuple):
        return np.sort(np.array(chosen, int))
    return np.sort(host_rng(config.run.seed, "attackers").permutation(clients)[:count])
