"""From settings to a validated config, and back to the tables that rerun it."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightyear_jax.config import dotted
from lightyear_jax.config.dotted import FROM_PYTHON, PARTITION_NAMES, DottedKeys
from lightyear_jax.config.sections import (
    AttackChoice,
    CheckpointOptions,
    ComputeOptions,
    EvalOptions,
    MethodChoice,
    ModelChoice,
    RunOptions,
)
from lightyear_jax.core import options
from lightyear_jax.core.errors import InputError, spelled, suggest, warn
from lightyear_jax.core.options import Options
from lightyear_jax.data.options import DataOptions
from lightyear_jax.host import plugins
from lightyear_jax.methods.catalogue import METHODS
from lightyear_jax.methods.ntk.ntk_fl import NtkFl
from lightyear_jax.methods.rounds.rule import Round, Rule
from lightyear_jax.models import pretrained
from lightyear_jax.models.adapter import Model
from lightyear_jax.models.catalogue import MODELS, create, is_module
from lightyear_jax.network.attacks import ATTACKS, Attack
from lightyear_jax.network.topology import TOPOLOGIES, TopologyOptions
from lightyear_jax.training.options import TrainOptions

SECTIONS: dict[str, type[Options]] = {
    "data": DataOptions,
    "model": ModelChoice,
    "train": TrainOptions,
    "topology": TopologyOptions,
    "attack": AttackChoice,
    "method": MethodChoice,
    "compute": ComputeOptions,
    "eval": EvalOptions,
    "checkpoint": CheckpointOptions,
}
_PLACE_IN_CLUSTER = {
    f"compute.{key}" for key in ("coordinator", "processes", "process", "local_devices")
}


@dataclass(frozen=True)
class Config:
    """A run, described.

    Attributes:
      given: the keys that the user set.
      model_source: a built-in model's class, or the user's factory or module.
      data_source: `data.source`, or the arrays passed from Python.
    """

    given: frozenset[str]
    run: RunOptions
    data: DataOptions
    data_source: Any
    model: ModelChoice
    model_source: Any
    model_options: dict[str, Any]
    train: TrainOptions
    topology: TopologyOptions
    attack_choice: AttackChoice
    attack: Attack
    method: MethodChoice
    method_options: dict[str, Any]
    rule: Rule
    compute: ComputeOptions
    eval: EvalOptions
    checkpoint: CheckpointOptions

    @property
    def ignored(self) -> set[str]:
        """The keys that have no effect on this run."""
        topology = self.topology.unused
        if not self.rule.uses_graph:
            sizes_cohort = isinstance(self.rule, NtkFl) and self.rule.clients_per_round is None
            topology = options.declared(TopologyOptions).keys() - (
                {"degree"} if sizes_cohort else set()
            )
        shared = {"validation_source", "label_map", "imbalance"}
        unused: dict[str, Collection[str]] = {
            "data": self.data.unused | (set() if self.rule.needs_shared_validation else shared),
            "train": self.train.unused | self.rule.ignored_train_keys,
            "topology": topology,
            "method": self.rule.unused,
        }
        return {f"{section}.{key}" for section, keys in unused.items() for key in keys}

    @property
    def neutral(self) -> set[str]:
        """The keys that were added after runs were stored, and that stand at their defaults."""
        tables = self._tables()
        declaring: list[tuple[str, type]] = [*SECTIONS.items()]
        declaring += [("attack", type(self.attack)), ("method", type(self.rule))]
        declaring += [("model", MODELS[self.model.name])] if self.model.name in MODELS else []
        keys = {
            f"{name}.{k}" for name, cls in declaring for k in options.neutral(cls, tables[name])
        }
        return keys | options.neutral(RunOptions, tables)

    def dotted_keys(self) -> DottedKeys:
        """Every key that has an effect, with its value."""
        left_out = self.ignored | _PLACE_IN_CLUSTER
        flat = dotted.flatten(self._tables()).items()
        return {key: value for key, value in flat if ".".join(key.split(".")[:2]) not in left_out}

    def _tables(self) -> dict[str, Any]:
        values = options.values_of
        return {
            **values(self.run),
            "data": values(self.data),
            "model": values(self.model) | self.model_options,
            "train": values(self.train),
            "topology": values(self.topology),
            "attack": values(self.attack_choice) | values(self.attack),
            "method": values(self.method) | self.method_options,
            "compute": values(self.compute),
            "eval": values(self.eval),
            "checkpoint": values(self.checkpoint),
        }

    def warn_of_ignored(self) -> None:
        if keys := sorted(self.given & self.ignored):
            warn(
                f"Ignored, as without effect on this run of {self.method.name}: {', '.join(keys)}."
            )


def load(
    source: dotted.Source | None, overrides: DottedKeys | None = None, **objects: Any
) -> Config:
    tables, folder = dotted.read(source)
    if sweep_keys := tables.keys() & {"grid", "variants", "tune"}:
        raise InputError(
            f"The config has a [{min(sweep_keys)}] table. Run it with `lightyear sweep`."
        )
    own = dotted.anchored(dotted.flatten(tables), folder)
    return parse(own | dotted.anchored(overrides or {}, Path.cwd()), **objects)


def parse(settings: DottedKeys, model: Any = None, data: Any = None, method: Any = None) -> Config:
    """Validate `settings`. The Python objects, if given, replace the config's choices."""
    settings = {key: value for key, value in settings.items() if value is not None}
    for key, passed in {"model.name": model, "data.source": data, "method.name": method}.items():
        if passed is not None:
            settings[key] = FROM_PYTHON
        elif settings.get(key) == FROM_PYTHON:
            argument = key.partition(".")[0]
            raise InputError(f"This run's {argument} came from Python. Pass {argument}= again.")
    top = dotted.nest(settings)
    tables = {name: _table(name, top.pop(name, {})) for name in SECTIONS}
    for name in top.keys() - options.declared(RunOptions).keys():
        raise InputError(f"Unknown key {name}. {_suggest_anywhere(name)}")
    model_choice, model_source, model_options = _model(tables["model"], model)
    attack_choice, attack = _attack(tables["attack"])
    method_choice, rule, method_options = _method(tables["method"], method)
    data_options = _data(tables["data"])
    return Config(
        given=frozenset(".".join(key.split(".")[:2]) for key in settings),
        run=options.parse(RunOptions, top, ""),
        data=data_options,
        data_source=data_options.source if data is None else data,
        model=model_choice,
        model_source=model_source,
        model_options=model_options,
        train=options.parse(TrainOptions, {**rule.train_defaults, **tables["train"]}, "train"),
        topology=_topology(tables["topology"]),
        attack_choice=attack_choice,
        attack=attack,
        method=method_choice,
        method_options=method_options,
        rule=rule,
        compute=options.parse(ComputeOptions, tables["compute"], "compute"),
        eval=options.parse(EvalOptions, tables["eval"], "eval"),
        checkpoint=options.parse(CheckpointOptions, tables["checkpoint"], "checkpoint"),
    )


