"""Folders of images, as `[site/]class/image` or beside their masks."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data.dataset import ROLE_NAMES, Role, natural_order
from lightyear_jax.data.readers import mask_layouts, media
from lightyear_jax.data.readers.image_files import Entry
from lightyear_jax.data.readers.pictures import SUFFIXES

_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}
_LAYOUTS = "Use class/image, site/class/image, or [site/]images/F beside masks/F."
_DEEPEST = 40


def entries(root: Path) -> list[Entry]:
    files = images_under(root)
    found = []
    for image, mask, folders in mask_layouts.pairs(root, files):
        levels, role = _without_split(folders)
        found.append(Entry(image, str(root), mask=mask, site="/".join(levels) or None, role=role))
    found = found or _labelled(root, files)
    for entry in found:
        if (entry.site is None) != (found[0].site is None):
            raise InputError(
                f"{found[0].image} and {entry.image} lie at different depths. {_LAYOUTS}"
            )
    return found


def images_under(root: Path) -> list[Path]:
    """Pictures, and scans too unless they are the fewer, or have been saved as pictures."""

    def visible(name: str) -> bool:
        return not name.startswith(".") and name.lower() not in _CLUTTER

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}. Mend or remove it.")

    images, scans, others = list[Path](), list[Path](), list[Path]()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        _check_descent(root, Path(folder))
        subfolders[:] = filter(visible, subfolders)
        for path in (Path(folder, name) for name in names if visible(name)):
            if path.suffix.lower() in SUFFIXES:
                images.append(path)
            else:
                (scans if media.is_scan(path) else others).append(path)
    exported = {path.with_suffix("") for path in images}
    wanted = [scan for scan in scans if scan.with_name(media.stem_of(scan)) not in exported]
    images += wanted if len(wanted) >= len(images) else []
    if not images:
        raise InputError(f"{root} holds no images ({', '.join(media.SUFFIXES)}). {_LAYOUTS}")
    if unused := sorted(set(scans) - set(images)):
        warn(f"{len(unused)} scans, such as {unused[0]}, are unused, as pictures lie beside them.")
    if others := [path for path in others if path.parent != root]:
        warn(f"{len(others)} files under {root} are unused, being no images, such as {others[0]}.")
    return sorted(images, key=lambda path: natural_order(path.as_posix()))


def _check_descent(root: Path, folder: Path) -> None:
    depth = len(folder.parts) - len(root.parts)
    if depth > _DEEPEST:
        raise InputError(f"{root} has folders over {_DEEPEST} deep. {_LAYOUTS}")
    if folder.is_symlink() and any(
        above.resolve().is_relative_to(folder.resolve()) for above in folder.parents[:depth]
    ):
        raise InputError(f"{folder} links to a folder that holds it, which never ends. Remove it.")


def _without_split(names: Sequence[str]) -> tuple[list[str], Role]:
    """The names of folders but for one that names a split, and that split."""
    roles = [ROLE_NAMES[name.lower()] for name in names if name.lower() in ROLE_NAMES]
    return [name for name in names if name.lower() not in ROLE_NAMES], (*roles, Role.TRAIN)[0]


def _labelled(root: Path, images: list[Path]) -> list[Entry]:
    holders = {image.parent for image in images}
    beside = defaultdict(set)
    for folder in holders - {root}:
        beside[folder.parent].add(folder.name.lower())
    # Beside classes and no other split, `valid` is a class, as in valid/ and invalid/.
    valid_is_a_class = any(
        names & ROLE_NAMES.keys() == {"valid"} != names and parent not in holders
        for parent, names in beside.items()
    )

    def levels_of(folder: Path) -> tuple[list[str], Role]:
        names = folder.relative_to(root).parts
        names = names[:-1] if names and names[-1].lower() == "images" else names
        if valid_is_a_class and names and names[-1].lower() == "valid":
            levels, role = _without_split(names[:-1])
            return [*levels, names[-1]], role
        return _without_split(names)

    meanings, found = {folder: levels_of(folder) for folder in holders}, []
    for image in images:
        levels, role = meanings[image.parent]
        if len(levels) not in (1, 2):
            raise InputError(f"Cannot tell the class of {image}. {_LAYOUTS}")
        site = levels[0] if len(levels) == 2 else None
        found.append(Entry(image, str(root), label=levels[-1], site=site, role=role))
    mask_layouts.warn_of_unpaired(found)
    return found
