"""Which files of a folder make one sample: its slices, its channels and its mask."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightyear_jax.core.errors import InputError
from lightyear_jax.data.dataset import SUBSET_NAMES, natural_order
from lightyear_jax.data.formats import dicom, media
from lightyear_jax.data.formats.media import Media
from lightyear_jax.data.vocabulary import IMAGE, MASK

_MASK_ENDING = re.compile(rf"[ _.-]({MASK})([ _-]\d+)?$", re.IGNORECASE)
_MASK_NAME = re.compile(f"{_MASK_ENDING.pattern}|^({MASK})[ _-]", re.IGNORECASE)
_MODALITY = re.compile(
    rf"{IMAGE}|flair|t[12](c|ce|gd|n|f|w)?|adc|dwi|hbv|pd|ct|ctres|pet|pt|suv|mri?"
)


class Sample(NamedTuple):
    """`folders` lead to it, without those that only say what is a mask. `own` is its own folder."""

    image: Media
    mask: Media | None
    folders: tuple[str, ...]
    own: str | None = None


class _File(NamedTuple):
    path: Path
    is_mask: bool
    folders: tuple[str, ...]
    case: str | None = None
    channel: str = ""


def samples(
    root: Path, paths: Sequence[Path], stacks: bool | None, strict: bool, channels: Sequence[str]
) -> list[Sample]:
    """`stacks` says if DICOM slices make volumes; unset, they do if each folder is one series.

    With `strict`, images and masks must all pair up. A name may end with one of `channels`.
    """
    found, files = {path: Media.of(path) for path in paths}, _told_apart(root, paths)
    formats = {found[file.path].format for file in files if file.is_mask}
    depths = {len(file.folders) for file in files if found[file.path].format == "dicom"}
    are_classes = not formats and min(depths, default=0) < 2
    may_stack = formats <= {"nifti"} and (not are_classes if stacks is None else stacks)
    if may_stack and (stacked := _stacked(found.values(), bool(stacks))):
        found = {one.path: one for one in stacked}
        files = _told_apart(root, sorted(found, key=lambda path: natural_order(path.as_posix())))
    for at, file in enumerate(files if channels else ()):
        ending = re.fullmatch("(.+)[_-](.+)", media.stem_of(file.path))
        if ending and ending[2].lower() in channels and not file.channel:
            files[at] = file._replace(case=ending[1], channel=ending[2].lower())
    images, masks = (defaultdict[object, list[_File]](list) for _ in range(2))
    for key, file in _keyed(files):
        (masks if file.is_mask else images)[key].append(file)
    if strict:
        _check_pairs(images, masks)
    return [
        _sample(own, found, found[masks[key][0].path] if key in masks else None)
        for key, twins in images.items()
        for own in ([twins] if _are_channels(twins) else [[file] for file in twins])
    ]


def names_a_mask(stem: str) -> bool:
    return _without(MASK, stem) is not None


def series_in(folder: Path) -> Media | None:
    """The volume that a folder's DICOM files are, if it has any."""
    files = [Media.of(file) for file in sorted(folder.iterdir())]
    series = _stacked([file for file in files if file.format == "dicom"], is_asked=True)
    if series[1:]:
        raise InputError(f"{folder} holds {len(series)} DICOM series. Give each its own folder.")
    return Media(folder, series[0].parts) if series else None


def _are_channels(files: Sequence[_File]) -> bool:
    return len({file.channel for file in files}) == len(files)


def _check_pairs(images: dict[object, list[_File]], masks: dict[object, list[_File]]) -> None:
    for key, (first, *others) in masks.items():
        if others:
            raise InputError(f"{first.path} and {others[0].path} mask one image. Merge them.")
        if key not in images:
            raise InputError(f"{first.path} has no image of its name. Add one, or remove the mask.")
    for key, files in images.items():
        if masks and key not in masks:
            raise InputError(f"{files[0].path} has no mask of its name. Add one, or remove it.")
        if not _are_channels(files):
            raise InputError(
                f"{files[0].path} and {files[1].path} may be one picture in two formats. "
                "Keep one, or if they differ, rename one."
            )


