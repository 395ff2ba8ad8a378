"""From a table to a dataset: each column is put to the use that its role says."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data import arrays, features, images, labels, roles, targets
from lightyear_jax.data.dataset import SUBSET_NAMES, Dataset, Rows, Subset, encode, rows_by_code
from lightyear_jax.data.formats import media
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.roles import Roles
from lightyear_jax.data.table import Table, bare


def dataset_of(table: Table, options: DataOptions) -> Dataset:
    table = media.with_tags(table)
    used = roles.of(table, options)
    site, sites = _codes(table.filled(used.site[0])) if used.site else (None, ())
    if site is not None and table.lines and not options.site_column:
        labels.refuse_slips(table, site, sites, "if it is a site, set data.site_column")
    patient, patients = _patients(table, used, site, sites)
    subset = _subsets(table, used)
    groups = _groups(subset, site, sites)
    first = table.columns[used.input[0]]
    if table.is_text(used.input[0]):
        coding = features.coding_of(table, used.input, bool(options.features))
        y, classes = targets.of_table(table, used.label, options, rows_a_class=np.inf)
        dataset = Dataset(features.coded(table, coding), y, classes, coding=coding)
    elif isinstance(first, np.ndarray):
        dataset = arrays.dataset_of(table, used, options, groups)
    else:
        dataset = images.dataset_of(table, used, options, groups)
    compromises = dataset.compromises | {
        f"Only its values show that {header} is an identifier": "List it in data.ignore_columns."
        for header in used.inferred
    }
    return dataclasses.replace(
        dataset,
        subset=subset,
        site=site,
        sites=sites,
        patient=patient,
        patients=patients,
        compromises=compromises,
        roles={header: used.of(header) for header in table.columns},
    )


def _codes(cells: Sequence[str | None]) -> tuple[Rows, tuple[str, ...]]:
    """-1 where there is no cell."""
    codes, is_given = np.full(len(cells), -1, np.int32), [cell is not None for cell in cells]
    codes[is_given], names = encode([cell for cell in cells if cell is not None])
    return codes, names


def _subsets(table: Table, used: Roles) -> Rows:
    cells = table.filled(used.split[0]) if used.split else ["train"] * len(table)
    subsets = {cell: SUBSET_NAMES.get(bare(cell)) for cell in set(cells)}
    if others := [cell for cell, subset in subsets.items() if subset is None]:
        row = min(map(cells.index, others))
        raise InputError(
            f"{table.place(row)}: the split is {cells[row]!r}. Write train, validation or test."
        )
    return np.array([subsets[cell] for cell in cells], np.int8)


def _groups(subset: Rows, site: Rows | None, sites: Sequence[str]) -> dict[str, Rows]:
    """The rows of each split and site, any of which may have been saved in a way of its own."""
    found = {f"the {one.name.lower()} split": np.flatnonzero(subset == one) for one in Subset}
    if site is not None:
        places = rows_by_code(site)
        found |= {f"the site {sites[code]}": rows for code, rows in places.items() if code >= 0}
    return {name: rows for name, rows in found.items() if len(rows)}


def _patients(
    table: Table, used: Roles, site: Rows | None, sites: Sequence[str]
) -> tuple[Rows | None, tuple[str, ...]]:
    if not used.patient:
        return None, ()
    if not set(used.patient) <= set(table.tags):
        columns = [_codes(table.filled(header)) for header in used.patient]
        cells = ([names[code] if code >= 0 else None for code in codes] for codes, names in columns)
        rows: Any = zip(*cells, strict=True)
        return _codes([None if None in row else " ".join(row) for row in rows])
    at = [sites[code] for code in site] if site is not None else [""] * len(table)
    ids, homes = _tagged(table, used.patient, at), dict[str | None, str]()
    if not any(ids):
        used.patient = []
        return None, ()
    return _codes(
        [id and f"{homes.setdefault(id, own)} {id}" for id, own in zip(ids, at, strict=True)]
    )


def _tagged(table: Table, tags: Sequence[str], sites: Sequence[str]) -> list[str | None]:
    """At each site, the first tag that tells files apart. Anonymising may give all one id."""
    ids: list[str | None] = [None] * len(table)
    members = defaultdict(list)
    for row, site in enumerate(sites):
        if table.columns[tags[0]][row] is not None:
            members[site].append(row)
    for site, rows in members.items():
        kinds = {tag: {table.columns[tag][row] for row in rows} - {""} for tag in tags}
        tag = next((tag for tag in tags if len(kinds[tag]) > 1), None)
        if tag is None and kinds[tags[0]] and len(rows) > 1:
            warn(
                f"All DICOM files of {site or table.origin} name one patient, so they are split "
                "one by one. To keep patients together, list them in a manifest."
            )
        for row in rows if tag else ():
            ids[row] = table.columns[str(tag)][row]
            if not ids[row]:
                raise InputError(
                    f"{table.place(row)} has no {tag}, so it may be any patient's. Fill that tag, "
                    "remove the file, or list the patients in a manifest."
                )
    return ids
