"""The tables that name a part: the model, the method, the attack and the stages."""

import dataclasses
import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from lightyear_jax.config.sections import AttackChoice, MethodChoice, ModelChoice, StageChoice
from lightyear_jax.core import options
from lightyear_jax.core.errors import InputError, spelled, suggest, warn
from lightyear_jax.core.options import Options
from lightyear_jax.host import plugins
from lightyear_jax.host.plugins import FROM_PYTHON
from lightyear_jax.methods import Algorithm, Method, Needs
from lightyear_jax.methods.catalogue import METHODS
from lightyear_jax.methods.rounds.bound import BoundMethod
from lightyear_jax.methods.rounds.own_method import PROTOCOL, Adapted, OwnMethod, is_method
from lightyear_jax.models.catalogue import MODELS, is_module
from lightyear_jax.models.weights import architectures, exported, published
from lightyear_jax.stages import Attack, Stage
from lightyear_jax.stages.attacks.catalogue import ATTACKS, NoAttack
from lightyear_jax.stages.pipeline import PLACES

H = TypeVar("H", ModelChoice, MethodChoice, AttackChoice, StageChoice)
T = TypeVar("T")
Table = Mapping[str, Any]
_DIVIDING = ("frozen", "personal", "lora")


@dataclass(frozen=True)
class Choice(Generic[H, T]):
    """A table: its own keys, the other keys as options of the part that it names, and that part."""

    head: H
    options: dict[str, Any]
    part: T

    @property
    def name(self) -> str:
        return self.head.name

    @property
    def table(self) -> dict[str, Any]:
        return options.values_of(self.head) | self.options

    def with_options(self, values: dict[str, Any]) -> "Choice[H, Any]":
        part: Any = self.part
        return Choice(self.head, self.options | values, part.replace(**values))


def model(table: Table) -> Choice[ModelChoice, Any]:
    """Its part is a built-in model's class, or the user's factory or module."""
    table = _as_published(table)
    given = {key: table[key] for key in _DIVIDING if key in table}
    others = {key: table[key] for key in table if key not in given}
    head, rest, source = _find("model", ModelChoice, others, MODELS)
    if given and callable(source) and not is_module(source):  # a factory keeps its own arguments
        taken = given.keys() & plugins.signature_of(source).parameters
        rest |= {key: given.pop(key) for key in taken}
    head = head.replace(**options.validate(ModelChoice, given, "model"))
    head = head.replace(**{key: head.patterns(key) or None for key in ("frozen", "personal")})
    if head.name in MODELS:
        rest = _own_options(source, head, rest, "model")
    elif is_module(source):
        _refuse_options(rest, "model")
    return Choice(head, rest, source)


def _as_published(table: Table) -> Table:
    """With the name and the sizes that others' weights have, where it gives none."""
    source, name = table.get("pretrained"), table.get("name")
    if not (source and isinstance(source, str)):
        return table
    if name is not None and name not in list(architectures.EXAMPLES):
        if Path(source).is_absolute():
            return table
        raise InputError(
            f"model.pretrained from Hugging Face works for {', '.join(architectures.EXAMPLES)}, "
            f"not {name if isinstance(name, str) else 'your own model'}. Unset model.name, or give "
            "a file of lightyear export."
        )
    if exported.about(file := published.locate(source)):
        return table
    if (theirs := architectures.model_of(file)) is None:
        raise InputError(f"model.pretrained: we have no model for {source}. {architectures.KNOWN}")
    if name not in (None, theirs):
        raise InputError(f"The weights {source} are for {theirs}, not {name}. Unset model.name.")
    return {"name": theirs, **(architectures.vit_options(file) if theirs == "vit" else {}), **table}


def method(table: Table) -> Choice[MethodChoice, Algorithm | OwnMethod]:
    head, rest, source = _find("method", MethodChoice, table, METHODS)
    if isinstance(source, BoundMethod):  # from `build`
        source = one.method() if isinstance(one := source.algorithm, Adapted) else one
    if not _is_kind(source, Algorithm) and OwnMethod(source, rest).awaited:
        if _is_kind(source, Method):  # its plain fields take their keys unchecked
            declared = {key: rest[key] for key in rest.keys() & options.declared(source)}
            rest |= options.validate(source, declared, "method")
        return Choice(head, rest, OwnMethod(source, rest))
    is_built = isinstance(source, Algorithm) or is_method(source)
    rule, rest = _build(source, head, rest, "method", is_built)
    if not (isinstance(rule, Algorithm) or is_method(rule)):
        raise InputError(
            f"The method is {type(rule).__name__}. Give a PeerRule, a ServerRule or an Algorithm, "
            f"from lightyear_jax.methods, or an object with {', '.join(PROTOCOL)}."
        )
    if isinstance(rule, Algorithm) and not isinstance(rule.needs, Needs):
        raise InputError(
            f"{type(rule).__name__}.needs must be a Needs, or a property that gives one."
        )
    return Choice(head, rest, rule if isinstance(rule, Algorithm) else OwnMethod(rule, {}))


