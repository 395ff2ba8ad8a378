"""From dotted keys to a validated config."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lightyear_jax.config import choices, dotted, functions
from lightyear_jax.config.dotted import PARTITION_NAMES, DottedKeys
from lightyear_jax.config.resolved import Config
from lightyear_jax.config.sections import (
    AttackChoice,
    CheckpointOptions,
    ComputeOptions,
    EvalOptions,
    MethodChoice,
    ModelChoice,
    RunOptions,
    StageChoice,
)
from lightyear_jax.core import options
from lightyear_jax.core.errors import InputError, suggest
from lightyear_jax.core.options import Options
from lightyear_jax.data.options import DataOptions
from lightyear_jax.host.plugins import FROM_PYTHON, Own
from lightyear_jax.links.clock import PER_CLIENT, ClockOptions
from lightyear_jax.links.reliability import Reliability
from lightyear_jax.links.topology import TOPOLOGIES, TopologyOptions
from lightyear_jax.methods import Needs
from lightyear_jax.methods.catalogue import METHODS
from lightyear_jax.models import patterns
from lightyear_jax.models.adapter import Model
from lightyear_jax.models.catalogue import create, with_vocabulary
from lightyear_jax.stages import Stage
from lightyear_jax.stages.compression import Compression
from lightyear_jax.stages.defence import Defence
from lightyear_jax.stages.privacy import Privacy
from lightyear_jax.training import optimizers
from lightyear_jax.training.options import TrainOptions
from lightyear_jax.training.server_optimizer import ServerOptimizer

SECTIONS: dict[str, type[Options]] = {
    "data": DataOptions,
    "model": ModelChoice,
    "train": TrainOptions,
    "topology": TopologyOptions,
    "attack": AttackChoice,
    "defence": Defence,
    "network": Reliability,
    "clock": ClockOptions,
    "privacy": Privacy,
    "compression": Compression,
    "server": ServerOptimizer,
    "method": MethodChoice,
    "compute": ComputeOptions,
    "eval": EvalOptions,
    "checkpoint": CheckpointOptions,
}


def load(
    source: dotted.Source | None, overrides: DottedKeys | None = None, **objects: Any
) -> Config:
    tables, folder = dotted.read(source)
    if sweep_keys := tables.keys() & {"grid", "variants", "tune"}:
        raise InputError(
            f"The config has a [{min(sweep_keys)}] table. Run it with `lightyear sweep`, or "
            "in Python with lightyear_jax.sweep."
        )
    own = dotted.anchored(dotted.flatten(tables), folder)
    return parse(own | dotted.anchored(overrides or {}, Path.cwd()), **objects)


def parse(settings: DottedKeys, data: Any = None, stages: Any = None, **parts: Any) -> Config:
    """Validate `settings`. The Python objects, if given, replace the config's choices."""
    if not isinstance(stages, list | tuple | None):
        raise InputError(f"stages is {type(stages).__name__}. Give a list of them.")
    parts |= {f"stages.{place}": stage for place, stage in enumerate(stages or ())}
    passed = {"data.source": data} | {f"{table}.name": part for table, part in parts.items()}
    settings = {key: one for key, one in (*settings.items(), *passed.items()) if one is not None}
    for key, value in settings.items():
        _refuse_if_lost(key, value)
        settings[key] = functions.loaded(key, value) if key in functions.SIGNATURES else value
    settings |= {} if data is None else {"data.source": FROM_PYTHON}
    top = dotted.nest(settings)
    tables = {
        name: _table(name, top.pop(name, {}), next(iter(options.declared(cls))))
        for name, cls in SECTIONS.items()
    }
    staged = _table("stages", top.pop("stages", {}), "LABEL.name")
    for name in top.keys() - options.declared(RunOptions).keys():
        raise InputError(f"Unknown key {name}. {_suggest_anywhere(name)}")
    rule, data_options = choices.method(tables["method"]), _data(tables["data"])
    needs = rule.part.needs
    return Config(
        given=frozenset([*settings, *(".".join(key.split(".")[:2]) for key in settings)]),
        run=options.parse(RunOptions, top, ""),
        data=data_options,
        data_source=data_options.source if data is None else data,
        model=choices.model(tables["model"]),
        train=_train(options.table(needs.defaults, "train") | tables["train"]),
        topology=_topology(tables["topology"]),
        attack=choices.attack(tables["attack"]),
        stages=dict(_stage(label, table) for label, table in staged.items()),
        defence=_defence(tables["defence"]),
        network=options.parse(Reliability, tables["network"], "network").without_zeros(),
        clock=_clock(options.table(needs.defaults, "clock") | tables["clock"], needs),
        privacy=options.parse(Privacy, tables["privacy"], "privacy").checked(),
        compression=_compression(tables["compression"]),
        server=_server(options.table(needs.defaults, "server") | tables["server"]),
        method=rule,
        needs=needs,
        compute=options.parse(ComputeOptions, tables["compute"], "compute"),
        eval=_eval(tables["eval"]),
        checkpoint=options.parse(CheckpointOptions, tables["checkpoint"], "checkpoint"),
    )


