"""Labelling users' files with a finished run's model."""

import itertools
import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import expit, softmax

from lightyear_jax.core.errors import InputError
from lightyear_jax.core.tasks import Task
from lightyear_jax.data import pixels, roles, sources
from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.formats import media
from lightyear_jax.data.formats.media import Media
from lightyear_jax.data.masks import drawing
from lightyear_jax.data.table import Table
from lightyear_jax.host import files, progress
from lightyear_jax.host.tables import as_csv
from lightyear_jax.runs.predicting.result import Result
from lightyear_jax.runs.storing.folder import Record, claim

MASK_LIST = "masks.csv"


@dataclass(frozen=True)
class _Sample:
    """A file, or a `row` of one, whose `values` are then the model's input."""

    path: Path
    row: int | None = None
    image: Media | None = None
    values: Rows | None = None


@dataclass(frozen=True)
class Labeller:
    """A client's model, or without one the global model."""

    result: Result
    client: int | None

    @media.quietly()
    def table(self, inputs: Sequence[Path], out: Path | None) -> list[Record]:
        """A row a sample: where it is from, its label and each class's probability."""
        samples = self._samples(inputs)
        has_rows = any(sample.row is not None for sample in samples)
        rows = [
            {"path": str(one.path), **({"row": one.row} if has_rows else {})}
            | self._answer(output, one)
            for one, output in zip(samples, self._outputs(samples), strict=True)
        ]
        if out:
            _replace_own(out, as_csv(rows))
        return rows

    @media.quietly()
    def masks(self, inputs: Sequence[Path], out: Path) -> list[Record]:
        """Write a mask a sample, and a list of them with each class's share of the pixels."""
        samples, classes = self._samples(inputs), self.result.classes
        coding = self.result._preprocessing.coding
        values = drawing.values_of(classes, coding)
        paths = _mask_paths(samples, values, len(self.result._preprocessing.image) - 1, out)
        claim(out, MASK_LIST, "prediction")
        header = ["path", "mask", *(f"share_{name}" for name in classes)]
        # At once, so that a stopped command may use the folder again.
        _replace_own(out / MASK_LIST, as_csv([dict.fromkeys(header)]))
        rows = []
        for one, path, logits in zip(samples, paths, self._outputs(samples), strict=True):
            codes = _classes_at(logits, one.image.header.size if one.image else logits.shape[:-1])
            drawing.save(codes, values, coding.get("palette"), one.image, path)
            shares = np.bincount(codes.ravel(), minlength=len(classes)) / codes.size
            cells = [str(one.path), str(path), *map(_rounded, shares)]
            rows.append(dict(zip(header, cells, strict=True)))
        files.write_atomically(out / MASK_LIST, as_csv(rows))
        return rows

    def _samples(self, inputs: Sequence[Path]) -> list[_Sample]:
        found = (sample for path in inputs for sample in self._samples_of(path))
        return list({(sample.path, sample.row): sample for sample in found}.values())

    def _samples_of(self, path: Path) -> Iterator[_Sample]:
        record = self.result._preprocessing
        if media.format_of(path) and not path.is_dir():
            table = Table(str(path), {"path": [Media.of(path)]}, str)
        else:
            table = sources.reader_of(str(path), record.options, to_label=True).table()
        channels = [
            header for header in record.coding.get("channels", ()) if header in table.columns
        ]
        inputs = channels or roles.inputs_of(table, table.columns)
        cells = table.columns[inputs[0]] if inputs else None
        if isinstance(cells, np.ndarray):
            if "vocabulary" in table.coding:  # as in training, short rows get zeros in front
                cells = np.pad(cells, [(0, 0), (max(0, record.image[0] - cells.shape[1]), 0)])
            values = record.of_arrays(cells)
        elif "columns" in record.coding:
            values = record.of_table(table)
        elif record.takes_rows or not inputs:
            wanted = "rows of numbers, as in an .npz" if record.takes_rows else "a path column"
            raise InputError(f"{path} holds nothing that the model takes. Give {wanted}.")
        else:
            for row, image in enumerate(media.column(table, inputs)):
                is_file = isinstance(image.files[0], Path)
                yield _Sample(image.path if is_file else path, None if is_file else row, image)
            return
        for row, one in enumerate(values):
            yield _Sample(path, table.lines[row] if table.lines else row, values=one)

    def _outputs(self, samples: Sequence[_Sample]) -> Iterator[Rows]:
        record, counts = self.result._preprocessing, deque[int]()

        def inputs() -> Iterator[Rows]:
            with progress.bars(len(samples) > 100) as bars:
                for one in bars.track(samples, description="Labelling"):
                    tiles = record.of_file(one.image) if one.image else [np.asarray(one.values)]
                    counts.append(len(tiles))
                    yield from tiles

        outputs = itertools.chain.from_iterable(self.result._outputs(inputs(), self.client))
        for first, one in zip(outputs, samples, strict=True):
            own = [first, *itertools.islice(outputs, counts.popleft() - 1)]
            if not np.isfinite(own).all():
                raise InputError("The model's outputs are not finite. Choose another --client.")
            yield record.joined(own, one.image) if one.image else first

    def _answer(self, outputs: Rows, sample: _Sample) -> Record:
        classes, task = self.result.classes, self.result._task
        if task is Task.REGRESSION:
            return {f"predicted_{n}": _rounded(v) for n, v in zip(classes, outputs, strict=True)}
        if task is Task.NEXT_TOKEN:  # after the row's last token that is no padding
            padding = self.result._preprocessing.coding["padding"]
            last = np.flatnonzero(~np.isin(np.asarray(sample.values), padding)).max(initial=0)
            odds = softmax(outputs[last].astype(float))
            return {"next_token": int(odds.argmax()), "probability": _rounded(odds.max())}
        chosen = np.flatnonzero(outputs > 0) if task is Task.MULTILABEL else [outputs.argmax()]
        chances = (expit if task is Task.MULTILABEL else softmax)(outputs.astype(float))
        prefix = "p_" if {"path", "row", "label"} & set(classes) else ""
        named = {prefix + name: _rounded(p) for name, p in zip(classes, chances, strict=True)}
        return {"label": "|".join(classes[index] for index in chosen), **named}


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


def _mask_paths(samples: Sequence[_Sample], values: Rows, sides: int, out: Path) -> list[Path]:
    """The images' own folders and names, under `out`."""
    whole = [Path(os.path.abspath(sample.path)) for sample in samples]  # noqa: PTH100
    root, paths = os.path.commonpath([image.parent for image in whole]), dict[str, Path]()
    found = []
    for sample, image in zip(samples, whole, strict=True):
        stem = media.stem_of(image) if sample.row is None else f"{image.stem}_{sample.row}"
        name = stem + drawing.suffix_for(sample.image, sides, values)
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
