"""Labelling users' files with a finished run's model."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.core.tasks import Task
from lightyear_jax.data import mask_drawing, pixels
from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.readers import media, unlabelled
from lightyear_jax.host import files, progress
from lightyear_jax.host.tables import as_csv
from lightyear_jax.runs import prediction
from lightyear_jax.runs.folder import Record, claim
from lightyear_jax.runs.result import Result

MASK_LIST = "masks.csv"


@dataclass(frozen=True)
class Labeller:
    """A client's model, or without one the global model."""

    result: Result
    client: int | None

    def table(self, inputs: Sequence[Path], out: Path | None) -> list[Record]:
        """A row a sample: where it is from, its label and each class's probability."""
        places: list[Record] = []

        def samples() -> Iterator[Rows]:
            for place, sample in self._samples(inputs):
                places.append(place)
                yield sample

        outputs = list(self._outputs(samples()))
        rows = [place | self._answer(one) for place, one in zip(places, outputs, strict=True)]
        if out:
            _replace_own(out, as_csv(rows))
        return rows

    def masks(self, inputs: Sequence[Path], out: Path) -> list[Record]:
        """Write a mask an image, and a list of them with each class's share of the pixels."""
        images, classes = _found(unlabelled.image_files(inputs, out)), self.result.classes
        values = mask_drawing.values_of(classes, self._coding)
        paths = _mask_paths(images, values, out)
        claim(out, MASK_LIST, "prediction")
        header = ["path", "mask", *(f"share_{name}" for name in classes)]
        # At once, so that a stopped command may use the folder again.
        _replace_own(out / MASK_LIST, as_csv([dict.fromkeys(header)]))
        rows, sizes = [], list[tuple[int, ...]]()
        outputs = self._outputs(self._read(images, sizes))
        for index, (image, path, logits) in enumerate(zip(images, paths, outputs, strict=True)):
            codes = _classes_at(logits, sizes[index])
            mask_drawing.save(codes, values, self._coding.get("palette"), image, path)
            shares = np.bincount(codes.ravel(), minlength=len(classes)) / codes.size
            cells = [str(image), str(path), *map(_rounded, shares)]
            rows.append(dict(zip(header, cells, strict=True)))
        files.write_atomically(out / MASK_LIST, as_csv(rows))
        return rows

    @property
    def _coding(self) -> Record:
        return dict(self.result._description.get("coding", {}))

    def _samples(self, inputs: Sequence[Path]) -> Iterator[tuple[Record, Rows]]:
        about, columns = self.result._description, self._coding.get("columns")
        tables = [path for path in inputs if columns or path.suffix.lower() == ".npz"]
        for path in tables:
            if path.suffix.lower() == ".npz":
                samples = list(prediction.standardised(unlabelled.array_rows(path), about))
                rows: Sequence[int] = range(len(samples))
            else:
                x, rows = unlabelled.feature_rows(path, columns or {})
                samples = list(prediction.standardised(x, about))
            for row, sample in zip(rows, samples, strict=True):
                yield {"path": str(path), "row": row}, sample
        if others := [path for path in inputs if path not in tables]:
            if len(about["image"]) == 1 or about["image"][:2] == [1, 1]:
                raise InputError(f"The model takes rows of numbers, not {others[0]}. Give an .npz.")
            images = _found(unlabelled.image_files(others, None))
            for image, sample in zip(images, self._read(images, []), strict=True):
                yield {"path": str(image)} | ({"row": None} if tables else {}), sample

    def _read(self, images: Sequence[Path], sizes: list[tuple[int, ...]]) -> Iterator[Rows]:
        """Each file, standardised by itself. `sizes` gains its sides."""
        about, window = self.result._description, self._coding.get("window")
        if strange := [image for image in images if media.is_scan(image) != bool(window)]:
            warn(
                f"The run was {'' if window else 'not '}trained on DICOM or NIfTI files, so the "
                f"values of {strange[0]} may mean something else to it."
            )
        with progress.bars(len(images) > 100) as bars:
            for image in bars.track(images, description="Labelling"):
                own: Any = window or (
                    "file" if media.header(image, "predict").has_window else "none"
                )
                values = media.read(image, "predict", own)[0]
                sizes.append(values.shape[:-1])
                yield prediction.of_file(values, about, image)

    def _outputs(self, samples: Iterator[Rows]) -> Iterator[Rows]:
        for batch in self.result._outputs(samples, self.client):
            if not np.isfinite(batch).all():
                raise InputError("The model's outputs are not finite. Choose another --client.")
            yield from batch

    def _answer(self, outputs: Rows) -> Record:
        classes, task = self.result.classes, self.result._task
        if task is Task.REGRESSION:
            return {f"predicted_{n}": _rounded(v) for n, v in zip(classes, outputs, strict=True)}
        chosen = np.flatnonzero(outputs > 0) if task is Task.MULTILABEL else [outputs.argmax()]
        chances = (expit if task is Task.MULTILABEL else softmax)(outputs.astype(float))
        prefix = "p_" if {"path", "row", "label"} & set(classes) else ""
        named = {prefix + name: _rounded(p) for name, p in zip(classes, chances, strict=True)}
        return {"label": "|".join(classes[index] for index in chosen), **named}


def _found(images: list[Path]) -> list[Path]:
    if not images:
        raise InputError("The inputs hold masks, and no images. Give the images.")
    return images


def _rounded(value: float) -> float:
    return float(f"{value:.7g}")


def _replace_own(out: Path, text: str) -> None:
    if out.is_dir() or not out.suffix:
        raise InputError(f"--out {out} must name a file, such as {out / 'labels.csv'}.")
    if out.exists() and files.read_text(out).partition("\n")[0] not in (
        "",
        text.partition("\n")[0],
    ):
        raise InputError(
            f"{out} holds something other than such predictions. Choose another --out."
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(out, text)


def _mask_paths(images: Sequence[Path], values: Rows, out: Path) -> list[Path]:
    """The images' own folders and names, under `out`."""
    whole = [Path(os.path.abspath(image)) for image in images]  # noqa: PTH100
    root, paths = os.path.commonpath([image.parent for image in whole]), dict[str, Path]()
    found = []
    for image in whole:
        name = media.stem_of(image) + mask_drawing.suffix_for(image, values)
        found.append(out / image.parent.relative_to(root) / name)
        if image.resolve().is_relative_to(out.resolve()):
            raise InputError(f"{image} lies in --out, where a mask may replace it. Choose another.")
        if (other := paths.setdefault(str(found[-1]).casefold(), image)) is not image:
            raise InputError(f"{other} and {image} would share the mask {name}. Rename one.")
    return found


def _classes_at(logits: Rows, size: tuple[int, ...]) -> Rows:
    """The logits are resized, and not their classes, so that edges stay smooth."""
    best, codes = np.full(size, -np.inf, np.float32), np.zeros(size, np.uint8)
    for code, own in enumerate(np.moveaxis(logits.astype(np.float32), -1, 0)):
        resized = own if own.shape == size else pixels.resize(np.ascontiguousarray(own), size)
        codes[resized > best], best = code, np.maximum(best, resized)
    return codes
