"""CSV manifests as people save them. ISIC19's and Camelyon17's tables are two of them."""

from collections.abc import Iterator
from pathlib import Path

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data.dataset import Role, encode
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.readers import columns as names
from lightyear_jax.data.readers import sheets, targets
from lightyear_jax.data.readers.image_files import Entry
from lightyear_jax.data.readers.media import SUFFIXES, suffix_of
from lightyear_jax.host import tables
from lightyear_jax.host.tables import Table

# Each column's headers, best first, without case, spaces or punctuation.
_HEADERS = {
    "path": ("path", "imagepath", "filepath", "image", "file", "filename"),
    "label": ("label", "class", "target"),
    "mask": ("mask", "maskpath"),
    "site": ("site", "siteid", "center", "centre", "hospital", "client"),
    "patient": ("patient", "patientid", "subject", "subjectid"),
    "split": ("split", "fold"),
}
_CAMELYON = {"patient", "node", "xcoord", "ycoord", "tumor", "center"}
_ISIC_FOLDERS = ("ISIC_2019_Training_Input_preprocessed", "ISIC_2019_Training_Input")
_LIGHTYEARS = ("p2pfl_metadata.csv", "fl_metadata.csv")  # its authors add them to the downloads


def find(folder: Path, options: DataOptions) -> Path | None:
    """The manifest in `folder`, if it has one."""
    files = sorted(file for file in folder.iterdir() if file.suffix.lower() == ".csv")
    files = [file for file in (*files, folder / "train_test_split") if file.is_file()]
    found = [file for file in files if table_of(file, options)]
    found = [file for file in found if file.name in _LIGHTYEARS] or found
    if len(found) > 1:
        raise InputError(f"{folder} holds {len(found)} manifests. Name one as data.source.")
    if not found and any((folder / name).is_dir() for name in _ISIC_FOLDERS):
        raise InputError(
            f"{folder} holds ISIC's images, but no table of their labels, centres and splits. Copy "
            "train_test_split into it, from FLamby's fed_isic2019/dataset_creation_scripts."
        )
    if files and not found:
        warn(f"{files[0]} is not used, as it has no path column with a label or mask column.")
    return found[0] if found else None


def entries(path: Path, table: Table, options: DataOptions) -> list[Entry]:
    if len(table) == 1:
        raise InputError(f"{path} lists no images. Add a row for each.")
    header = [names.bare(name) for name in table[0][1]]
    if _CAMELYON.issubset(header):
        columns = {name: header.index(name) for name in _CAMELYON}
        # WILDS's own split is numbered, and is not a federation's.
        if "split" in header and not _cells(table, header.index("split"))[0].isdecimal():
            columns["split"] = header.index("split")
        found = [_patch(path.parent, place, row) for place, row in _rows(path, table, columns)]
        if straddling := next(_straddling(found), None):
            warn(f"{straddling}, so test scores include patients that were trained on.")
        return found
    columns, labels = _columns(path, table, options)
    is_list = len(labels) == 1 and (
        options.task == "multilabel" or targets.lists_labels(_cells(table, columns["label"]))
    )
    found = []
    for (place, row), (_, cells) in zip(
        _rows(path, table, columns, is_list), table[1:], strict=True
    ):
        own = tuple((table[0][1][at], cells[at] if at < len(cells) else "") for at in labels)
        found.append(_entry(path.parent, place, row, own))
    for straddling in _straddling(found):
        raise InputError(
            f"{straddling}. Keep each patient in one split, or remove the split column."
        )
    listed: dict[object, Entry] = {}
    for entry in found:
        if (first := listed.setdefault(entry.image, entry)) is not entry:
            raise InputError(f"{entry.place} repeats the image of {first.place}. Keep one row.")
    return found


def listed_files(path: Path) -> list[Path]:
    """The images of a table that need have no labels."""
    table = tables.under_header(
        path, lambda cells: bool({*map(names.bare, cells)} & {*_HEADERS["path"]})
    )
    if table is None or len(table) == 1:
        raise InputError(f"{path} has no path column that lists images. Add one.")
    header = list(map(names.bare, table[0][1]))
    column = next(header.index(name) for name in _HEADERS["path"] if name in header)
    return [_file(path.parent, row["path"]) for _, row in _rows(path, table, {"path": column})]


def table_of(path: Path, options: DataOptions) -> Table | None:
    """None unless the file is a manifest."""
    given = map(names.bare, options.columns.get("label", ()))
    labels = {*_HEADERS["label"], *_HEADERS["mask"], *given}

    def is_header(cells: list[str]) -> bool:
        found = set(map(names.bare, cells))
        return found >= _CAMELYON or bool(found & set(_HEADERS["path"]) and found & labels)

    return tables.under_header(path, is_header)


