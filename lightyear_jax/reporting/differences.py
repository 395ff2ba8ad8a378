"""Which settings all cells share, and which tell their rows or their columns apart."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TypeVar

from lightyear_jax.reporting import phrases
from lightyear_jax.reporting.results import Group
from lightyear_jax.reporting.tables import Layout, Table

T = TypeVar("T")
_ALWAYS_SAID = {
    *("rounds", "data.source", "data.partition", "data.alpha", "data.split", "model.name"),
    *("train.optimizer", "train.lr", "train.batch_size", "train.epochs", "train.loss"),
    *("topology.name", "attack.name", "method.name", "eval.metric"),
}


class Differences:
    """From the runs' own configs, as a label may say anything and a method has its own defaults."""

    def __init__(self, groups: list[Group], layout: Layout) -> None:
        self.groups, self.layout = groups, layout
        self.settings = {group: phrases.settings_of(group) for group in groups}

    @cached_property
    def keys(self) -> list[str]:
        """Those worth saying: the main ones, and any that is set or that differs."""
        said = {key for key, _ in self._varied} | _ALWAYS_SAID
        for own in self.settings.values():
            said |= {key for key in own.keys() - said if not phrases.is_default(key, own)}
        ordered = dict.fromkeys(key for own in self.settings.values() for key in own)
        return [key for key in ordered if key in said]

    @cached_property
    def _varied(self) -> set[tuple[str, object]]:
        """Each key that takes several values under one choice of its table, with that choice."""
        values = defaultdict(set)
        for own in self.settings.values():
            for key, value in own.items():
                values[key, own.get(f"{key.partition('.')[0]}.name")].add(repr(value))
        return {pair for pair, seen in values.items() if len(seen) > 1}

    def phrase(self, key: str, groups: list[Group]) -> str:
        return phrases.phrase(key, [own[key] for g in groups if key in (own := self.settings[g])])

    def takes_several(self, key: str) -> bool:
        return len({repr(own[key]) for own in self.settings.values() if key in own}) > 1

    @cached_property
    def by_row(self) -> list[str]:
        """The keys that differ within a column."""
        columns = self._by(self.layout.column_of).values()
        return [key for key in self.keys if any(self._differs(key, one) for one in columns)]

    @cached_property
    def by_column(self) -> list[str]:
        return [k for k in self.keys if k not in self.by_row and self._differs(k, self.groups)]

    @property
    def hides_a_method(self) -> bool:
        """Whether rows differ in their methods, and some label is not its method's name."""
        return "method.name" in self.by_row and any(
            own["method.name"] not in group.names.values() for group, own in self.settings.items()
        )

    def tables(self) -> Iterator[Table]:
        layout, tuned = self.layout, set.intersection(*(set(one.tuned) for one in self.groups))
        keys = [key for key in self.by_row if key not in ("method.name", *tuned)]
        if self.hides_a_method or set(keys) - set(layout.rows):
            body = [
                [*row, self._method(groups), self._said(keys, groups)]
                for row, groups in self._by(layout.row_of).items()
            ]
            header = [*map(phrases.noun, layout.rows), "ran the method", "with"]
            yield Table("What differs between the rows.", header, body, len(header), wraps=True)
        keys = [key for key in self.by_column if key not in tuned]
        if set(keys) - {*layout.columns, *(f"{table}.name" for table in layout.columns)}:
            body = [
                [column, self._said(keys, groups)]
                for column, groups in self._by(layout.column_of).items()
            ]
            yield Table("What differs between the columns.", ["column", "has"], body, 2, wraps=True)

    def _method(self, groups: list[Group]) -> str:
        return self.phrase("method.name", groups).removeprefix("method ")

    def _said(self, keys: list[str], groups: list[Group]) -> str:
        tuned = {key for group in groups for key in group.tuned}
        said = [
            f"{phrases.noun(key)} tuned" if key in tuned else self.phrase(key, groups)
            for key in keys
            if any(self._is_telling(key, self.settings[group]) for group in groups)
        ]
        return "; ".join(said) or "–"

    def _is_telling(self, key: str, own: dict[str, object]) -> bool:
        """A method's option at its default tells nothing, unless that method also runs off it."""
        if key not in own or not key.startswith("method.") or not phrases.is_default(key, own):
            return key in own
        return (key, own["method.name"]) in self._varied

    def _differs(self, key: str, groups: list[Group]) -> bool:
        known = [g for g in groups if key == "method.name" or "data.source" in self.settings[g]]
        return len({repr(self.settings[group].get(key)) for group in known}) > 1

    def _by(self, side: Callable[[Group], T]) -> dict[T, list[Group]]:
        found = defaultdict(list)
        for group in self.groups:
            found[side(group)].append(group)
        return found