def _sample(files: Sequence[_File], found: dict[Path, Media], mask: Media | None) -> Sample:
    first, folder = files[0], files[0].path.parent
    files = sorted(files, key=lambda file: file.channel)
    image = Media.joined(first.path, {file.channel: found[file.path] for file in files})
    if first.case and (first.case == folder.name or image.channels):
        image = replace(image, path=folder if first.case == folder.name else folder / first.case)
    return Sample(image, mask, first.folders, image.path.name if image.path.is_dir() else None)


def _stacked(images: Iterable[Media], is_asked: bool) -> list[Media]:
    """The images, with each series as one. Unless it `is_asked` for, nothing if any is in doubt."""
    folders, found = defaultdict[Path, list[Media]](list), list[Media]()
    for image in images:
        (folders[image.path.parent] if image.format == "dicom" else found).append(image)
    shared = {image.path.parent for image in found}
    for folder, slices in folders.items():
        series, positions = defaultdict(list), set()
        for one in slices:
            with media.reading(one.path):
                name, position = dicom.place_of(one.path)
            series[name].append(one.path)
            positions.add(position)
        if not is_asked and (len(series) > 1 or len(positions - {None}) < 2):
            return []
        for paths in series.values():
            is_whole = len(series) == 1 and folder not in shared and paths[1:]
            found.append(Media(folder if is_whole else paths[0], (tuple(paths),)))
    return found if folders else []


def _told_apart(root: Path, paths: Sequence[Path]) -> list[_File]:
    for way in (_by_nnunet, _by_folder, _by_case, _by_ending, _by_format):
        files = way(root, paths)
        if any(file.is_mask or file.channel for file in files):
            return files
    return [_File(path, False, path.relative_to(root).parts[:-1]) for path in paths]


def _without(words: str, name: str) -> str | None:
    """`name` without one of `words`, or None if it has none: train for train_images."""
    rest, found = re.subn(rf"(^|[ _.-])(?i:{words})($|[ _.-]|(?=[A-Z\d]))", "_", name, count=1)
    return rest.strip("_") if found else None


def _by_nnunet(root: Path, paths: Sequence[Path]) -> list[_File]:
    """imagesTr/case_0000 beside labelsTr/case."""
    folders, files = {path.parent for path in paths}, []
    has_masks = any(folder.name == "labelsTr" for folder in folders - {root})
    if not (has_masks or all(folder.name in ("imagesTr", "imagesTs") for folder in folders)):
        return []
    stems = {(path.parent, media.stem_of(path)) for path in paths}
    for path in paths:
        if not (match := re.fullmatch("(images|labels)(Tr|Ts)", path.parent.name)):
            raise InputError(f"{path} is in none of imagesTr, labelsTr and the like. Move it.")
        labels, stem = path.parent.with_name(f"labels{match[2]}"), media.stem_of(path)
        is_channel = re.fullmatch(r".+_000\d", stem) and (labels, stem) not in stems
        above = (*path.relative_to(root).parts[:-2], "test" if match[2] == "Ts" else "train")
        names = (stem[:-5], stem[-4:]) if is_channel else (_MASK_ENDING.sub("", stem), "")
        files.append(_File(path, path.parent == labels, above, *names))
    return files


