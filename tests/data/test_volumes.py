"""The layouts of volumes, their voxels' spacing, and masks on other grids."""

import json

import nibabel
import numpy as np
import pytest

from lightyear_jax import InputError
from lightyear_jax.data import sources
from lightyear_jax.data.dataset import IGNORED
from lightyear_jax.data.options import DataOptions
from tests.data.files import load, noise, tags, write_dicom, write_nifti, write_series

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = noise(3, 6, 8, 10, 2) * np.uint16(3)
Y = np.zeros((3, 6, 8, 10), np.uint8)
Y[:, 2:4, 2:6, 4:8], Y[1, 4:, 2:6, 4:8] = 1, 2


@pytest.mark.parametrize(
    ("images", "mask"),
    [
        (["imagesTr/case_{n}"], "labelsTr/case_{n}"),
        (["imagesTr/case_{n:04}"], "labelsTr/case_{n:04}"),
        (["imagesTr/liver_{n}a_0000"], "labelsTr/liver_{n}a"),
        (["imagesTr/c{n}_0000", "imagesTr/c{n}_0001"], "labelsTr/c{n}"),
        (["case_{n}/imaging"], "case_{n}/segmentation"),
        (["B_{n}/B_{n}_flair", "B_{n}/B_{n}_t1ce"], "B_{n}/B_{n}_seg"),
        (["B-{n}/B-{n}-t1c", "B-{n}/B-{n}-t1n"], "B-{n}/B-{n}-seg"),
    ],
)
def test_layouts_with_masks(tmp_path, images, mask):
    for n, site in enumerate(["Oslo", "Oslo", "Rome"]):
        write_nifti(tmp_path / site / f"{mask.format(n=n)}.nii.gz", Y[n])
        for channel, name in enumerate(images):
            write_nifti(tmp_path / site / f"{name.format(n=n)}.nii.gz", X[n, ..., channel])
    dataset = load(tmp_path)
    np.testing.assert_array_equal(dataset.x, X[..., : len(images)])
    np.testing.assert_array_equal(dataset.y, Y)
    assert dataset.site.tolist() == [0, 0, 1]
    (tmp_path / "Rome" / f"{images[-1].format(n=2)}.nii.gz").unlink()
    with pytest.raises(InputError, match="Rome"):
        load(tmp_path)


def pairs(folder, x=X[..., 0], y=Y):
    for n, (image, mask) in enumerate(zip(x, y, strict=True)):
        write_nifti(folder / "imagesTr" / f"c{n}.nii", image)
        write_nifti(folder / "labelsTr" / f"c{n}.nii", mask)


@pytest.mark.parametrize("is_decathlon", [True, False])
def test_dataset_json_names_the_classes(tmp_path, is_decathlon):
    def describe(*names):
        labels = dict((str(v), n) if is_decathlon else (n, v) for v, n in enumerate(names))
        (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))

    pairs(tmp_path)
    describe("background", "liver", "tumour")
    assert load(tmp_path).classes == ("background", "liver", "tumour")
    describe("background", "liver", "ignore")
    np.testing.assert_array_equal(load(tmp_path).y, np.where(Y == 2, IGNORED, Y))
    describe("background", "liver")
    with pytest.raises(InputError, match=r"hold 2, which its dataset\.json does not list"):
        load(tmp_path)


def test_unlabelled_cases_are_only_there_to_be_labelled(tmp_path):
    pairs(tmp_path := tmp_path / "task")
    for folder, channel in np.ndindex(2, 2):
        write_nifti(
            tmp_path / ("imagesTs", "../new")[folder] / f"t_000{channel}.nii", X[0, ..., channel]
        )
    assert len(load(tmp_path).y) == 3
    options = DataOptions(features=("0000", "0001"))
    for folder in (tmp_path, tmp_path / "../new"):
        images = (
            sources.reader_of(str(folder.resolve()), options, to_label=True).table().columns["path"]
        )
        np.testing.assert_array_equal(images[-1].read("none"), X[0])


def test_a_table_gives_cases_their_sites_and_patients(tmp_path):
    pairs(tmp_path)
    (tmp_path / "cases.csv").write_text("case_id,centre,MRN\nc2,Rome,5\nc0,Oslo,4\nc1,Oslo,4\n")
    dataset = load(tmp_path)
    np.testing.assert_array_equal(dataset.y, Y[[2, 0, 1]])
    assert dataset.site.tolist() == dataset.patient.tolist() == [1, 0, 0]


def test_nans_are_the_background_and_near_whole_values_classes(tmp_path):
    holed = np.where(Y > 0, X[..., 0], np.nan).astype("f4")
    pairs(tmp_path, holed, Y * np.float32(1.000015))
    dataset = load(tmp_path)
    np.testing.assert_array_equal(
        dataset.x[0, ..., 0], np.nan_to_num(holed[0], nan=np.nanmin(holed[0]))
    )
    np.testing.assert_array_equal(dataset.y, Y)


