"""The role of each column, key, DICOM tag and folder level: by the config, or else by its name.

What could change a score and is still unclear is refused, with the key that settles it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from lightyear_jax.core.errors import InputError
from lightyear_jax.data import vocabulary as words
from lightyear_jax.data.dataset import SUBSET_NAMES
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.table import Table, are_mostly_numbers, as_numbers, bare, is_blank
from lightyear_jax.data.vocabulary import is_identifier, named, rank

_MOST_CATEGORIES = 20


@dataclass
class Roles:
    """The headers that have each role. All others are unused.

    Attributes:
      patient: several headers tell a patient together.
      inferred: unused columns that only their values show to be identifiers.
    """

    input: list[str] = field(default_factory=list)
    label: list[str] = field(default_factory=list)
    site: list[str] = field(default_factory=list)
    split: list[str] = field(default_factory=list)
    patient: list[str] = field(default_factory=list)
    inferred: list[str] = field(default_factory=list)

    def of(self, header: str) -> str:
        roles = ("input", "label", "site", "split", "patient")
        return next((role for role in roles if header in getattr(self, role)), "unused")


def of(table: Table, options: DataOptions) -> Roles:
    given = {
        key: [header for name in names for header in _headers(table, name, key)]
        for key, names in options.columns.items()
    }
    roles = Roles(
        input=given.get("features", []),
        label=given.get("label_column", []),
        site=given.get("site_column", []),
        patient=given.get("patient_column", []),
    )
    for header in set(roles.input) & set(roles.label):
        raise InputError(f"{header} is both in data.features and the label. Keep it in one.")
    settled = {header for headers in given.values() for header in headers}
    rest = [
        header for header in table.columns if header not in settled and header not in table.tags
    ]
    roles.input = roles.input or inputs_of(table, rest)
    has_features = not roles.input
    for role in ("label", "site", "split", "patient"):
        rest = [header for header in rest if roles.of(header) == "unused"]
        if not getattr(roles, role):
            shared = roles.patient if role == "site" and roles.patient[1:] else []
            setattr(roles, role, _choose(table, rest + shared, role, has_features))
    if options.task == "next_token":  # the text is its own label
        roles.label = roles.label or roles.input
    if not roles.label:
        raise InputError(
            f"{table.origin} has no label among {_some(table.columns)}. "
            "Call its column label or mask, or set data.label_column."
        )
    rest = [h for h in rest if roles.of(h) == "unused" and table.is_text(h)]
    doubts = [f"{h} {doubt}" for h in rest if (doubt := _place(table, h, roles, has_features))]
    if doubts:
        raise InputError(
            f"The role of some columns of {table.origin} is unclear.\n  "
            + "\n  ".join(doubts[:20])
            + "\nTo leave one out, list it in data.ignore_columns."
            + " To make it a feature, list all features as data.features." * has_features
        )
    if not roles.input:
        raise InputError(
            f"{table.origin} has no features and no images. Add some, or a path column."
        )
    roles.patient = roles.patient or [
        t for t in words.PATIENT_TAGS if t in table.tags and t not in settled
    ]
    return roles


def inputs_of(table: Table, headers: Collection[str]) -> list[str]:
    """The column of files or arrays that the model takes, if there is one."""
    whole = [header for header in headers if not table.is_text(header)]
    others = [header for header in whole if named(header) not in ("label", "mask")]
    best = _plainest([h for h in others if rank(h, "input") is not None], "input") or others
    if len(best) > 1:
        raise InputError(
            f"{_some(best)} of {table.origin} may each be the input. Set data.features."
        )
    return best


def of_levels(levels: Sequence[Sequence[str]], has_labels: bool, origin: object) -> list[str]:
    """The role of each level of folders, from the names that each sample has there."""
    kinds = [set(map(str.casefold, names)) for names in levels]
    of_patients = [all(words.PATIENT_FOLDER.fullmatch(bare(n)) for n in names) for names in kinds]
    last = ["patient"] if len(levels) > 1 and of_patients[-1] else []
    count = len(levels) - len(last)
    likely = ["site"] * count if has_labels else ["site", "class"][-count:] if count else []
    is_clear = len(likely) == count and not any(of_patients[:count]) and (has_labels or count)
    if is_clear and likely == ["site", "class"]:
        is_shared = len(set(zip(*levels[:2], strict=True))) > len(set(levels[1]))
        are_sites = (
            all(words.SITE_FOLDER.fullmatch(name) for name in kinds[0]) or len(kinds[0]) == 1
        )
        is_class = [any(map(words.DIAGNOSES.fullmatch, names)) for names in kinds]
        is_clear = are_sites or is_class[1] or (is_shared and not is_class[0])
    if not is_clear:
        example = '["patient"] or ["site"]' if has_labels else '["class", "patient"]'
        raise InputError(
            f"Cannot tell what the folders of {origin} are, such as "
            f"{'/'.join(names[0] for names in levels)}. Set data.levels to site, class, patient or "
            f"unused for each, from the top, as in {example}."
        )
    return likely + last


def _headers(table: Table, name: str, key: str) -> list[str]:
    """A vector's name stands for all its places."""
    places = [header for header in table.columns if header.startswith(f"{name}[")]
    return places or [table.header(name, f"data.{key}")]