def stored_model(table: Mapping[str, Any], passed: Any, description: Mapping[str, Any]) -> Model:
    """The model of a finished run, from its `[model]` table and its `run.json`."""
    if passed is None and table["name"] == FROM_PYTHON:
        raise InputError("This run's model came from Python. Pass model= again.")
    _, source, own = _model({**table, "pretrained": None}, passed)
    classes, image = len(description["classes"]), tuple(description["image"])
    return create(source, own, classes, image, description["projection"])


def _table(name: str, table: Any) -> dict[str, Any]:
    if not isinstance(table, dict):
        first = next(iter(options.declared(SECTIONS[name])))
        raise InputError(f"{name} is a table, not a value. Set its keys, such as {name}.{first}.")
    return table


def _suggest_anywhere(name: str) -> str:
    for section, cls in {**SECTIONS, "method": METHODS["lightyear"]}.items():
        if name in options.declared(cls):
            return f"Did you mean {section}.{name}?"
    return suggest(name, [*options.declared(RunOptions), *SECTIONS])


def _split(section: str, table: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A table's choice, and the rest of its keys, which are options of what was chosen."""
    own = options.declared(SECTIONS[section])
    choice = options.parse(SECTIONS[section], {k: v for k, v in table.items() if k in own}, section)
    return choice, {key: value for key, value in table.items() if key not in own}


def _known(key: str, name: str, choices: Collection[str]) -> str:
    if known := spelled(name, choices):
        return known
    raise InputError(f"{key} = {name!r} is unknown. {suggest(name, choices)}")


def _own_options(cls: type, rest: Mapping[str, Any], section: str, name: str) -> dict[str, Any]:
    """Every option of the chosen class, checked or at its default."""
    fields = options.declared(cls)
    for key in rest.keys() - fields.keys():
        keys = [f"{section}.{known}" for known in (*options.declared(SECTIONS[section]), *fields)]
        remedy = suggest(f"{section}.{key}", keys)
        raise InputError(f"Unknown key {section}.{key} for {name}. {remedy}")
    values = {key: field.default for key, field in fields.items()}
    values |= options.validate(cls, rest, section)
    return {key: value for key, value in values.items() if value is not None}


def _no_options(rest: Mapping[str, Any], section: str) -> dict[str, Any]:
    if rest:
        raise InputError(
            f"{section}.{min(rest)} cannot change a {section} that is already built. "
            "Remove the key, or pass a factory."
        )
    return {}


def _model(table: Mapping[str, Any], passed: Any) -> tuple[ModelChoice, Any, dict[str, Any]]:
    choice, rest = _split("model", table)
    if passed is not None:
        source = passed
        rest = _no_options(rest, "model") if is_module(passed) else rest
    elif plugins.is_reference(choice.name):
        source = plugins.load(choice.name, "model.name")
    else:
        choice = choice.replace(name=_known("model.name", choice.name, MODELS))
        source = MODELS[choice.name]
        rest = _own_options(source, rest, "model", choice.name)
    if choice.pretrained and choice.name not in pretrained.NAMINGS:
        raise InputError(
            f"model.pretrained works for {', '.join(pretrained.NAMINGS)}, "
            f"not {choice.name}. Unset it."
        )
    return choice, source, rest


def _method(table: Mapping[str, Any], passed: Any) -> tuple[MethodChoice, Rule, dict[str, Any]]:
    choice, rest = _split("method", table)
    source = passed.rule if isinstance(passed, Round) else passed
    if source is None and plugins.is_reference(choice.name):
        source = plugins.load(choice.name, "method.name")
    elif source is None:
        choice = choice.replace(name=_known("method.name", choice.name, METHODS))
        source = METHODS[choice.name]
    if isinstance(source, Rule):
        return choice, source, _no_options(rest, "method")
    if inspect.isclass(source) and issubclass(source, Rule):
        rest = _own_options(source, rest, "method", choice.name)
    rule = plugins.call(source, rest, "method") if callable(source) else source
    if not isinstance(rule, Rule):
        raise InputError(
            f"The method is {type(rule).__name__}. Give a PeerRule or a ServerRule, "
            "from lightyear_jax.methods."
        )
    return choice, rule, rest


def _attack(table: Mapping[str, Any]) -> tuple[AttackChoice, Attack]:
    choice, rest = _split("attack", table)
    name = _known("attack.name", choice.name, ATTACKS)
    attack = ATTACKS[name](**_own_options(ATTACKS[name], rest, "attack", name))
    if name != "none" and "clients" not in table:
        raise InputError(
            f"attack.name = {name} has no attackers. Set attack.clients, such as to 2."
        )
    if choice.clients and "name" not in table:
        raise InputError("attack.clients is set, but no attack. Set attack.name, such as to noise.")
    if (name == "none") == bool(choice.clients):
        warn("Nobody attacks where attack.name = none or attack.clients = 0.")
    if name == "none" or not (choice.clients or attack.measure_name):
        return AttackChoice(), ATTACKS["none"]()  # one run serves every attack's control
    return choice.replace(name=name), attack


def _data(table: Mapping[str, Any]) -> DataOptions:
    data = options.parse(DataOptions, table, "data")
    _name_or_file("data.partition", data.partition, PARTITION_NAMES)
    counts = all(share.is_integer() and share < 2**53 for share in data.split)
    if not data.split[0] or not (counts or abs(sum(data.split) - 1) < 1e-3):
        raise InputError(
            f"data.split = {list(data.split)} is not valid. Give train, validation and test shares "
            "that sum to 1, or whole numbers in their proportion, with some for training."
        )
    if data.classes and data.mask_threshold is not None:
        raise InputError("data.classes and data.mask_threshold both set the classes. Keep one.")
    if data.label_map and not data.validation_source:
        raise InputError(
            "data.label_map maps a data.validation_source. Set that, or unset the map."
        )
    return data


def _topology(table: Mapping[str, Any]) -> TopologyOptions:
    topology = options.parse(TopologyOptions, table, "topology")
    _name_or_file("topology.name", topology.name, TOPOLOGIES)
    return topology


def _name_or_file(key: str, value: str, names: Collection[str]) -> None:
    if value not in names and not Path(value).is_file():
        remedy = suggest(Path(value).name, names)
        raise InputError(
            f"{key} = {Path(value).name!r} is unknown, and {value} is no file. {remedy}"
        )