def _by_folder(root: Path, paths: Sequence[Path]) -> list[_File]:
    """images/ beside masks/, at any depth. A class such as with_mask has no such partner."""
    holders = {folder.relative_to(root) for folder in {path.parent for path in paths}}
    children = defaultdict(set)
    for folder in {above for one in holders for above in (one, *one.parents) if above.name}:
        children[folder.parent].add(folder.name)
    kinds: dict[Path, tuple[bool, str]] = {}
    for parent, names in children.items():
        of_images = {name: _without(IMAGE, name) for name in names}
        partners = {rest.lower() for rest in of_images.values() if rest is not None}
        partners |= {name.lower() for name in names} & SUBSET_NAMES.keys()
        of_masks = {
            name: rest
            for name in names
            if (rest := _without(MASK, name)) is not None
            and (rest.lower() in partners or name.lower() in ("masks", "labels"))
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
    return [_File(path, *facts[path.parent]) for path in paths] if kinds else []


def _by_case(root: Path, paths: Sequence[Path]) -> list[_File]:
    """A folder a case, with a mask and an image or its modalities, as KiTS and BraTS have."""
    cases, files = defaultdict(list), []
    for path in paths:
        cases[path.parent].append(path)
    for folder, own in cases.items():
        masks = [path for path in own if names_a_mask(media.stem_of(path))]
        channels = {
            p: re.split("[ _-]", media.stem_of(p).lower())[-1] for p in own if p not in masks
        }
        names = set(channels.values())
        if masks[1:] or len(names) < len(channels):
            return []
        is_known = all(map(_MODALITY.fullmatch, names)) or (masks and len(names) < 2)
        is_paired = any(_plain_stem(mask) in map(_plain_stem, channels) for mask in masks)
        if not is_known and (is_paired or not masks or any(map(str.isdecimal, names))):
            return []
        above = folder.relative_to(root).parts[:-1]
        files += [_File(p, p in masks, above, folder.name, channels.get(p, "")) for p in own]
    return files


def _by_ending(root: Path, paths: Sequence[Path]) -> list[_File]:
    """F_mask.png or mask_F.png beside F.png or F_image.png."""
    masks = {path for path in paths if _MASK_NAME.search(media.stem_of(path))}
    images = {(path.parent, _plain_stem(path)) for path in paths if masks and path not in masks}
    if not any((mask.parent, _plain_stem(mask)) in images for mask in masks):
        return []
    return [_File(path, path in masks, _folders(root, path)) for path in paths]


def _by_format(root: Path, paths: Sequence[Path]) -> list[_File]:
    """F.bmp beside F.png, where the files of one format hold only a few colours."""
    named: dict[Path, dict[str, Path]] = defaultdict(dict)
    for path in paths:
        named[path.with_name(media.stem_of(path))][media.suffix_of(path)] = path
    twins = [formats for formats in named.values() if len(formats) == 2]
    if 2 * len(twins) <= len(named):
        return []
    sample = [formats for formats in twins if formats.keys() == twins[0].keys()][:8]
    variety = {s: np.mean([_variety(formats[s]) for formats in sample]) for s in twins[0]}
    plain, varied = sorted(variety, key=variety.__getitem__)
    if variety[plain] > 16 or variety[varied] < 2 * variety[plain]:
        return []
    return [_File(path, media.suffix_of(path) == plain, _folders(root, path)) for path in paths]


def _variety(path: Path) -> int:
    """How many colours make up 95% of a picture."""
    pixels = Media.of(path).read("none")
    _, counts = np.unique(pixels @ 65536.0 ** np.arange(pixels.shape[-1]), return_counts=True)
    return 1 + int(np.searchsorted(np.cumsum(np.sort(counts)[::-1]), 0.95 * counts.sum()))


def _folders(root: Path, path: Path) -> tuple[str, ...]:
    names = path.parent.relative_to(root).parts
    return tuple(name for name in names if _without(IMAGE, name) != "")


def _plain_stem(path: Path) -> str:
    """001 for image_001, mask_001 and 001_mask_2."""
    stem = _without(IMAGE, media.stem_of(path)) or media.stem_of(path)
    shorter = _MASK_ENDING.sub("", stem)
    return (_without(MASK, stem) or stem if shorter == stem else shorter).casefold()


def _keyed(files: list[_File]) -> list[tuple[object, _File]]:
    """The files of one sample share a key."""

    def by(stem: Callable[[Path], str]) -> list[tuple[object, _File]]:
        def level(name: str) -> object:
            return SUBSET_NAMES.get(name.lower(), name.casefold())

        return [((*map(level, f.folders), f.case or stem(f.path)), f) for f in files]

    def matches(keys: list[tuple[object, _File]]) -> int:
        return len({k for k, f in keys if f.is_mask} & {k for k, f in keys if not f.is_mask})

    if not any(file.is_mask or file.channel for file in files):
        return [((file.path.parent, media.stem_of(file.path)), file) for file in files]
    keys = by(lambda path: re.sub("[_-](mask|seg|segmentation)$", "", media.stem_of(path)))
    return keys if 2 * matches(keys) == len(files) else max(by(_plain_stem), keys, key=matches)
