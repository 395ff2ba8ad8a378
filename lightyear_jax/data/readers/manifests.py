"""Tables that list images, by their paths or their ids; and the one that a folder may hold."""

import dataclasses
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data import vocabulary
from lightyear_jax.data.dataset import SUBSET_NAMES
from lightyear_jax.data.formats import media
from lightyear_jax.data.formats.media import Media
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.readers import folders, layouts, sheets
from lightyear_jax.data.readers.layouts import Sample
from lightyear_jax.data.table import Table, as_numbers, bare, is_blank

_TRIED = 20  # cells, to see whether a column lists images
_CAMELYON = ("patient", "node", "x_coord", "y_coord", "tumor", "center")
_ISIC_FOLDERS = ("ISIC_2019_Training_Input_preprocessed", "ISIC_2019_Training_Input")
# Of downloads that hold several tables. LIGHTYEAR's authors add the first two.
_PREFERRED = ("p2pfl_metadata.csv", "fl_metadata.csv", "train_test_split", "HAM10000_metadata")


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
    for file in preferred or [path for path in paths if path.suffix.lower() in sheets.SUFFIXES]:
        table = sheets.read(file, options)
        if table is None or _is_predicted(table):
            warn(f"{file} is not used, as it holds predictions, or no header that is known.")
        elif file.parent == root and (manifest := finder.with_images(table))[1]:
            found.append(manifest)
        elif _may_matter(table):
            raise InputError(
                f"{file} may give sites, splits, patients or labels, but is no table in {root} "
                "that lists its images. Make it one, give it as data.source, or move it away."
            )
    found = [one for one in found if _may_matter(one[0])] or found
    if len(found) > 1:
        raise InputError(f"{root} holds {len(found)} manifests. Name one as data.source.")
    if not found or preferred:
        return found[0][0] if found else None
    (table, listed), used = found[0], set(media.paths_in(found[0][0]))
    labelled = (one for one in finder.samples if folders.above(one) != ("test",))
    for lost in (one.image for one in labelled if one.image.files[0] not in used):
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
        if {*map(bare, _CAMELYON)} <= {*map(bare, table.columns)}:
            table = _camelyon(table)
        columns, listed = dict(table.columns), list[Sample | None]()
        ignored = set(map(bare, self.options.listed("ignore_columns")))
        named = {h: vocabulary.named(h) for h in columns if bare(h) not in ignored}
        for header in sorted(named, key=lambda header: named[header] != "input"):
            cells, name = columns[header], bare(header)
            is_named = named[header] == "mask" if listed else vocabulary.LISTS_FILES.fullmatch(name)
            is_path = name == "path" or any(map(media.is_name, cells[:_TRIED]))
            if is_path or (is_named and self._exist(cells)):
                own = list(map(self._sample, cells))
                columns[header] = [sample and sample.image for sample in own]
                listed = listed or (own if named[header] not in ("mask", "label") else [])
        for header in named if self.paths else ():
            is_id = vocabulary.is_identifier(header) or named[header] == "patient"
            if is_id and not listed and self._exist(table.columns[header]):
                listed = list(map(self._sample, table.columns[header]))
                columns["path"] = [sample and sample.image for sample in listed]
        if any(one and one.mask for one in listed) and "mask" not in map(vocabulary.named, columns):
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
        # Without paths of its own, a table may lie in any folder at all.
        with nullcontext() if self.paths else suppress(InputError):
            for sample in self.samples:
                found[_folded(media.stem_of(sample.image.path))].append(sample)
        return found

    def _exist(self, cells: Sequence[str]) -> bool:
        return any(
            one and one.image.files[0].is_file() for one in map(self._sample, cells[:_TRIED])
        )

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
        ending, is_whole = _folded(*above, ""), media.is_name(cell)
        matches = [
            one
            for one in self._by_name.get(_folded(media.stem_of(written)), ())
            if _folded(*one.image.path.parent.parts, "").endswith(f"/{ending}")
            and not (is_whole and media.suffix_of(one.image.path) != media.suffix_of(path))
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


def _may_matter(table: Table) -> bool:
    named = set(map(vocabulary.named, table.columns))
    lists_files = any(vocabulary.LISTS_FILES.fullmatch(bare(header)) for header in table.columns)
    return bool(
        named
        & ({"site", "split", "patient", "label", "mask"} if lists_files else {"site", "split"})
    )


def _is_predicted(table: Table) -> bool:
    """Whether it is as `lightyear predict` writes it: each label heads a column of chances."""
    labels = {name for cell in table.columns.get("label", ()) for name in cell.split("|") if name}
    chances = [table.columns.get(name) or table.columns.get(f"p_{name}") for name in labels]
    is_other = list(table.columns)[-1].startswith(("predicted_", "share_")) and not labels
    return is_other or (
        all(chances) and any(np.any(as_numbers(cells or ()) % 1 > 0) for cells in chances)
    )


def _with_levels(
    table: Table, root: Path, listed: Sequence[Sample | None], options: DataOptions
) -> Table:
    """`table`, with the roles that only the images' folders have."""
    named = {
        vocabulary.named(header): header for header in table.columns if vocabulary.named(header)
    }
    if given := options.listed("label_column"):
        named["label"] = table.header(given[0], "data.label_column")
    named |= {role: "" for role in ("site", "patient") if options.listed(f"{role}_column")}
    found, label = list(filter(None, listed)), named.get("label")
    if len(found) < len(table):
        return table
    for row, sample in enumerate(found):
        if not sample.image.path.exists() and not sample.image.channels:
            raise InputError(f"{table.place(row)}: There is no image {sample.image}. Correct it.")
    is_sorted = False
    if label and table.is_text(label) and not options.levels:
        ours = list(map(bare, table.text(label)))
        theirs = [bare("".join(folders.above(sample)[-1:])) for sample in found]
        has_classes = not set(theirs) & {"", *SUBSET_NAMES}
        if is_sorted := has_classes and bool(set(theirs) & set(ours)):
            found = [sample._replace(folders=folders.above(sample)[:-1]) for sample in found]
        for row in (row for row in range(len(found)) if is_sorted and ours[row] != theirs[row]):
            raise InputError(
                f"{table.place(row)}: the label is not that of the image's folder. To go by the "
                "table, give it as data.source; to go by the folders, move it away."
            )
    try:
        columns = folders.levels(root, found, options, bool(label or "mask" in named))
    except InputError:
        is_enough = named.keys() & {"label", "mask"} and named.keys() & {"site", "patient", "split"}
        if options.levels or not is_enough:
            raise
        return table
    new = {
        header: cells for header, cells in columns.items() if vocabulary.named(header) not in named
    }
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
