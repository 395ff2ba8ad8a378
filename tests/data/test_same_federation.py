"""Neither the rows' order, the files' names nor the format changes who holds what."""

import io
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from lightyear_jax.data import splits
from lightyear_jax.data.options import DataOptions
from tests.data.files import load, save, write_dicom, write_table


def as_npz(folder, x, names, columns):
    np.savez(folder / "a.npz", x=x, **columns)
    return folder / "a.npz"


def as_manifest(folder, x, names, columns):
    for image, name in zip(x, names, strict=True):
        save(folder / "scans" / f"{name}.bmp", image)
    return write_table(folder / "a.csv", {"path": [f"scans/{n}.bmp" for n in names], **columns})


def as_spreadsheet(folder, x, names, columns):
    book = openpyxl.Workbook()
    book.active.append(["Our scans"])
    book.active.append(["Image ID", *columns])
    for image, name, *cells in zip(x, names, *columns.values(), strict=True):
        save(folder / f"part{len(name) % 2}" / f"{name}.tif", image * np.uint16(257))
        book.active.append([name, *cells])
    book.save(folder / "a.xlsx")
    return folder


def as_folders(folder, x, names, columns):
    for image, name, label, site, patient, split in zip(x, names, *columns.values(), strict=True):
        save(folder / site / split / label / f"patient{patient}" / f"{name}.png", image)
    return folder


def as_dicom(folder, x, names, columns):
    for image, name, label, site, patient, split in zip(x, names, *columns.values(), strict=True):
        write_dicom(folder / split / site / label / name, image, PatientID=str(patient))
    return folder


def as_parquet(folder, x, names, columns):
    def embedded(image):
        Image.fromarray(image).save(buffer := io.BytesIO(), "png")
        return {"bytes": buffer.getvalue()}

    pq.write_table(pa.table({"image": list(map(embedded, x)), **columns}), folder / "a.parquet")
    return folder


def federation(dataset, seed):
    """Each client's patients, as their labelled images; those that test; and the classes."""
    assignment = splits.assign(dataset, DataOptions(partition="site", clients=2), seed)
    x = np.rint(dataset.x / dataset.white * 255).astype(np.uint8)

    def patients(rows):
        found = defaultdict(set)
        for row in rows:
            found[dataset.patient[row]].add((x[row].tobytes(), dataset.y[row]))
        return set(map(frozenset, found.values()))

    clients = list(map(patients, assignment.clients))
    assert set().union(*clients) == {
        p for split in assignment.splits for r in split for p in patients(r)
    }
    return clients, list(map(patients, assignment.test)), dataset.classes, dataset.sites


@pytest.mark.parametrize(
    "write", [as_npz, as_manifest, as_spreadsheet, as_folders, as_dicom, as_parquet]
)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**32))
def test_the_same_samples_make_the_same_federation(write, seed):
    rng = np.random.default_rng(seed)
    patient = np.repeat(np.arange(12), rng.integers(1, 4, 12))
    x = rng.integers(256, size=(len(patient), 5, 4), dtype=np.uint8)
    columns = {
        "label": np.array(["ill", "well"])[patient // 2 % 2],
        "site": np.array(["Köln", "Oslo"])[patient % 2],
        "patient": patient,
        "split": np.where(patient < 8, "train", "test"),
    }
    order, names = rng.permutation(len(x)), [f"im{n}" for n in rng.choice(999, len(x), False)]
    with tempfile.TemporaryDirectory() as folder:
        source = write(
            Path(folder), x[order], names, {k: v[order].tolist() for k, v in columns.items()}
        )
        assert federation(load(source), seed) == federation(load({"x": x, **columns}), seed)
