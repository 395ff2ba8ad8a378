"""Folders of images: `[site/]class/image`, or `[site/]images/F` beside `masks/F`."""

import os
import re
from pathlib import Path

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data.dataset import ROLE_NAMES, Role, natural_order
from lightyear_jax.data.image_files import SUFFIXES, Entry

_MASK_FOLDERS = ("masks", "labels")
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}
_LAYOUTS = "Use class/image, site/class/image, or [site/]images/F beside masks/F."


def entries(root: Path) -> list[Entry]:
    files = _images_under(root)
    masks = [file for file in files if file.parent.name.lower() in _MASK_FOLDERS]
    found = _with_masks(root, files, masks) if masks else [_labelled(root, f) for f in files]
    for entry in found:
        if (entry.site is None) != (found[0].site is None):
            raise InputError(
                f"{found[0].image} and {entry.image} lie at different depths. {_LAYOUTS}"
            )
    return found


def _images_under(root: Path) -> list[Path]:
    def visible(name: str) -> bool:
        return not name.startswith(".") and name.lower() not in _CLUTTER

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}. Mend or remove it.")

    images, others = [], []
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        subfolders[:] = filter(visible, subfolders)
        for path in (Path(folder, name) for name in names if visible(name)):
            if path.suffix.lower() in SUFFIXES:
                images.append(path)
            elif path.parent != root:
                others.append(path)
    if not images:
        raise InputError(f"{root} holds no images ({', '.join(SUFFIXES)}). {_LAYOUTS}")
    if others:
        warn(f"{len(others)} files under {root} are unused, being no images, such as {others[0]}.")
    return sorted(images, key=lambda path: natural_order(path.as_posix()))


def _levels(root: Path, folder: Path) -> tuple[list[str], Role]:
    """The names of the folders down to `folder`, but for one that names a split."""
    names = folder.relative_to(root).parts
    roles = [ROLE_NAMES[name.lower()] for name in names if name.lower() in ROLE_NAMES]
    return [name for name in names if name.lower() not in ROLE_NAMES], (*roles, Role.TRAIN)[0]


def _labelled(root: Path, image: Path) -> Entry:
    folder = image.parent
    nested = folder.name.lower() == "images" and folder != root
    levels, role = _levels(root, folder.parent if nested else folder)
    if len(levels) not in (1, 2):
        raise InputError(f"Cannot tell the class of {image}. {_LAYOUTS}")
    site = levels[0] if len(levels) == 2 else None
    return Entry(image, str(root), label=levels[-1], site=site, role=role)


def _with_masks(root: Path, files: list[Path], masks: list[Path]) -> list[Entry]:
    def key(file: Path) -> tuple[Path, str]:
        return file.parent.parent, re.sub(r"[_-](mask|seg|segmentation)$", "", file.stem)

    unmatched: dict[tuple[Path, str], Path] = {}
    for mask in masks:
        if unmatched.setdefault(key(mask), mask) != mask:
            raise InputError(f"{unmatched[key(mask)]} and {mask} mask one image. Keep one.")
    found = []
    for image in (file for file in files if file.parent.name.lower() not in _MASK_FOLDERS):
        if key(image) not in unmatched:
            raise InputError(f"{image} has no mask of its name. Add one, or remove the image.")
        levels, role = _levels(root, image.parent.parent)
        site = "/".join(levels) or None
        found.append(Entry(image, str(root), mask=unmatched.pop(key(image)), site=site, role=role))
    for mask in unmatched.values():
        raise InputError(f"{mask} has no image of its name. Add one, or remove the mask.")
    return found