def _plainest(headers: list[str], role: str) -> list[str]:
    least = min((rank(header, role) or 0 for header in headers), default=0)
    return [header for header in headers if (rank(header, role) or 0) == least]


def _choose(table: Table, headers: list[str], role: str, has_features: bool) -> list[str]:
    """The one header of `role`. Others of that name must group the rows as it does."""
    found = [header for header in headers if _fits(table, header, role)]
    rivals = _plainest(found, role)
    if role == "label":
        masks = [h for h in headers if rank(h, "mask") is not None and not table.is_text(h)]
        if has_features:  # any other name of a label would become a feature
            rivals = [header for header in found if bare(header) != "y"] or found
        is_array = "y" in found and isinstance(table.columns["y"], np.ndarray)
        rivals = ["y"] if is_array else list(dict.fromkeys(rivals + masks))
    rivals.sort(key=lambda header: bare(header) != role)
    for other in rivals[1:]:
        may_agree = all(map(table.is_text, rivals)) and not (role == "label" and has_features)
        if not (may_agree and _alike(table, rivals[0], other)):
            raise InputError(
                f"Both {rivals[0]} and {other} of {table.origin} may be the {role}. List one in "
                f"data.ignore_columns{f', or set data.{role}_column' * (role != 'split')}."
            )
    return rivals[:1]


def _fits(table: Table, header: str, role: str) -> bool:
    if role != "split" and rank(header, role) is None:
        return False
    if role == "label" or not table.is_text(header):
        return role == "label"
    kinds = set(table.text(header)) - {None}
    if role == "split":
        are_splits = all(bare(kind) in SUBSET_NAMES for kind in kinds)
        return bare(header) == "split" or (are_splits and (len(kinds) > 1 or named(header) == role))
    if role == "patient" and rank(header, role) == 2:  # a bare `case` may also be a kind of thing
        is_code = is_identifier(header) or _are_many_codes(kinds)
        return is_code and len(kinds) < len(table)
    return True


def _place(table: Table, header: str, roles: Roles, has_features: bool) -> str | None:
    """Make a further column a feature, or leave it unused, or else say what is unclear."""
    cells, name = [cell or "" for cell in table.text(header)], bare(header)
    kinds = {cell.casefold() for cell in cells}
    if words.COUNTER.fullmatch(name) or not any(kinds):
        return None
    if (role := named(header)) in ("site", "split"):
        chosen = getattr(roles, role)
        is_spare = chosen and (not has_features or _alike(table, header, chosen[0]))
        return (
            None
            if is_spare
            else f"may be the {role}." + " If so, write train, val or test." * (role == "split")
        )
    is_id = is_identifier(header) or rank(header, "patient") in (0, 1)
    if len(kinds) > 1 and not words.TRAITS.search(name):
        is_site = words.may_be_site(header, has_features) and (
            is_id or not are_mostly_numbers(cells)
        )
        if is_site and not roles.site:
            return "may be the site. If so, set data.site_column."
        if words.PERHAPS_PATIENT.fullmatch(name):
            is_id |= not has_features or _are_many_codes(kinds)
    if not is_id:
        return _place_feature(cells, header, roles) if has_features else None
    if roles.patient and (
        not has_features or role or _groups(table, header, *roles.patient) == len(kinds)
    ):
        return None
    is_unique = len(kinds) == 1 or _groups(table, header, *roles.site) == len(cells)
    return None if is_unique else "repeats. If it tells patients, set data.patient_column."


def _place_feature(cells: list[str], header: str, roles: Roles) -> str | None:
    """Numbers that only count the rows, and text that is new in each, are no features."""
    kinds = len({cell.casefold() for cell in cells})
    is_spare = False
    if not are_mostly_numbers(cells) and kinds > _MOST_CATEGORIES:
        written = [cell for cell in cells if not is_blank(cell)]
        is_spare = len(set(written)) == len(written) > 2 * sum(c[0].isdigit() for c in written)
        if not is_spare:
            return f"holds {kinds:,} kinds of text, such as {written[0]!r}."
    elif _MOST_CATEGORIES < kinds == len(cells) and np.all((values := as_numbers(cells)) % 1 == 0):
        is_counter = np.ptp(values) == kinds - 1 and values.min() in (0, 1)
        is_spare = is_counter or bool(words.NUMBERING.fullmatch(bare(header)))
        if not is_spare and (np.ptp(values) < 2 * kinds or np.all(np.diff(values) > 0)):
            return "may only number the rows."
    (roles.inferred if is_spare else roles.input).append(header)
    return None


def _are_many_codes(kinds: Collection[str]) -> bool:
    return len(kinds) > _MOST_CATEGORIES and not np.any(as_numbers(list(kinds)) % 1 > 0)


def _groups(table: Table, *headers: str) -> int:
    """How many distinct rows these columns have."""
    columns = ([str(cell).casefold() for cell in table.text(header)] for header in headers)
    return len(set(zip(*columns, strict=True)))


def _alike(table: Table, one: str, other: str) -> bool:
    return _groups(table, one) == _groups(table, one, other) == _groups(table, other)


def _some(headers: Collection[str]) -> str:
    return ", ".join(list(headers)[:20])
