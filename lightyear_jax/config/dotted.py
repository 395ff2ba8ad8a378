"""A config as people write it, in files and on the command line: a flat map of dotted keys."""

import contextlib
import functools
import os
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from lightyear_jax.config import functions
from lightyear_jax.core.errors import InputError, spelled
from lightyear_jax.data.partitions import PARTITIONS
from lightyear_jax.data.sources import NAMED
from lightyear_jax.host import files
from lightyear_jax.host.plugins import FROM_PYTHON
from lightyear_jax.links.topology import TOPOLOGIES

DottedKeys: TypeAlias = dict[str, Any]
Source: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]
"""A config: a mapping, or the path of a TOML file."""

_DEEPEST = 20
PARTITION_NAMES = (*PARTITIONS, "site")
_NAME_OR_PATH: dict[str, Collection[str]] = {
    "data.source": NAMED,
    "data.validation_source": NAMED,
    "data.partition": PARTITION_NAMES,
    "topology.name": TOPOLOGIES,
}
_NAMES_CODE = re.compile(r"(model|method|attack|stages\.[^.]+)\.name")


def read(source: Source | None) -> tuple[dict[str, Any], Path]:
    """A config's tables, and the folder that its relative paths start from."""
    if source is None or isinstance(source, Mapping):
        return functools.reduce(_overridden, (source or {}).items(), {}), Path.cwd()
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"The config is {type(source).__name__}. Give a mapping, or a TOML file.")
    path = Path(source).expanduser()
    try:
        return tomllib.loads(files.read_text(path)), path.absolute().parent
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text needs quotes, and Windows paths single ones."
        ) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. Remove some brackets.") from None


def _overridden(tables: Mapping[str, Any], entry: tuple[str, Any]) -> dict[str, Any]:
    """A dotted key goes into a table that came before it, as after `config | {"a.b": 1}`."""
    key, value = entry
    for name, table in tables.items():
        if isinstance(table, Mapping) and str(key).startswith(f"{name}."):
            return {**tables, name: _overridden(table, (key.removeprefix(f"{name}."), value))}
    return {**tables, key: value}


def flatten(tables: Mapping[str, Any], prefix: str = "") -> DottedKeys:
    """Nested tables and dotted keys alike, as dotted keys."""
    if prefix.count(".") > _DEEPEST:
        raise InputError(f"{prefix[:40]}… is nested too deeply. Remove some tables.")
    flat: DottedKeys = {}
    for name, value in tables.items():
        key = f"{prefix}{name}"
        entries = flatten(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
        for repeated in entries.keys() & flat.keys():
            raise InputError(f"{repeated} is set twice. Keep one.")
        flat |= entries
    return flat


def anchored(settings: DottedKeys, folder: Path) -> DottedKeys:
    return {key: anchor(key, value, folder) for key, value in settings.items()}


def anchor(key: str, value: Any, folder: Path) -> Any:
    """`value`, made an absolute path if `key` takes paths and it is one."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if key in functions.SIGNATURES and type(value) in (list, tuple):
        return [anchor(key, item, folder) for item in value]
    if not isinstance(value, str) or value == FROM_PYTHON:
        return value

    def absolute(text: str) -> str:
        return os.path.normpath(folder / os.path.expanduser(text.replace("\\", "/")))  # noqa: PTH111

    if (key in functions.SIGNATURES or _NAMES_CODE.fullmatch(key)) and functions.is_named(value):
        match = re.fullmatch(r"(.*\.py)(:.*)", value)
        return absolute(match[1]) + match[2] if match else value
    if key in _NAME_OR_PATH and value not in _NAME_OR_PATH[key] and not value.startswith("tfds:"):
        named = None if Path(absolute(value)).exists() else spelled(value, _NAME_OR_PATH[key])
        return named or absolute(value)
    if key in ("clock.samples_per_second", "clock.megabits"):
        return absolute(value)
    is_file = value.startswith((".", "~", "/")) or value.endswith(".safetensors")
    if key == "model.pretrained" and (is_file or Path(absolute(value)).exists()):
        return absolute(value)
    return value


def parse_overrides(words: Iterable[str]) -> DottedKeys:
    """`key=value` words, whose values are TOML or bare words."""
    overrides: DottedKeys = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not (equals and key.strip() and text.strip()):
            raise InputError(
                f"{word!r} is not an override. Write key=value, such as train.lr=0.01."
            )
        overrides |= flatten({re.sub("[\"']", "", key.strip()): _value(text.strip())})
    return overrides


def _value(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text.lower() in ("nan", "inf"):  # `nan` is an attack's name, and no key takes it as a float
        return text
    with contextlib.suppress(ValueError, RecursionError):
        value = tomllib.loads(f"value = {text}")["value"]
        return value if isinstance(value, str | int | float | list | dict) else text
    if re.fullmatch(r"\[[^\[\]]*\]", text):  # the shell has eaten the quotes
        return [_value(item.strip()) for item in text[1:-1].split(",") if item.strip()]
    return float(text) if re.fullmatch(r"-?(\.\d+|\d+\.)", text) else text


def nest(settings: DottedKeys) -> dict[str, Any]:
    """Dotted keys as tables. Past its third part, a key's dots belong to a name."""
    tables: dict[str, Any] = {}
    for key, value in settings.items():
        *parents, name = key.split(".", 2)
        table = tables
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise InputError(f"{parent} has a value, so {key} cannot be set. Keep one of them.")
        if isinstance(table.get(name), dict):
            raise InputError(f"{key} is a table. Set its keys, such as {key}.name.")
        table[name] = value
    return tables