def test_a_mask_on_another_grid_is_laid_on_by_the_affines(tmp_path):
    pairs(tmp_path)
    write_nifti(tmp_path / "labelsTr" / "c0.nii", Y[0, 1:, 2:, 3:], corner=(1, 2, 3))
    write_nifti(tmp_path / "labelsTr" / "c1.nii", Y[1, ::2, ::2, ::2], (2, 2, 2), (0.5, 0.5, 0.5))
    np.testing.assert_array_equal(load(tmp_path).y, Y)
    write_nifti(tmp_path / "labelsTr" / "c2.nii", Y[2], corner=(0, 0, 6))
    with pytest.raises(InputError, match=r"c2\.nii does not lie on"):
        load(tmp_path)


def test_a_mask_that_lost_its_affine_is_refused(tmp_path):
    pairs(tmp_path)
    write_nifti(tmp_path / "imagesTr" / "c0.nii", X[0, ..., 0], (3, 3, 3), (-3, -12, -15))
    nibabel.Nifti1Image(Y[0].T, np.eye(4)).to_filename(tmp_path / "labelsTr" / "c0.nii")
    with pytest.raises(InputError, match="save it with the image's affine"):
        load(tmp_path)


def test_an_organ_has_one_size_whatever_the_spacing(tmp_path):
    pairs(tmp_path, 100 * Y[:1].repeat(3, 0), Y[:1].repeat(3, 0))
    for folder, level in {"imagesTr": 100, "labelsTr": 1}.items():
        write_nifti(tmp_path / folder / "c1.nii", level * Y[0].repeat(2, 0), (0.5, 1, 1))
        write_nifti(tmp_path / folder / "c2.nii", level * Y[0, 1:-1, :, 2:-2])
    dataset = load(tmp_path)
    assert dataset.coding["spacing"] == [1, 1, 1]
    np.testing.assert_array_equal(dataset.y == 1, [Y[0]] * 3)
    np.testing.assert_array_equal(dataset.x[..., 0] > 50, [Y[0]] * 3)
    assert np.count_nonzero(dataset.y[2] == IGNORED) == 6 * 8 * 10 - 4 * 8 * 6
    assert load(tmp_path, spacing=2).x.shape == (3, 3, 4, 5, 1)
    assert load(tmp_path, size=(3, 8, 20)).coding["spacing"] == [2, 1, 0.5]
    assert IGNORED not in load(tmp_path, spacing="none", size=(6, 8, 10)).y


def write_enhanced(path, volume, spacing):
    shared = tags(
        PixelMeasuresSequence=[tags(PixelSpacing=list(spacing[1:]))],
        PlaneOrientationSequence=[tags(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
    )
    frames = [
        tags(
            PlanePositionSequence=[tags(ImagePositionPatient=[0, 0, depth * spacing[0]])],
            PixelValueTransformationSequence=[tags(RescaleSlope=1, RescaleIntercept=-depth)],
        )
        for depth in range(len(volume))
    ]
    stored = volume + np.arange(len(volume), dtype="u2")[:, None, None]
    groups = {
        "SharedFunctionalGroupsSequence": [shared],
        "PerFrameFunctionalGroupsSequence": frames[::-1],
    }
    write_dicom(path.with_suffix(".dcm"), stored[::-1], **groups)


@pytest.mark.parametrize("write", [write_series, write_enhanced])
def test_dicom_is_the_volume_that_nifti_is(tmp_path, write):
    for n, label in enumerate("aab"):
        write(tmp_path / "dicom" / label / f"scan{n}", X[n, ..., 0], (2.5, 0.5, 0.75))
        write_nifti(tmp_path / "nifti" / label / f"scan{n}.nii", X[n, ..., 0], (2.5, 0.5, 0.75))
    ours, theirs = load(tmp_path / "dicom"), load(tmp_path / "nifti")
    np.testing.assert_array_equal(ours.x, X[..., :1])
    assert (ours.digest, ours.coding["spacing"]) == (theirs.digest, [2.5, 0.5, 0.75])


@pytest.mark.parametrize("inside", ["", "dicom"])
def test_a_case_with_a_series_and_a_mask(tmp_path, inside):
    for n in range(3):
        write_series(tmp_path / f"c{n}" / inside, X[n, ..., 0])
        write_nifti(tmp_path / f"c{n}" / "seg.nii", Y[n])
    dataset = load(tmp_path)
    assert (dataset.x.tolist(), dataset.y.tolist()) == (X[..., :1].tolist(), Y.tolist())


def test_a_series_in_a_manifest_with_a_mask_or_as_slices(tmp_path):
    for n in range(3):
        write_series(tmp_path / "images" / f"s{n}", X[n, ..., 0], PatientID=f"P{n // 2}")
        write_nifti(tmp_path / "masks" / f"s{n}.nii", Y[n])
    dataset = load(tmp_path)
    np.testing.assert_array_equal(dataset.x, X[..., :1])
    assert (dataset.y.tolist(), dataset.patient.tolist()) == (Y.tolist(), [0, 0, 1])
    (file := tmp_path / "list.txt").write_text("path,label\nimages/s0,a\nimages/s2,b\n")
    np.testing.assert_array_equal(load(file).x, X[::2, ..., :1])
    assert load(tmp_path / "images").x.shape == (18, 8, 10, 1)
    (tmp_path / "images" / "s2" / "IM0").unlink()
    with pytest.raises(InputError, match=r"s2 .*1 to 2 mm apart"):
        load(file)
