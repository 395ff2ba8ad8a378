"""Tables that list images, by their paths or their ids; and the one that a folder may hold."""

import dataclasses
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data import roles
from lightyear_jax.data.formats import media
from lightyear_jax.data.formats.media import Media
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.readers import folders, layouts, sheets
from lightyear_jax.data.readers.layouts import Sample
from lightyear_jax.data.table import Table, as_numbers, bare, is_blank

_CAMELYON = ("patient", "node", "x_coord", "y_coord", "tumor", "center")
_ISIC_FOLDERS = ("ISIC_2019_Training_Input_preprocessed", "ISIC_2019_Training_Input")
# Of downloads that hold several tables. LIGHTYEAR's authors add the first two.
_PREFERRED = ("p2pfl_metadata.csv", "fl_metadata.csv", "train_test_split", "HAM10000_metadata")
_OF_FILES = re.compile("(image|img|file|scan|picture|photo|isic)s?(id|name)?|(file|image)?path")


def read(path: Path, options: DataOptions) -> Table:
    """A table of features; or a manifest, with its images in place of their names."""
    if (table := sheets.read(path, options)) is None:
        wanted = options.listed("label_column") or options.listed("features") or ["label"]
        raise InputError(
            f"{path} has no header row with a path column, or with features and a {wanted[0]} "
            "column. Name them so, or set data.label_column."
        )
    table, listed = _Finder(path.parent, options).with_images(table)
    return _with_levels(table, path.parent, listed, options) if options.levels else table


def beside(root: Path, paths: Sequence[Path], options: DataOptions) -> Table | None:
    """The table in `root` that gives the images under it their labels, sites or patients."""
    tops = [path for path in paths if path.parent == root]
    preferred = [root / name for name in _PREFERRED if root / name in tops][:1]
    if not preferred and any((root / name).is_dir() for name in _ISIC_FOLDERS):
        raise InputError(
            f"{root} holds ISIC's images, but no table of their labels, centres and splits. Copy "
            "train_test_split into it, from FLamby's fed_isic2019/dataset_creation_scripts."
        )
    finder, found = _Finder(root, options, paths), []
    for file in preferred or [path for path in tops if path.suffix.lower() in sheets.SUFFIXES]:
        table = sheets.read(file, options)
        if table and not _is_predicted(table):
            says_more = {*map(roles.named, table.columns), *options.columns} - {None, "input"}
            if says_more and (manifest := finder.with_images(table))[1]:
                found.append(manifest)
                continue
        warn(f"{file} is not used, as it holds predictions, or no labels or ids of these images.")
    if len(found) > 1:
        raise InputError(f"{root} holds {len(found)} manifests. Name one as data.source.")
    if not found or preferred:
        return found[0][0] if found else None
    (table, listed), used = found[0], set(media.paths_in(found[0][0]))
    for lost in (one.image for one in finder.samples if one.image.files[0] not in used):
        raise InputError(
            f"{table.origin} does not list {lost}. Add it; or to use only the images that it "
            "lists, give that file as data.source; or move the file away."
        )
    return _with_levels(table, root, listed, options)


