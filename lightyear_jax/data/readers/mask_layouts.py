"""Telling masks from images in a folder, and pairing them."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data.dataset import ROLE_NAMES
from lightyear_jax.data.readers import media, pictures
from lightyear_jax.data.readers.image_files import Entry

_IMAGE = "images?|imgs?"
_MASK = "masks?|labels?|gts?|ground[ _-]?truths?|annotations?|segs?|segmentations?"
_ALWAYS_MASKS = ("masks", "labels")
_MASK_ENDING = re.compile(rf"[ _.-]({_MASK})([ _-]\d+)?$", re.IGNORECASE)


class _File(NamedTuple):
    """`folders` lead to it, without those that only say whether it is a mask."""

    path: Path
    is_mask: bool
    folders: tuple[str, ...]


def pairs(root: Path, paths: Sequence[Path]) -> list[tuple[Path, Path, tuple[str, ...]]]:
    """Each image, its mask, and the folders that name its site and split. Empty without masks."""
    files = _told_apart(root, paths)
    return _paired(files) if files else []


def masks_among(root: Path, paths: Sequence[Path]) -> set[Path]:
    return {file.path for file in _told_apart(root, paths) if file.is_mask}


def warn_of_unpaired(entries: Sequence[Entry]) -> None:
    """Say so if what is read as a class may be the masks of another."""
    labels = dict.fromkeys(entry.label or "" for entry in entries)
    suspects = [label for label in labels if _without(_MASK, label) is not None]
    if not suspects:
        return
    stems = defaultdict(set)
    for entry in entries:
        stems[entry.label or ""].add(_plain_stem(Path(str(entry.image))))
    for label in suspects:
        if twins := [other for other in stems if other != label and stems[other] == stems[label]]:
            warn(
                f"{label} and {twins[0]} are read as classes, though their files share names. "
                "If they are masks and their images, call the folders masks and images."
            )
            return


def _told_apart(root: Path, paths: Sequence[Path]) -> list[_File]:
    ways = (way(root, paths) for way in (_by_decathlon, _by_folder, _by_ending, _by_format))
    return next((files for files in ways if any(file.is_mask for file in files)), [])


def _without(words: str, name: str) -> str | None:
    """`name` without one of `words`, or None if it has none: train for train_images."""
    rest, found = re.subn(rf"(^|[ _.-])(?i:{words})($|[ _.-]|(?=[A-Z\d]))", "_", name, count=1)
    return rest.strip("_") if found else None


def _by_decathlon(root: Path, paths: Sequence[Path]) -> list[_File]:
    """imagesTr/ beside labelsTr/. The images of imagesTs/ count only if their masks are there."""
    folders = {path.parent for path in paths}
    splits = {"Tr": "train", "Ts": "test"}
    return [
        _File(path, match[1] == "labels", (*path.relative_to(root).parts[:-2], splits[match[2]]))
        for path in paths
        if media.is_nifti(path)
        and (match := re.fullmatch("(images|labels)(Tr|Ts)", path.parent.name))
        and path.parent.with_name(f"labels{match[2]}") in folders - {root}
    ]


def _by_folder(root: Path, paths: Sequence[Path]) -> list[_File]:
    """images/ beside masks/, at any depth. A class such as with_mask has no such partner."""
    holders = {folder.relative_to(root) for folder in {path.parent for path in paths}}
    children = defaultdict(set)
    for folder in {
        above for holder in holders for above in (holder, *holder.parents) if above.name
    }:
        children[folder.parent].add(folder.name)
    kinds: dict[Path, tuple[bool, str]] = {}
    for parent, names in children.items():
        of_images = {name: _without(_IMAGE, name) for name in names}
        partners = {rest.lower() for rest in of_images.values() if rest is not None}
        partners |= {name.lower() for name in names} & ROLE_NAMES.keys()
        of_masks = {
            name: rest
            for name in names
            if (rest := _without(_MASK, name)) is not None
            and (rest.lower() in partners or name.lower() in _ALWAYS_MASKS)
        }
        for name in names if of_masks else ():
            rest = of_masks.get(name, of_images[name])
            is_sole = rest is None and "" in of_masks.values() and parent / name in holders
            kinds[parent / name] = (
                name in of_masks,
                "" if is_sole else name if rest is None else rest,
            )

    def described(holder: Path) -> tuple[bool, tuple[str, ...]]:
        steps = [kinds.get(f, (False, f.name)) for f in (*holder.parents[::-1], holder)]
        return any(is_mask for is_mask, _ in steps), tuple(name for _, name in steps if name)

    facts = {root / holder: described(holder) for holder in holders}
    return [_File(path, *facts[path.parent]) for path in paths]


def _by_ending(root: Path, paths: Sequence[Path]) -> list[_File]:
    """F_mask.png beside F.png or F_image.png."""
    masks = {path for path in paths if _MASK_ENDING.search(media.stem_of(path))}
    if not masks:
        return []
    images = {(path.parent, _plain_stem(path)) for path in paths if path not in masks}
    if not any((mask.parent, _plain_stem(mask)) in images for mask in masks):
        return []
    return [_File(path, path in masks, _folders(root, path)) for path in paths]


def _by_format(root: Path, paths: Sequence[Path]) -> list[_File]:
    """F.bmp beside F.png, where the files of one format hold only a few colours."""
    named: dict[Path, dict[str, Path]] = defaultdict(dict)
    for path in itertools.filterfalse(media.is_scan, paths):
        named[path.with_suffix("")][path.suffix.lower()] = path
    twins = [formats for formats in named.values() if len(formats) == 2]
    if 2 * len(twins) <= len(named):
        return []
    sample = [formats for formats in twins if formats.keys() == twins[0].keys()][:8]
    variety = {s: np.mean([_variety(formats[s]) for formats in sample]) for s in twins[0]}
    plain, varied = sorted(variety, key=variety.__getitem__)
    if variety[plain] > 16 or variety[varied] < 2 * variety[plain]:
        warn(
            f"{twins[0][plain]} has a twin in {varied}, and neither looks like a mask. Both count "
            "as images, so one may be tested on and the other trained on. Keep one of each."
        )
        return []
    return [_File(path, path.suffix.lower() == plain, _folders(root, path)) for path in paths]


def _variety(path: Path) -> int:
    """How many colours make up 95% of a picture."""
    pixels = pictures.read(path, str(path.parent)).pixels
    _, counts = np.unique(pixels @ 65536.0 ** np.arange(pixels.shape[2]), return_counts=True)
    return 1 + int(np.searchsorted(np.cumsum(np.sort(counts)[::-1]), 0.95 * counts.sum()))


def _folders(root: Path, path: Path) -> tuple[str, ...]:
    names = path.parent.relative_to(root).parts
    return tuple(name for name in names if _without(_IMAGE, name) != "")


def _plain_stem(path: Path) -> str:
    """001 for image_001, mask_001 and 001_mask_2."""
    stem = _without(_IMAGE, media.stem_of(path)) or media.stem_of(path)
    shorter = _MASK_ENDING.sub("", stem)
    return (_without(_MASK, stem) or stem if shorter == stem else shorter).casefold()


def _paired(files: list[_File]) -> list[tuple[Path, Path, tuple[str, ...]]]:
    def keyed(stem: Callable[[Path], str]) -> list[tuple[object, _File]]:
        def level(name: str) -> object:
            return ROLE_NAMES.get(name.lower(), name.casefold())

        return [((*map(level, file.folders), stem(file.path)), file) for file in files]

    def matches(keys: list[tuple[object, _File]]) -> int:
        return len({k for k, f in keys if f.is_mask} & {k for k, f in keys if not f.is_mask})

    def short_stem(path: Path) -> str:
        is_channel = path.parent.name in ("imagesTr", "imagesTs") and media.is_nifti(path)
        ending = r"(?<=\d)_0000$" if is_channel else "[_-](mask|seg|segmentation)$"  # as in nnU-Net
        return re.sub(ending, "", media.stem_of(path))

    keys = keyed(short_stem)
    if 2 * matches(keys) != len(files):
        keys = max(keyed(_plain_stem), keys, key=matches)
    masks: dict[object, Path] = {}
    for key, file in keys:
        if file.is_mask and masks.setdefault(key, file.path) != file.path:
            raise InputError(
                f"{masks[key]} and {file.path} mask one image. Merge them, or keep one."
            )
    found = []
    for key, file in keys:
        if not file.is_mask and key not in masks:
            raise InputError(f"{file.path} has no mask of its name. Add one, or remove the image.")
        if not file.is_mask:
            found.append((file.path, masks.pop(key), file.folders))
    for mask in masks.values():
        raise InputError(f"{mask} has no image of its name. Add one, or remove the mask.")
    return found
