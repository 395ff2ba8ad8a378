"""How the time to read a source grows with its files."""

import os
import statistics
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import Figures, measure, seconds
from benchmarks.report import Report

FEW, MANY = 1_000, 10_000
LAYOUTS = ("folders", "spreadsheet", "masks", "DICOM series")


def reading(report: Report, scratch: Path) -> None:
    for layout in LAYOUTS:
        few, many = (
            report.add(f"Reading {int(files):,} files: {layout}", {"steady": time})
            for files, time in measure("reading.cold", scratch, layout)["seconds"].items()
        )
        report.target(f"Ten times the files, {layout}: time", many / few, most=10)


def cold(scratch: str, layout: str) -> Figures:
    """From the folder to the clients' splits, with an empty cache.

    The machine's speed drifts, so the sizes take turns, and each turn reads `MANY` files.
    """
    from lightyear_jax.data import leaks, sources, splits
    from lightyear_jax.data.options import DataOptions

    options, times = DataOptions(partition="site"), {FEW: [], MANY: []}
    for files in times:
        _write(Path(scratch, f"{layout} {files}"), layout, files)

    def read(files: int) -> None:
        for _ in range(MANY // files):
            os.environ["LIGHTYEAR_CACHE"] = tempfile.mkdtemp(dir=scratch)
            leaks.check(dataset := sources.load(f"{scratch}/{layout} {files}", options))
            splits.assign(dataset, options, seed=0)

    for files in [FEW, MANY] * 5:
        times[files].append(seconds(read, files)[0] * files / MANY)
    return {"seconds": {files: statistics.median(own) for files, own in times.items()}}


def _write(root: Path, layout: str, files: int) -> None:
    """A site has 200 files, and a patient 10."""
    rows = ["image_id,diagnosis,patient_id,hospital"]
    for n, image in enumerate(
        np.random.default_rng(0).integers(256, size=(files, 32, 32), dtype="u1")
    ):
        site, label, patient = f"site{n // 200}", "ab"[n // 10 % 2], f"patient{n // 10}"
        path = root / site / label / patient / f"{n}.png"
        if layout == "spreadsheet":
            path = root / "images" / f"I{n}.{('png', 'bmp')[n % 2]}"
            rows.append(f"I{n},{label},{patient},{site}")
        elif layout == "masks":
            path = root / site / ("images", "masks")[n % 2] / f"{n // 2}.png"
            image = image // 128 if n % 2 else image
        path.parent.mkdir(parents=True, exist_ok=True)
        if layout == "DICOM series":
            _write_slice(path.with_suffix(".dcm"), image, patient, n % 10)
        else:
            Image.fromarray(image).save(path)
    if rows[1:]:
        (root / "metadata.csv").write_text("\n".join(rows))


def _write_slice(path: Path, image: np.ndarray, patient: str, depth: int) -> None:
    import pydicom

    scan = pydicom.Dataset()
    scan.SOPClassUID, scan.PatientID = pydicom.uid.CTImageStorage, patient
    scan.ImagePositionPatient = [0, 0, depth]
    scan.set_pixel_data(image, "MONOCHROME2", 8)
    scan.save_as(path, enforce_file_format=True)
