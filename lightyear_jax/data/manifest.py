"""CSV manifests as people save them. ISIC19's and Camelyon17's tables are two of them."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from lightyear_jax.core import host
from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data.dataset import ROLE_NAMES, Role, encode
from lightyear_jax.data.image_files import SUFFIXES, Entry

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
_BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "-", "?"}
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")
_ISIC_FOLDERS = ("ISIC_2019_Training_Input_preprocessed", "ISIC_2019_Training_Input")

Table = list[tuple[int, list[str]]]


def is_manifest(path: Path) -> bool:
    return _table(path) is not None


def entries(path: Path) -> list[Entry]:
    table = _table(path)
    if table is None:
        raise InputError(
            f"{path} has no header row with a path column, and a label or mask column. "
            "Name them so; site, patient and split are optional."
        )
    if len(table) == 1:
        raise InputError(f"{path} lists no images. Add a row for each.")
    header = [_bare(name) for name in table[0][1]]
    if _CAMELYON.issubset(header):
        columns = {name: header.index(name) for name in _CAMELYON}
        return [_patch(path.parent, place, row) for place, row in _rows(path, table, columns)]
    found = [_entry(path.parent, *row) for row in _rows(path, table, _columns(path, header))]
    _check_consistent(found)
    return found


def _bare(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower())


def _table(path: Path) -> Table | None:
    """The numbered rows from the header on, under whichever delimiter gives a header."""
    text = host.read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        table: Table = []
        try:
            for cells in reader:
                if table or _is_header(cells):
                    table.append((reader.line_num, [cell.strip() for cell in cells]))
                elif reader.line_num > 50:
                    break
        except csv.Error as error:
            if table:
                raise InputError(f"{path}, row {reader.line_num}: {error}. Mend it.") from None
        if table:
            return [(line, cells) for line, cells in table if any(cells)]
    return None


def _is_header(cells: list[str]) -> bool:
    names = set(map(_bare, cells))
    targets = (*_HEADERS["label"], *_HEADERS["mask"])
    return names >= _CAMELYON or not (
        names.isdisjoint(_HEADERS["path"]) or names.isdisjoint(targets)
    )


def _columns(path: Path, header: list[str]) -> dict[str, int]:
    columns = {}
    for column, spellings in _HEADERS.items():
        if name := next((name for name in spellings if name in header), None):
            if header.count(name) > 1:
                raise InputError(f"{path} has two columns called {name}. Keep one.")
            columns[column] = header.index(name)
    if "label" in columns and "mask" in columns:
        raise InputError(f"{path} has both labels and masks. Keep the column of the task you mean.")
    for column in ("site", "patient", "split"):
        if column not in columns and (near := [name for name in header if column in name]):
            warn(f"{path}: the column {near[0]} is not used. If it is the {column}, name it so.")
    return columns


def _rows(
    path: Path, table: Table, columns: dict[str, int]
) -> Iterator[tuple[str, dict[str, str]]]:
    (_, header), *rows = table
    for line, cells in rows:
        place = f"{path}, row {line}"
        if any(cells[len(header) :]):
            raise InputError(
                f"{place} has {len(cells)} cells under {len(header)} headers. "
                "Put quotes around a cell that holds the delimiter."
            )
        row = {name: cells[at] if at < len(cells) else "" for name, at in columns.items()}
        for name, cell in row.items():
            if cell.lower() in _BLANKS or _SPREADSHEET_ERROR.fullmatch(cell):
                raise InputError(
                    f"{place}: the {name} is empty ({cell!r}). Fill it, or remove the row."
                )
        yield place, row


def _entry(folder: Path, place: str, row: dict[str, str]) -> Entry:
    split = row.get("split", "train").lower()
    if split not in ROLE_NAMES:
        raise InputError(f"{place}: the split is {split!r}. Write train, validation or test.")
    mask = _file(folder, row["mask"]) if "mask" in row else None
    facts = (row.get("site"), row.get("patient"), ROLE_NAMES[split])
    return Entry(_file(folder, row["path"]), place, row.get("label"), mask, *facts)


def _file(folder: Path, written: str) -> Path:
    path = folder / Path(written.replace("\\", "/")).expanduser()
    if path.suffix.lower() in SUFFIXES:
        return path
    stems = [path, *(folder / images / written for images in _ISIC_FOLDERS)]
    candidates = (Path(f"{stem}{suffix}") for stem in stems for suffix in SUFFIXES)
    return next((file for file in candidates if file.is_file()), path)


def _patch(folder: Path, place: str, row: dict[str, str]) -> Entry:
    slide = f"patient_{row['patient'].zfill(3)}_node_{row['node']}"
    image = folder / "patches" / slide / f"patch_{slide}_x_{row['xcoord']}_y_{row['ycoord']}.png"
    return Entry(image, place, row["tumor"], None, row["center"], row["patient"], Role.TRAIN)


def _check_consistent(found: list[Entry]) -> None:
    """Refuse an image listed twice, a patient in two splits, and names that differ by case."""
    listed: dict[Path, Entry] = {}
    spellings: dict[tuple[str, str], str] = {}
    patients: dict[int, Entry] = {}
    for entry, patient in zip(found, encode([e.patient for e in found])[0], strict=True):
        if entry.patient and (first := patients.setdefault(patient, entry)).role != entry.role:
            raise InputError(
                f"{entry.place}: patient {entry.patient} has another split at {first.place}. "
                "Keep each patient in one split, or remove the split column."
            )
        if (first := listed.setdefault(entry.image, entry)) is not entry:
            raise InputError(f"{entry.place} repeats the image of {first.place}. Keep one row.")
        for column in ("label", "site", "patient"):
            name = getattr(entry, column) or ""
            if (other := spellings.setdefault((column, name.casefold()), name)) != name:
                raise InputError(
                    f"{entry.place}: the {column} {name!r} is {other!r} elsewhere. Match them."
                )