@dataclass(frozen=True)
class _Finder:
    """Finds images under `root`. With its `paths`, the table was itself found there."""

    root: Path
    options: DataOptions
    paths: Sequence[Path] = ()

    def with_images(self, table: Table) -> tuple[Table, list[Sample | None]]:
        """`table`, with images in the columns that name some; and each row's sample."""
        table = (
            _camelyon(table) if {*map(bare, _CAMELYON)} <= {*map(bare, table.columns)} else table
        )
        columns, listed = dict(table.columns), list[Sample | None]()
        ignored = set(map(bare, self.options.listed("ignore_columns")))
        headers = [header for header in columns if bare(header) not in ignored]
        firsts = {h: next((c for c in columns[h] if not is_blank(c)), "") for h in headers}
        for header in sorted(headers, key=lambda header: roles.named(header) != "input"):
            is_mask = roles.named(header) in ("mask", "label")
            is_named = (
                roles.named(header) == "mask" if listed else _OF_FILES.fullmatch(bare(header))
            )
            is_path = bare(header) == "path" or media.is_name(firsts[header])
            if is_path or (is_named and self._exists(firsts[header])):
                own = list(map(self._sample, columns[header]))
                columns[header] = [sample and sample.image for sample in own]
                listed = listed if listed or is_mask else own
        ids = (h for h in headers if roles.is_identifier(h) or roles.named(h) == "patient")
        if (
            self.paths
            and not listed
            and (key := next((h for h in ids if self._exists(firsts[h])), None))
        ):
            listed = list(map(self._sample, columns[key]))
            columns["path"] = [sample and sample.image for sample in listed]
        if any(one and one.mask for one in listed) and "mask" not in map(roles.named, columns):
            columns["mask"] = [sample and sample.mask for sample in listed]
        names = folders.mask_names(list(filter(None, listed)))
        return dataclasses.replace(table, columns=columns, names=names), listed

    @cached_property
    def samples(self) -> list[Sample]:
        return folders.samples(
            self.root, self.paths or folders.walk(self.root), self.options, False
        )

    @cached_property
    def _by_name(self) -> dict[str, list[Sample]]:
        found = defaultdict(list)
        with suppress(*[InputError] * (not self.paths)):  # a table may lie in any folder at all
            for sample in self.samples:
                found[_folded(media.stem_of(sample.image.path))].append(sample)
        return found

    def _exists(self, cell: str) -> bool:
        return bool((sample := self._sample(cell)) and sample.image.files[0].is_file())

    def _sample(self, cell: str) -> Sample | None:
        """By its path, with or without the suffix, or by the end of it."""
        if is_blank(cell):
            return None
        written = Path(cell.replace("\\", "/")).expanduser()
        path = self.root / written
        above = (path.relative_to(self.root) if path.is_relative_to(self.root) else path).parts[:-1]
        if path.is_file():
            return Sample(Media.of(path), None, above)
        stems = [self.root / folder / written for folder in _ISIC_FOLDERS]
        for file in filter(Path.is_file, (Path(f"{stem}.jpg") for stem in stems)):
            return Sample(Media.of(file), None, ())
        if not self.paths and path.is_dir() and (series := layouts.series_in(path)):
            return Sample(series, None, above, path.name)
        matches = [
            one
            for one in self._by_name.get(_folded(media.stem_of(written)), ())
            if (
                not above or _folded(*one.image.path.parent.parts[-len(above) :]) == _folded(*above)
            )
            and (
                not media.is_name(cell) or media.suffix_of(one.image.path) == media.suffix_of(path)
            )
        ]
        matches = [one for one in matches if one.image.path.parent == path.parent] or matches
        if matches[1:]:
            raise InputError(
                f"{cell} may be {matches[0].image} or {matches[1].image}. Write its path."
            )
        if matches:
            return matches[0]
        files = filter(Path.is_file, (Path(f"{path}{suffix}") for suffix in media.SUFFIXES))
        return Sample(Media.of(next(files, path)), None, above)


def _folded(*names: str) -> str:
    """As the disks of Windows and macOS compare names."""
    return unicodedata.normalize("NFC", "/".join(names)).casefold()


def _is_predicted(table: Table) -> bool:
    """Whether it is as `lightyear predict` writes it: each label heads a column of chances."""
    labels = {name for cell in table.columns.get("label", ()) for name in cell.split("|") if name}
    chances = [table.columns.get(name) or table.columns.get(f"p_{name}") for name in labels]
    return all(chances) and any(np.any(as_numbers(cells or ()) % 1 > 0) for cells in chances)


def _with_levels(
    table: Table, root: Path, listed: Sequence[Sample | None], options: DataOptions
) -> Table:
    """`table`, with the roles that only the images' folders have."""
    named = {roles.named(header): header for header in table.columns if roles.named(header)}
    for key, (name, *_) in options.columns.items():
        named[key.removesuffix("_column")] = next(
            (h for h in table.columns if bare(h) == bare(name)), ""
        )
    found, label = list(filter(None, listed)), named.get("label")
    if len(found) < len(table):
        return table
    is_sorted = False
    if label and table.is_text(label) and not options.levels:
        ours, theirs = (
            list(map(bare, table.text(label))),
            [bare("".join(s.folders[-1:])) for s in found],
        )
        if is_sorted := bool(set(theirs) & set(ours) - {""}):
            found = [sample._replace(folders=sample.folders[:-1]) for sample in found]
        for row in (row for row in range(len(found)) if is_sorted and ours[row] != theirs[row]):
            raise InputError(
                f"{table.place(row)}: the label is not that of the image's folder. To go by the "
                "table, give it as data.source; to go by the folders, move it away."
            )
    try:
        columns = folders.levels(root, found, options, bool(label or "mask" in named))
    except InputError:
        if options.levels or not (
            named.keys() & {"label", "mask"} and named.keys() & {"site", "patient"}
        ):
            raise
        return table
    new = {header: cells for header, cells in columns.items() if roles.named(header) not in named}
    sites = new.pop("site", []) if label and not (is_sorted or options.levels) else []
    if len(set(sites)) > 1:
        raise InputError(
            f"{table.origin} names no sites, and folders such as {sites[0]} may be some. Set "
            "data.levels to site or unused for each level, or give that file as data.source."
        )
    return dataclasses.replace(table, columns={**table.columns, **new})


def _camelyon(table: Table) -> Table:
    patient, node, x, y, tumor, center = (table.filled(table.header(h, "")) for h in _CAMELYON)
    slides = [f"patient_{one.zfill(3)}_node_{own}" for one, own in zip(patient, node, strict=True)]
    paths = list(map("patches/{0}/patch_{0}_x_{1}_y_{2}.png".format, slides, x, y))
    columns = {"path": paths, "label": tumor, "center": center, "patient": patient}
    if not table.columns.get("split", ["0"])[0].isdecimal():  # WILDS's own is no federation's
        columns["split"] = table.columns["split"]
    return dataclasses.replace(table, columns=columns)
