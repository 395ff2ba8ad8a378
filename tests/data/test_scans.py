"""DICOM slices and NIfTI volumes, the files that pydicom and nibabel ship among them."""

import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest

from lightyear_jax import InputError
from lightyear_jax.data.readers import media, nifti
from tests.data.files import load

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
    assert (dataset.coding, dataset.patient.tolist()) == ({"window": "none"}, [0, 1])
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
    first, *others = (media.read(DICOM / f"MR_small{name}.dcm", "", "file")[0] for name in names)
    np.testing.assert_array_equal(others, [first] * 5)


def test_each_sample_file_is_read_or_refused():
    outcomes = []
    for file in [*DICOM.glob("*.dcm"), *NIFTI.glob("*.nii*")]:
        try:
            header, (values, _) = media.header(file, ""), media.read(file, "", "none")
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
    np.testing.assert_array_equal(nifti.read(file, "")[..., 0], wanted)
    nifti.write_mask(np.uint8(wanted > 9000), file, mask := tmp_path / "mask.nii")
    np.testing.assert_array_equal(nibabel.load(mask).get_fdata(), turned.get_fdata() > 9000)
    np.testing.assert_array_equal(
        nifti.read_mask(mask, NIFTI / "anatomical.nii", ""), wanted > 9000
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