def _cells(table: Table, column: int) -> list[str]:
    return [cells[column] if column < len(cells) else "" for _, cells in table[1:]]


def _columns(path: Path, table: Table, options: DataOptions) -> tuple[dict[str, int], list[int]]:
    """The place of each column that is used, and the places of all the labels."""
    written = table[0][1]
    given = {
        fact: [written.index(sheets.named(n, written, path, f"data.{fact}_column")) for n in listed]
        for fact, listed in options.columns.items()
    }
    header, columns = [names.bare(name) for name in written], {k: v[0] for k, v in given.items()}
    for column, spellings in _HEADERS.items():
        if column in given or (column == "mask" and "label" in given):
            continue
        if name := next((name for name in spellings if name in header), None):
            if header.count(name) > 1:
                raise InputError(f"{path} has two columns called {name}. Keep one.")
            columns[column] = header.index(name)
    if "label" in columns and "mask" in columns:
        raise InputError(f"{path} has both labels and masks. Keep the column of the task you mean.")
    labels = given.get("label", [columns["label"]] if "label" in columns else [])
    unread = []
    for at, name in enumerate(written):
        fact, cells = names.fact_of(name), set(_cells(table, at))
        if at in (*columns.values(), *labels) or (fact in columns and fact != "site"):
            continue
        fits = names.are_splits(cells) if fact == "split" else not any(map(sheets.is_blank, cells))
        if fact and fits and fact not in columns:
            columns[fact] = at
        elif names.looks_meant(name) or (names.are_splits(cells) and "split" not in columns):
            unread.append(name)
    if unread and (
        lacking := [fact for fact in ("site", "patient", "split") if fact not in columns]
    ):
        warn(
            f"Columns of {path} that are not used: {', '.join(unread)}. If one is the "
            f"{' or '.join(lacking)}, name it so, and fill it in every row."
        )
    return columns, labels


def _rows(
    path: Path, table: Table, columns: dict[str, int], lists_labels: bool = False
) -> Iterator[tuple[str, dict[str, str]]]:
    (_, header), *rows = table
    meant = {(name, "-") for name, at in columns.items() if "+" in _cells(table, at)}
    meant |= {("label", "")} if lists_labels else set()
    if "site" in columns and "NA" in _cells(table, columns["site"]):
        meant.add(("site", "NA"))
        warn(f"{path}: NA is read as a site's name. If it marks unknown sites, remove its rows.")
    for line, cells in rows:
        place = f"{path}, row {line}"
        sheets.check_width(place, cells, header)
        row = {name: cells[at] if at < len(cells) else "" for name, at in columns.items()}
        for name, cell in row.items():
            if sheets.is_blank(cell) and (name, cell) not in meant:
                raise InputError(
                    f"{place}: the {name} is empty ({cell!r}). Fill it, or remove the row."
                )
        yield place, row


def _role(place: str, row: dict[str, str]) -> Role:
    return names.role_of(row.get("split", "train"), place)


def _entry(
    folder: Path, place: str, row: dict[str, str], labels: tuple[tuple[str, str], ...]
) -> Entry:
    mask = _file(folder, row["mask"]) if "mask" in row else None
    facts = (row.get("site"), row.get("patient"), _role(place, row))
    return Entry(_file(folder, row["path"]), place, None, mask, *facts, labels)


def _file(folder: Path, written: str) -> Path:
    path = folder / Path(written.replace("\\", "/")).expanduser()
    if suffix_of(path) in SUFFIXES:
        return path
    stems = [path, *(folder / images / written for images in _ISIC_FOLDERS)]
    candidates = (Path(f"{stem}{suffix}") for stem in stems for suffix in SUFFIXES)
    return next((file for file in candidates if file.is_file()), path)


def _patch(folder: Path, place: str, row: dict[str, str]) -> Entry:
    slide = f"patient_{row['patient'].zfill(3)}_node_{row['node']}"
    image = folder / "patches" / slide / f"patch_{slide}_x_{row['xcoord']}_y_{row['ycoord']}.png"
    return Entry(image, place, row["tumor"], None, row["center"], row["patient"], _role(place, row))


def _straddling(found: list[Entry]) -> Iterator[str]:
    """A sentence for each row whose patient was in another split before."""
    patients: dict[int, Entry] = {}
    for entry, patient in zip(found, encode([e.patient for e in found])[0], strict=True):
        if entry.patient and (first := patients.setdefault(patient, entry)).role != entry.role:
            yield f"{entry.place}: patient {entry.patient} has another split at {first.place}"
