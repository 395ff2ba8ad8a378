"""A folder of images, whose levels are columns."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from lightyear_jax.core.errors import InputError
from lightyear_jax.data import roles, vocabulary
from lightyear_jax.data.dataset import SUBSET_NAMES, natural_order
from lightyear_jax.data.formats import media
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.readers import layouts
from lightyear_jax.data.readers.layouts import Sample
from lightyear_jax.data.table import Table
from lightyear_jax.host import files

_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}
_LAYOUTS = "Use class/image, site/class/image, or [site/]images/F beside masks/F."
_OTHER_IMAGES = (".nrrd", ".mha", ".mhd", ".img", ".mgz", ".svs", ".ndpi", ".czi", ".heic", ".npy")
_NOTES = re.compile(r".*\.(txt|md|json|xml|html?|pdf|docx?|[ct]sv|xlsx?|log|py|ya?ml)|[A-Z]+")
_DEEPEST = 40


def walk(root: Path) -> list[Path]:
    """Every visible file, in natural order, but for runs and for masks that `predict` drew."""

    def visible(name: str) -> bool:
        return not name.startswith((".", "~$")) and name.lower() not in _CLUTTER

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}. Mend or remove it.")

    found = []
    for top, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        _check_descent(root, folder := Path(top))
        is_ours = folder != root and _is_output(folder, names)
        subfolders[:] = [] if is_ours else filter(visible, subfolders)
        found += [folder / name for name in names if visible(name) and not is_ours]
    for link in (path for path in found if not path.exists()):
        raise InputError(f"{link} links to nothing. Mend or remove it.")
    return sorted(found, key=lambda path: natural_order(path.as_posix()))


def samples(
    root: Path, paths: Sequence[Path], options: DataOptions, strict: bool, to_label: bool = False
) -> list[Sample]:
    """With `strict`, each file must be part of a sample, or plainly none."""
    images = [path for path in paths if media.format_of(path)]
    holders = {root, *(image.parent for image in images)}
    unreadable = {*_OTHER_IMAGES, *Image.registered_extensions()} - {".pdf"}
    for path in sorted(set(paths) - set(images)) if strict else ():
        is_alone = path.parent not in holders and not _NOTES.fullmatch(path.name)
        if path.parent != root and (is_alone or path.suffix.lower() in unreadable):
            raise InputError(
                f"{path} cannot be read, and may hold samples. Convert it to one of "
                f"{', '.join(media.SUFFIXES)}, or move it out of {root}."
            )
    if strict and not images:
        raise InputError(f"{root} holds no images ({', '.join(media.SUFFIXES)}). {_LAYOUTS}")
    stacks = None if options.axes is None else options.axes == "dhw"
    if not to_label and any(folder.name == "labelsTr" for folder in holders):
        spare = {
            f for f in holders if f.name == "imagesTs" and f.with_name("labelsTs") not in holders
        }
        images = [image for image in images if image.parent not in {root, *spare}]
    return layouts.samples(root, images, stacks, strict, options.listed("features") * to_label)


def read(root: Path, paths: Sequence[Path], options: DataOptions, to_label: bool) -> Table:
    found = samples(root, paths, options, not to_label, to_label)
    columns: dict[str, Any] = {"path": [sample.image for sample in found]}
    if to_label and not found:
        raise InputError(f"{root} holds no images, or only masks. Give the images.")
    if to_label:
        return Table(str(root), columns, lambda row: str(found[row].image))
    if has_masks := found[0].mask is not None:
        columns["mask"] = [sample.mask for sample in found]
    columns |= levels(root, found, options, has_masks)
    if not (has_masks or options.levels):
        _refuse_unpaired(found, columns["class"])
    return Table(str(root), columns, lambda row: str(found[row].image), mask_names(found))


def above(sample: Sample) -> tuple[str, ...]:
    """Its folders, without a last one that only says images."""
    return sample.folders[: -1 if "".join(sample.folders[-1:]).lower() == "images" else None]


def levels(
    root: Path, found: Sequence[Sample], options: DataOptions, has_labels: bool
) -> dict[str, list[str]]:
    """A column for each level of folders, under the name of its role."""
    parents = defaultdict[tuple[str, ...], set[str]](set)
    for folders in (distinct := set(map(above, found))):
        parents[folders[:-1]].update(name.lower() for name in folders[-1:])
    # Beside classes and no other split, `valid` is a class, as in valid/ and invalid/.
    valid_is_a_class = not has_labels and any(
        names & SUBSET_NAMES.keys() == {"valid"} != names and parent not in distinct
        for parent, names in parents.items()
    )

    def parted(folders: tuple[str, ...]) -> tuple[list[str], str]:
        last = len(folders) - (valid_is_a_class and folders[-1:] in [("valid",), ("Valid",)])
        splits = [name for name in folders[:last] if name.lower() in SUBSET_NAMES]
        rest = [name for name in folders[:last] if name not in splits]
        return [*rest, *folders[last:]], (*splits, "train")[0].lower()

    meanings = {folders: parted(folders) for folders in distinct}
    rows = [meanings[above(sample)][0] for sample in found]
    given = [role for role in options.levels or () if role != "split"]
    if len(given) == len(rows[0]) + 1:
        rows = [
            [*row, sample.own] if sample.own else row
            for row, sample in zip(rows, found, strict=True)
        ]
    if has_labels and not options.levels and len(set(map(len, rows))) > 1 and all(rows):
        rows = [["/".join(row)] for row in rows]
    for sample, row in zip(found, rows, strict=True):
        if len(row) != len(rows[0]):
            raise InputError(
                f"{found[0].image} and {sample.image} lie at different depths. {_LAYOUTS}"
            )
    if options.levels and len(given) != len(rows[0]):
        raise InputError(
            f"data.levels lists {len(given)} beside the split, and {found[0].image} lies under "
            f"{len(rows[0])}: {', '.join(rows[0]) or 'none'}. Give a role for each."
        )
    if not (rows[0] or has_labels):
        raise InputError(f"Cannot tell the class of {found[0].image}. {_LAYOUTS}")
    columns: dict[str, list[str]] = {}
    names = list(zip(*rows, strict=True))
    for depth, (role, own) in enumerate(
        zip(given or roles.of_levels(names, has_labels, root), names, strict=True)
    ):
        header = f"folder {depth + 1}" if role == "unused" else role
        before = columns.get(header)
        columns[header] = list(map("{}/{}".format, before, own) if before else own)
    splits = [meanings[above(sample)][1] for sample in found]
    return columns | ({"split": splits} if set(splits) != {"train"} else {})


def mask_names(found: Sequence[Sample]) -> dict[str, Any]:
    """The name of each value of the masks, from the dataset.json of nnU-Net or the Decathlon."""
    folders = {
        s.mask.path.parent for s in found if s.mask and s.mask.path.parent.name == "labelsTr"
    }
    names: dict[str, str] = {}
    for file in filter(Path.is_file, sorted(one.with_name("dataset.json") for one in folders)):
        about = files.read_json(file)
        labels = about.get("labels") if isinstance(about, dict) else None
        items = labels.items() if isinstance(labels, dict) else ()
        pairs = [(str(key), str(value).removesuffix(".0")) for key, value in items]
        own = dict(pair if pair[0].isdecimal() else pair[::-1] for pair in pairs)
        if not all(map(str.isdecimal, own)):  # regions, which overlap, are no classes
            return {}
        if any(names.get(value, name).lower() != name.lower() for value, name in own.items()):
            raise InputError(
                f"{file} gives the masks' values other names than another. Match them."
            )
        names = own | names
    return {"mask": names}


def _is_output(folder: Path, names: Sequence[str]) -> bool:
    listing = (folder / "masks.csv").read_bytes() if "masks.csv" in names else b""
    return listing.startswith(b"path,mask,share_") or "run.json" in names or "sweep.json" in names


def _check_descent(root: Path, folder: Path) -> None:
    depth = len(folder.parts) - len(root.parts)
    if depth > _DEEPEST:
        raise InputError(f"{root} has folders over {_DEEPEST} deep. {_LAYOUTS}")
    if folder.is_symlink() and any(
        above.resolve().is_relative_to(folder.resolve()) for above in folder.parents[:depth]
    ):
        raise InputError(f"{folder} links to a folder that holds it, which never ends. Remove it.")


def _refuse_unpaired(found: Sequence[Sample], labels: Sequence[str]) -> None:
    """What looks like a class may be the masks of another, or a case with several masks."""
    stems = defaultdict(set)
    for sample, label in zip(found, labels, strict=True):
        stems[label].add(media.stem_of(sample.image.path))
    for label in (label for label in stems if vocabulary.rank(label, "mask") is not None):
        for other in (other for other in stems if other != label and stems[other] == stems[label]):
            raise InputError(
                f"{label} may hold the masks of {other}, as their files share names. If so, call "
                "the folders masks and images; if they are classes, set data.levels."
            )
    if all(0 < sum(map(layouts.names_a_mask, own)) < len(own) for own in stems.values()):
        raise InputError(
            f"Folders such as {labels[0]} hold masks that cannot be paired with images. Give each "
            "image one mask, or list them in a manifest; if these are classes, set data.levels."
        )
