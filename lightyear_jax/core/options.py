"""Options are declared once, as dataclass fields that yield keys, validation and help."""

import dataclasses
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import numpy as np
import pydantic
from flax import struct

from lightyear_jax.core.errors import InputError, spelled, suggest

T = TypeVar("T")

_LIMITS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Options(struct.PyTreeNode):
    """A frozen dataclass of options. It is a pytree, so a new float value compiles nothing."""

    _hidden: ClassVar[tuple[str, ...]] = ("_kind",)  # fields that are no config keys
    _kind: type | None = struct.field(pytree_node=False, default=None, kw_only=True, repr=False)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # JAX can take dataclasses of like fields for equal, and `jit` would reuse another's trace.
        cls.__annotations__["_kind"] = type
        cls._kind = struct.field(pytree_node=False, default=cls, kw_only=True, repr=False)
        super().__init_subclass__(**kwargs)  # type: ignore[no-untyped-call]

    @property
    def unused(self) -> set[str]:
        """The keys that mean nothing beside the other values. Setting one earns a warning."""
        return set()


def option(default: Any, help: str, *, traced: bool | None = None, **limits: float) -> Any:
    """Declare an option.

    Args:
      default: its value when unset.
      help: a phrase for `lightyear list` and for error messages.
      traced: whether compiled code takes it as an argument; by default, if it is a float.
      **limits: any of `gt`, `ge`, `lt` and `le`, applied to each number in the value.

    >>> from lightyear_jax.methods import PeerRule
    >>> class Lazy(PeerRule):
    ...     pace: float = option(0.1, "the step towards the neighbours", gt=0, le=1)
    >>> Lazy().pace, Lazy(pace=0.5).pace
    (0.1, 0.5)
    """
    traced = isinstance(default, float) if traced is None else traced
    metadata = {"help": help, "limits": limits}
    return struct.field(default=default, pytree_node=traced, metadata=metadata)


def resolved(default: Any = None) -> Any:
    """Declare a fixed value that `resolve` fills in. It is no config key.

    >>> from lightyear_jax.methods import Local
    >>> class Counting(Local):
    ...     clients: int = resolved()
    ...     def resolve(self, facts):
    ...         return self.replace(clients=facts.clients)
    >>> list(declared(Counting))
    ['batch_stats', 'same_init']
    """
    return struct.field(default=default, pytree_node=False, metadata={"resolved": True})


def same_as(cls: type, name: str, default: Any = dataclasses.MISSING) -> Any:
    """Declare an option as `cls` does, perhaps with another `default`.

    >>> from lightyear_jax.methods import Lightyear
    >>> class Strict(Lightyear):
    ...     tau: float = same_as(Lightyear, "tau", default=0.9)
    >>> Strict().tau
    0.9
    """
    field = declared(cls)[name]
    default = field.default if default is dataclasses.MISSING else default
    return dataclasses.field(default=default, metadata=field.metadata)


def declared(cls: type) -> dict[str, dataclasses.Field[Any]]:
    """The fields of `cls` that are config keys. Linen modules have others, which stay hidden."""
    fields = dataclasses.fields(cls)
    if issubclass(cls, Options):
        return {
            f.name: f for f in fields if not (f.name in cls._hidden or "resolved" in f.metadata)
        }
    return {f.name: f for f in fields if "help" in f.metadata}


def values_of(options: Any) -> dict[str, Any]:
    """Every option that is set, as `parse` would take it back."""
    values = {name: getattr(options, name) for name in declared(type(options))}
    return {name: value for name, value in values.items() if value is not None}


def traced(options: Any) -> list[str]:
    """The options that compiled code takes as arguments."""
    fields = declared(type(options)).items()
    return [name for name, field in fields if field.metadata.get("pytree_node", True)]


def table(values: Mapping[str, Any], section: str) -> dict[str, Any]:
    """One table's part of dotted keys."""
    prefix = f"{section}."
    return {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}


def parse(cls: type[T], values: Mapping[str, Any], section: str) -> T:
    """Build `cls` from a user's `values` for the config table `section`, or refuse them."""
    return cls(**validate(cls, values, section))


def validate(cls: type, values: Mapping[str, Any], section: str) -> dict[str, Any]:
    """`values` in their declared types."""
    fields = declared(cls)
    prefix = f"{section}." if section else ""
    for name in values.keys() - fields.keys():
        remedy = suggest(prefix + name, [prefix + known for known in fields])
        raise InputError(f"Unknown key {prefix}{name}. {remedy}")
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"{prefix}{name} has no default. Give {expectation(field)}.")
    return {name: _checked(fields[name], value, prefix + name) for name, value in values.items()}


def expectation(field: dataclasses.Field[Any]) -> str:
    """What a field takes, in words: "a number above 0"."""
    limits = field.metadata.get("limits", {})
    bounds = [f"{words} {limits[key]:,}" for key, words in _LIMITS.items() if key in limits]
    return ", ".join(filter(None, [_noun(field.type), " and ".join(bounds)]))


def _noun(annotation: Any) -> str:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return "one of " + ", ".join(map(str, parts))
    if origin in (types.UnionType, typing.Union):
        return " or ".join(_noun(part) for part in parts if part is not types.NoneType)
    if origin is tuple:
        length = "" if ... in parts else f" of {len(parts)} items"
        return f"a list{length}, each {_noun(parts[0])}"
    other = getattr(annotation, "noun", "a table" if origin is dict else str(annotation))
    return _NOUNS.get(annotation, other)


def _checked(field: dataclasses.Field[Any], given: Any, key: str) -> Any:
    value = _plain(given)
    annotation: Any = field.type
    literal = annotation
    if typing.get_origin(literal) in (types.UnionType, typing.Union):
        literal = typing.get_args(literal)[0]
    if typing.get_origin(literal) is Literal and isinstance(value, str):
        value = spelled(value, map(str, typing.get_args(literal))) or value
    strict = pydantic.ConfigDict(strict=True, allow_inf_nan=False)
    bounds = pydantic.Field(**field.metadata.get("limits", {}))
    try:
        value = pydantic.TypeAdapter(annotation, config=strict).validate_python(value)
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(item, int | float):
                pydantic.TypeAdapter(Annotated[float, bounds]).validate_python(item)
    except pydantic.ValidationError:
        meaning = f" ({field.metadata['help']})" if "help" in field.metadata else ""
        raise InputError(
            f"{key} = {given!r} is not valid. Give {expectation(field)}{meaning}."
        ) from None
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.__fspath__() if hasattr(value, "__fspath__") else value
