"""DICOM slices and NIfTI volumes, the files that pydicom and nibabel ship among them."""

import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest

from lightyear_jax import InputError
from lightyear_jax.data.formats import volumes
from lightyear_jax.data.formats.media import Media
from tests.data.files import load, noise, save, tags, write_dicom

DICOM = Path(pydicom.__file__).parent / "data" / "test_files"
NIFTI = Path(nibabel.__file__).parent / "tests" / "data"


def slices(folder, name, **tags):
    """Two classes of one sample file, with other `tags`."""
    scan = pydicom.dcmread(DICOM / name)
    for index in range(2):
        scan.update({"PatientID": f"p{index}", **tags})
        (folder / str(index)).mkdir(parents=True)
        scan.save_as(folder / str(index) / "IM0001")  # scanners often write no suffix
    return scan


def test_ct_is_in_hounsfield_units_or_in_a_window(tmp_path):
    units = slices(tmp_path, "CT_small.dcm", RescaleSlope=2).pixel_array * 2.0 - 1024
    dataset = load(tmp_path)
    np.testing.assert_array_equal(dataset.x[0, ..., 0], units)
    assert (dataset.coding["window"], dataset.patient.tolist()) == ("none", [0, 1])
    wanted = np.clip((units - 39.5) / 399 + 0.5, 0, 1)
    np.testing.assert_allclose(load(tmp_path, window=(40, 400)).x[0, ..., 0], wanted, atol=1e-6)


@pytest.mark.parametrize("curve", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
@pytest.mark.parametrize("kind", ["MONOCHROME1", "MONOCHROME2"])
def test_a_files_own_window_is_that_of_pydicom(tmp_path, kind, curve):
    scan = slices(tmp_path, "MR_small.dcm", PhotometricInterpretation=kind, VOILUTFunction=curve)
    shown = (pydicom.pixels.apply_windowing(scan.pixel_array, scan) + 2**15) / (2**16 - 1)
    wanted = 1 - shown if kind == "MONOCHROME1" else shown
    np.testing.assert_allclose(load(tmp_path).x[0, ..., 0], wanted, atol=1e-5)


def test_every_encoding_of_a_slice_reads_alike():
    names = ["", "_bigendian", "_implicit", "_RLE", "_jp2klossless", "_padded"]
    first, *others = (Media.of(DICOM / f"MR_small{name}.dcm").read("file") for name in names)
    np.testing.assert_array_equal(others, [first] * 5)


def test_each_sample_file_is_read_or_refused():
    outcomes = []
    for file in [*DICOM.glob("*.dcm"), *NIFTI.glob("*.nii*")]:
        try:
            header, values = Media.of(file).header, Media.of(file).read("none")
        except InputError as error:
            outcomes.append(file.name in str(error))
        else:
            assert values.shape == (*header.size, header.channels), file
            outcomes.append("read")
    assert outcomes.count("read") > 30
    assert all(outcomes)


@pytest.mark.parametrize("codes", ["RAS", "LPS", "SLP", "AIR"])
def test_a_volume_is_the_same_in_any_stored_orientation(tmp_path, codes):
    scan, turns = nibabel.load(NIFTI / "anatomical.nii"), nibabel.orientations
    wanted = nibabel.as_closest_canonical(scan).get_fdata()[::-1, ::-1].T
    turn = turns.ornt_transform(nibabel.io_orientation(scan.affine), turns.axcodes2ornt(codes))
    (turned := scan.as_reoriented(turn)).to_filename(file := tmp_path / "scan.nii.gz")
    np.testing.assert_array_equal(volumes.read(file)[..., 0], wanted)
    volumes.write_mask(
        np.uint8(wanted > 9000), volumes.header(file).grid, file, mask := tmp_path / "mask.nii"
    )
    np.testing.assert_array_equal(nibabel.load(mask).get_fdata(), turned.get_fdata() > 9000)
    assert volumes.are_alike(
        volumes.header(mask).grid, volumes.header(NIFTI / "anatomical.nii").grid
    )


def test_volumes_by_class_are_resized(tmp_path):
    for label in "ab":
        (tmp_path / label).mkdir()
        shutil.copy(NIFTI / "anatomical.nii", tmp_path / label)
    small, whole = load(tmp_path, size=(5, 8, 6)).x, load(tmp_path).x
    assert (small.shape, whole.shape) == ((2, 5, 8, 6, 1), (2, 25, 41, 33, 1))
    assert small.mean() == pytest.approx(whole.mean(), rel=0.02)


def test_medmnist_volumes_and_flags():
    x, y = np.zeros((6, 8, 8, 8), np.uint8), np.arange(6)[:, None] % 2
    assert load({"train_images": x, "train_labels": y}).inputs == "volumes"
    flags = np.uint8([[1, 1, 0], [0, 0, 0]] * 3)
    dataset = load({"train_images": x[:, 0], "train_labels": flags})
    assert (dataset.task, dataset.y.tolist()) == ("multilabel", flags.tolist())


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    slices(tmp_path, "CT_small.dcm")
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(InputError, match=r"pip install '\.\[medical\]'"):
        load(tmp_path)


def test_grey_colour_and_pictures_share_a_scale(tmp_path):
    x = noise(6, 8, 8)
    table = {}
    for colour in ("Red", "Green", "Blue"):  # of 8 bits, each in a 16-bit word
        table[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 8]
        table[f"{colour}PaletteColorLookupTableData"] = np.arange(256, dtype="<u2").tobytes()
    write_dicom(tmp_path / "a" / "0.dcm", x[0])
    write_dicom(tmp_path / "a" / "1.dcm", 255 - x[1], "MONOCHROME1")
    write_dicom(tmp_path / "a" / "2.dcm", np.stack([x[2]] * 3, -1), "RGB")
    write_dicom(tmp_path / "a" / "3.dcm", x[3], "PALETTE COLOR", **table)
    write_dicom(tmp_path / "b" / "4.dcm", np.rint(x[4] / 255 * 4095).astype("u2"), bits=12)
    save(tmp_path / "b" / "5.png", x[5])
    dataset = load(tmp_path)
    np.testing.assert_allclose(dataset.x / dataset.white, np.stack([x / 255] * 3, -1), atol=2e-4)


@pytest.mark.parametrize("bits", [8, 12, 16])
def test_a_voi_lookup_table(tmp_path, bits):
    curve = np.rint((2**bits - 1) * np.linspace(0, 1, 512) ** 2).astype("<u2")
    table, stored = tags(), noise(8, 8) * np.uint16(4)
    table.add_new("LUTDescriptor", "US", [512, 300, bits])
    table.add_new("LUTData", "OW", curve.tobytes())
    for name in "ab":
        write_dicom(tmp_path / name / "0.dcm", stored, VOILUTSequence=[table])
    wanted = curve[np.clip(stored.astype(int) - 300, 0, 511)] / (2**bits - 1)
    np.testing.assert_allclose(load(tmp_path).x[0, ..., 0], wanted, atol=1e-6)