def attack(table: Table) -> Choice[AttackChoice, Attack]:
    head, rest, source = _find("attack", AttackChoice, table, ATTACKS)
    part, rest = _build(source, head, rest, "attack", is_built=isinstance(source, Attack))
    is_none = head.name == "none"
    if not (is_none or (isinstance(part, Attack) and (part.forges or part.poisons_data))):
        raise InputError(
            f"The attack is {type(part).__name__}. Give an Attack, from lightyear_jax.stages, "
            "that defines forge, tailor or poison."
        )
    if not is_none and "clients" not in table:
        raise InputError(
            f"attack.name = {head.name} has no attackers. Set attack.clients, such as to 2."
        )
    if head.clients and "name" not in table:
        raise InputError("attack.clients is set, but no attack. Set attack.name, such as to noise.")
    if head.stop is not None and head.stop < head.start:
        raise InputError(
            f"attack.stop = {head.stop} is before attack.start = {head.start}, so nobody would "
            "attack. Raise it, or unset it."
        )
    if is_none == bool(head.clients):
        warn("Nobody attacks where attack.name = none or attack.clients = 0.")
    if is_none or not (head.clients or part.measure_name):
        return Choice(AttackChoice(), {}, NoAttack())  # one run serves every attack's control
    return Choice(head, rest, part)


def stage(section: str, table: Table) -> Choice[StageChoice, Stage]:
    head, rest, source = _find(section, StageChoice, table, {})
    part, rest = _build(source, head, rest, section, is_built=isinstance(source, Stage))
    if isinstance(part, Attack):
        raise InputError(f"[{section}] is an attack. Give it as attack.name, with attack.clients.")
    if not isinstance(part, Stage) or type(part).apply is Stage.apply or part.place not in PLACES:
        raise InputError(
            f"[{section}] is {type(part).__name__}. Give a Stage, from lightyear_jax.stages, that "
            f"defines apply, and whose place is one of {', '.join(PLACES)}."
        )
    return Choice(head, rest, part)


def known(key: str, name: str, choices: Collection[str]) -> str:
    if found := spelled(name, choices):
        return found
    remedy = suggest(name, choices) if choices else "Write it as file.py:factory."
    raise InputError(f"{key} = {name!r} is unknown. {remedy}")


def _find(
    section: str, cls: type[H], table: Table, catalogue: Mapping[str, Any]
) -> tuple[H, dict[str, Any], Any]:
    """A table's own keys, the rest, and what it names. From Python, the name may be the thing."""
    source, own = table.get("name"), options.declared(cls)
    if is_passed := not isinstance(source, str | int | float | list | dict | None):
        table = {**table, "name": FROM_PYTHON}
    head = options.parse(cls, {key: table[key] for key in table if key in own}, section)
    if not is_passed and plugins.is_reference(head.name):
        source = plugins.load(head.name, f"{section}.name")
    elif not is_passed:
        head = head.replace(name=known(f"{section}.name", head.name, catalogue))
        source = catalogue[head.name]
    return head, {key: table[key] for key in table if key not in own}, source


def _build(
    source: Any, head: H, rest: dict[str, Any], section: str, is_built: bool
) -> tuple[Any, dict[str, Any]]:
    """The part that `source` is or makes, and its options."""
    if is_built or not callable(source):
        _refuse_options(rest, section)
        return source, {}
    if _is_kind(source, Options):
        rest = _own_options(source, head, rest, section)
    return plugins.call(source, rest, section), rest


def _is_kind(source: Any, kinds: type | tuple[type, ...]) -> bool:
    return issubclass(source if inspect.isclass(source) else type(source), kinds)


def _own_options(cls: type, head: H, rest: Table, section: str) -> dict[str, Any]:
    """Every option of the chosen class, checked or at its default."""
    fields: dict[str, dataclasses.Field[Any]] = options.declared(cls)
    for key in rest.keys() - fields.keys():
        keys = [f"{section}.{name}" for name in (*options.declared(type(head)), *fields)]
        remedy = suggest(f"{section}.{key}", keys)
        raise InputError(f"Unknown key {section}.{key} for {head.name}. {remedy}")
    for key in (fields.keys() & options.declared(type(head))) - {"name"}:
        raise InputError(
            f"{cls.__name__} has an option {key}, and {section}.{key} is taken. Rename it."
        )
    values = {key: field.default for key, field in fields.items()}
    values |= options.validate(cls, rest, section)
    return {key: v for key, v in values.items() if v is not None and v is not dataclasses.MISSING}


def _refuse_options(rest: Table, section: str) -> None:
    if rest:
        raise InputError(
            f"{section}.{min(rest)} cannot change a {section} that is already built. "
            "Remove the key, or pass a factory."
        )