def stored_model(table: Mapping[str, Any], passed: Any, description: Mapping[str, Any]) -> Model:
    """The model of a finished run, from its `[model]` table and its `run.json`."""
    table = {**table, "pretrained": None} | ({} if passed is None else {"name": passed})
    _refuse_if_lost("model.name", table["name"])
    model = choices.model(table)
    classes, image = len(description["classes"]), tuple(description["image"])
    vocabulary = description["coding"].get("vocabulary")
    arguments = with_vocabulary(model.part, model.options, vocabulary)
    base = create(model.part, arguments, classes, image, description["projection"])
    return patterns.adapted(base, model.head.patterns("frozen"), model.head.lora)


def _refuse_if_lost(key: str, value: Any) -> None:
    """A stored config only marks where an object was."""
    if isinstance(value, str | list) and FROM_PYTHON in str(value):
        part = key if key in functions.SIGNATURES else key.partition(".")[0]
        how = "Put it in the config" if key in functions.SIGNATURES else f"Pass {part}="
        raise InputError(f"This run's {part} came from Python. {how} again.")


def _table(name: str, table: Any, example: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InputError(f"{name} is a table, not a value. Set its keys, such as {name}.{example}.")
    return table


def _suggest_anywhere(name: str) -> str:
    for section, cls in [*SECTIONS.items(), *(("method", rule) for rule in METHODS.values())]:
        if name in options.declared(cls):
            return f"Did you mean {section}.{name}?"
    return suggest(name, [*options.declared(RunOptions), *SECTIONS, "stages"])


def _stage(label: str, table: Any) -> tuple[str, choices.Choice[StageChoice, Stage]]:
    if not (isinstance(table, dict) and re.fullmatch(r"[\w-]+", label)):
        raise InputError(
            f"stages.{label} is not valid. Give each stage a table with a one-word label, such as "
            "stages.clip.name = file.py:Clip."
        )
    return f"stages.{label}", choices.stage(f"stages.{label}", table)


def _train(table: Mapping[str, Any]) -> TrainOptions:
    train = options.parse(TrainOptions, table, "train")
    return train.replace(
        optimizer=_optimizer("train.optimizer", train.optimizer),
        proximal=train.proximal or None,
        label_smoothing=train.label_smoothing or None,
    )


def _server(table: Mapping[str, Any]) -> ServerOptimizer:
    server = options.parse(ServerOptimizer, table, "server")
    return server.replace(optimizer=_optimizer("server.optimizer", server.optimizer))


def _optimizer(key: str, choice: str | Own) -> str | Own:
    if isinstance(choice, Own):
        return choice
    return choices.known(key, choice, sorted(optimizers.named()))


def _compression(table: Mapping[str, Any]) -> Compression:
    if "name" not in table and (sizes := table.keys() & {"share", "bits"}):
        key = min(sizes)
        name = "top_k" if key == "share" else "qsgd"
        raise InputError(f"compression.{key} is set, but no code. Set compression.name = {name}.")
    return options.parse(Compression, table, "compression")


def _clock(table: Mapping[str, Any], needs: Needs) -> ClockOptions | None:
    if not (table or needs.concurrency):
        return None
    clock = options.parse(ClockOptions, table, "clock")
    for key in PER_CLIENT:
        if isinstance(path := getattr(clock, key), str) and not Path(path).is_file():
            raise InputError(
                f"clock.{key} = {Path(path).name!r} is no plain number, and {path} is no file. "
                "Give a number, a list with one for each client, or the path of a CSV."
            )
    return clock


def _defence(table: Mapping[str, Any]) -> Defence:
    defence = options.parse(Defence, table, "defence")
    return defence.replace(before=defence.steps)


def _eval(table: Mapping[str, Any]) -> EvalOptions:
    scores = options.parse(EvalOptions, table, "eval")
    if len(set(map(str, scores.also))) < len(set(scores.also)):
        raise InputError("Two of eval.also have one name, and so would their keys. Rename one.")
    return scores


def _data(table: Mapping[str, Any]) -> DataOptions:
    data = options.parse(DataOptions, table, "data")
    if isinstance(data.partition, str):
        _name_or_file("data.partition", data.partition, PARTITION_NAMES)
    counts = all(share.is_integer() and share < 2**53 for share in data.split)
    if not data.split[0] or not (counts or abs(sum(data.split) - 1) < 1e-3):
        raise InputError(
            f"data.split = {list(data.split)} is not valid. Give train, validation and test shares "
            "that sum to 1, or whole numbers in their proportion, with some for training."
        )
    if data.classes and data.mask_threshold is not None:
        raise InputError("data.classes and data.mask_threshold both set the classes. Keep one.")
    if isinstance(data.window, tuple) and data.window[1] <= 1:
        raise InputError("data.window is [centre, width], such as [40, 400]. Give a width above 1.")
    if (data.target_mean is None) != (data.target_std is None):
        raise InputError("data.target_mean and data.target_std go together. Set both.")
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
