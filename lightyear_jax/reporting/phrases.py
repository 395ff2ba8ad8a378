"""A run's settings in words."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightyear_jax.config import declarations, dotted
from lightyear_jax.host.plugins import FROM_PYTHON
from lightyear_jax.reporting.results import Group
from lightyear_jax.runs.storing.folder import Record

_NOUNS = {
    "variant": "variant",
    **{f"{table}.name": table for table in ("method", "model", "attack", "compression")},
    "data.source": "source",
    "data.alpha": "Dirichlet concentration",
    "data.split": "train, validation and test shares",
    "data.holdout": "shared validation data",
    "data.hold_out_sites": "held-out sites",
    "data.size": "image size",
    "model.hidden": "hidden width",
    "model.lora": "LoRA rank",
    "train.optimizer": "optimiser",
    "train.lr": "learning rate",
    "train.lr_decay": "factor on the rate each round",
    "train.epochs": "epochs a round",
    "train.steps": "batches a round",
    "topology.name": "graph",
    "attack.clients": "attackers",
    "attack.start": "first round of attack",
    "attack.stop": "last round of attack",
    "defence.before": "steps before the rule",
    "network.dropout": "chance to miss a round",
    "network.link_loss": "chance to lose a message",
    "clock.megabits": "megabits a second",
    "server.lr": "server's learning rate",
    "eval.every": "rounds between evaluations",
    "eval.metric": "metric",
    "eval.also": "further metrics",
}
_MOST_VALUES = 8
_OBVIOUS = ("data", "model", "train", "method")  # their keys need no table's name in front
_WITHOUT_EFFECT = ("seed", "compute.", "checkpoint.", "eval.details", "eval.cases")


def noun(key: str) -> str:
    table, _, name = key.partition(".")
    words = name if name and table in _OBVIOUS else key.removesuffix(".name")
    return _NOUNS.get(key) or words.replace("_", " ").replace(".", " ")


def value_of(value: Any) -> str:
    if isinstance(value, dict):  # a candidate that sets several keys of one table
        return f"({', '.join(f'{noun(key)} {value_of(one)}' for key, one in value.items())})"
    if isinstance(value, list | tuple):
        return "/".join(map(value_of, value)) or "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:.12g}" if isinstance(value, float) else str(without_folders(value))


def phrase(key: str, values: list[Any]) -> str:
    """Such as "learning rate 0.1 or 0.01"."""
    write = _attackers if key == "attack.clients" else value_of
    texts = list(dict.fromkeys(map(write, values)))
    if len(texts) > _MOST_VALUES and all(type(value) in (int, float) for value in values):
        return f"{noun(key)} {len(texts):,} values from {min(values):g} to {max(values):g}"
    return f"{noun(key)} {listed(texts, 'or', _MOST_VALUES)}"


def _attackers(value: Any) -> str:
    return f"with the ids {value_of(value)}" if isinstance(value, list) else str(value)


def listed(words: list[str], last: str = "and", most: int = 12) -> str:
    if len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1:,} others"]
    return f" {last} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def without_folders(value: Any) -> Any:
    """A report is handed on, and a whole path tells of its author's machine."""
    if isinstance(value, dict):
        return {key: without_folders(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(without_folders, value))
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def settings_of(group: Group) -> Record:
    """The dotted keys that decide its results. Without a stored run, only its method is known."""
    run = next((run for run in group.runs if run.config), group.runs[0])
    flat = {"method.name": run.entry.get("method", "unknown")} | dotted.flatten(run.config)
    for key, value in flat.items():
        if value == FROM_PYTHON:
            named = key != "data.source" and run.description.get("identity", {}).get(key)
            flat[key] = f"{named} from Python" if named else "arrays from Python"
    flat["rounds"] = run.entry["rounds"]  # the folder may hold a longer run
    return {key: value for key, value in flat.items() if not key.startswith(_WITHOUT_EFFECT)}


def is_default(key: str, settings: Record) -> bool:
    field = declarations.field_of(key, settings)
    default = field.default if field else None
    return bool(settings[key] == (list(default) if isinstance(default, tuple) else default))


def explanations(keys: list[str], settings: Record) -> Iterator[tuple[str, str]]:
    """Of the chosen method and attack, and of those of `keys` that have no plain name."""
    for section in ("method", "attack"):
        name = settings.get(f"{section}.name", "none")
        if name != "none" and (summary := declarations.summary_of(section, name)):
            yield name, summary
    for key in keys:
        is_own = key.startswith(("method.", "attack.", "privacy.", "clock.", "defence."))
        field = is_own and key in settings and declarations.field_of(key, settings)
        if field and key not in _NOUNS and field.metadata.get("help"):
            words = field.metadata["help"].partition(";")[0]
            yield noun(key), f"{words[:1].upper()}{words[1:]}."
