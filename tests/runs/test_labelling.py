"""`lightyear predict` and `lightyear export`, on the files of three hospitals."""

import csv
import io
import json
import shutil

import flax.linen as nn
import nibabel
import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open
from scipy.special import softmax

from lightyear_jax import InputError, build, load, run
from lightyear_jax.data import sources
from lightyear_jax.data.options import DataOptions
from tests.data.files import noise, save, write_dicom, write_nifti, write_series
from tests.data.test_tables import embedded, write
from tests.helpers import FIXTURES, assert_close, discs, small_images

SITES, CLASSES = ["1", "2", "Zürich"], ["=bag", "coat", "shirt"]
BASE = {"rounds": 2, "compute.devices": 1, "train.lr": 0.02, "eval.details": False}
MLP = BASE | {"method.name": "local", "model.hidden": 8}
MASKS = BASE | {"method.name": "fedavg", "rounds": 12, "eval.every": 12, "train.batch_size": 4}
MASKS |= {"data.clients": 2, "data.partition": "iid", "train.lr": 0.05}
MASKS |= {"model.name": f"{__name__}:ByPixel"}
X, Y = (small_images()[key][small_images()["y"] < 3][:90] for key in "xy")


class ByPixel(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.num_classes)(nn.relu(nn.Dense(8)(x)))


def read(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    root = tmp_path_factory.mktemp("hospitals")
    for index, (image, label) in enumerate(zip(X, Y, strict=True)):
        save(root / "scans" / SITES[index % 3] / CLASSES[label] / f"{index}.png", image)
    for index in range(3):
        save(root / "new" / f"{index}.png", X[index])
    run(MLP | {"data.source": root / "scans"}, root / "run")
    return root


@pytest.mark.parametrize(
    ("words", "client"),
    [
        ([], None),
        (["--client", "zürich"], 2),
        (["--client", "site:1"], 0),
        (["--client", "id:1"], 1),
    ],
)
def test_the_table_has_names_and_probabilities(lightyear, hospitals, words, client):
    status, output, _ = lightyear("predict", hospitals / "run", hospitals / "new", *words)
    rows, wanted = read(output), softmax(load(hospitals / "run").predict(X[:3], client), 1)
    names = ["'=bag", "coat", "shirt"]
    assert (status, list(rows[0])) == (0, ["path", "label", *names])
    assert [row["path"] for row in rows] == [str(hospitals / "new" / f"{i}.png") for i in range(3)]
    assert [row["label"] for row in rows] == [names[label] for label in wanted.argmax(1)]
    np.testing.assert_allclose([[float(r[n]) for n in names] for r in rows], wanted, atol=1e-6)


def test_an_image_gets_one_answer_however_it_is_given(lightyear, hospitals, tmp_path):
    save(tmp_path / "deep.png", X[0] * np.uint16(257))
    save(tmp_path / "floats.tif", np.float32(X[0] / 255))
    save(tmp_path / "colour.bmp", np.stack([X[0]] * 3, -1))
    (tmp_path / "list.csv").write_text("note;File name\nx;deep.png\ny;floats.tif", "utf-16")
    np.savez(tmp_path / "arrays.npz", images=X[:1])
    write(tmp_path / "hub.parquet", {"image": embedded(X[:1]), "label": [-1]})
    (tmp_path / "bare.txt").write_text(f"{hospitals / 'scans' / '1' / CLASSES[Y[0]] / '0.png'}\n")
    inputs = [
        hospitals / "new/0.png",
        *(
            tmp_path / n
            for n in ("list.csv", "colour.bmp", "arrays.npz", "hub.parquet", "bare.txt")
        ),
    ]
    status, output, errors = lightyear("predict", hospitals / "run", *inputs)
    assert status == 0, errors
    rows = read(output)
    np.testing.assert_allclose([float(r["coat"]) for r in rows], [float(rows[0]["coat"])] * 7, 1e-4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["new", "--client", "1"], "Write site:1 or id:1"),
        (["new", "--client", "Zurich2"], "Did you mean Zürich"),
        (["new", "--client", "id:7"], "Give 0 to 2"),
        (["nowhere"], "no file or folder nowhere"),
        (["run/summary.json"], "is not LEAF data"),
        (["new", "--out", "run/config.toml"], "holds something other"),
        (["new", "--out", "new"], "must name a file"),
    ],
)
def test_bad_requests(lightyear, hospitals, monkeypatch, words, message):
    monkeypatch.chdir(hospitals)
    status, _, errors = lightyear("predict", "run", *words)
    assert status == 2
    assert message in errors


def test_its_own_table_is_replaced(lightyear, hospitals, tmp_path):
    for source, count in [("new", 3), ("scans", 90)]:
        lightyear("predict", hospitals / "run", hospitals / source, "--out", tmp_path / "a.csv")
        assert len(read((tmp_path / "a.csv").read_text())) == count


def test_predictions_saved_among_the_images_are_no_labels(lightyear, hospitals, tmp_path):
    scans = shutil.copytree(hospitals / "scans", tmp_path / "scans")
    lightyear("predict", hospitals / "run", scans, "--out", scans / "labels.csv")
    with pytest.warns(UserWarning, match="holds predictions"):
        assert (
            sources.load(str(scans), DataOptions()).digest
            == load(hospitals / "run").summary["data_hash"]
        )


def test_features_are_found_by_their_headers(lightyear, tmp_path):
    ages = np.random.default_rng(0).uniform(20, 80, 200)
    lines = [f"{age:.2f},{'FM'[i % 2]},{2 * age + 50 * (i % 2):.2f}" for i, age in enumerate(ages)]
    (tmp_path / "all.csv").write_text("\n".join(["age,sex,dose", *lines]))
    config = {"data.source": tmp_path / "all.csv", "data.label_column": "dose", "rounds": 30}
    run(
        MLP | config | {"data.clients": 2, "data.partition": "iid", "method.name": "fedavg"},
        tmp_path / "run",
    )
    (tmp_path / "new.csv").write_text("Sex;ID;Age\nm;7;30,5\nf;8;60\n")
    rows = read(lightyear("predict", tmp_path / "run", tmp_path / "new.csv")[1])
    assert [row["row"] for row in rows] == ["2", "3"]
    assert [float(row["predicted_dose"]) for row in rows] == pytest.approx([111, 120], abs=6)


def painted(mask, kind):
    colours = np.array([[0, 0, 0], [0, 200, 90], [255, 0, 0]], np.uint8)
    picture = Image.fromarray(
        {"colours": colours[mask], "greys": mask * 100, "palette": mask}[kind]
    )
    if kind == "palette":
        picture.putpalette(colours.tobytes())
    return picture


@pytest.mark.parametrize("kind", ["colours", "greys", "palette"])
def test_masks_have_the_inputs_size_and_the_training_colours(lightyear, tmp_path, kind):
    data = discs(40, classes=3)
    (tmp_path / "data/masks").mkdir(parents=True)
    for index, (image, mask) in enumerate(zip(data["x"], data["y"], strict=True)):
        save(tmp_path / f"data/images/{index}.png", image)
        painted(mask, kind).save(tmp_path / f"data/masks/{index}.png")
    run(MASKS | {"data.source": tmp_path / "data"}, tmp_path / "run")
    save(tmp_path / "large.jpg", data["x"][0].repeat(3, 0).repeat(2, 1))
    words = ["predict", tmp_path / "run", tmp_path / "data", tmp_path / "large.jpg", "--out"]
    assert "Drew 41 masks" in lightyear(*words, tmp_path / "out")[1]
    codes = load(tmp_path / "run").predict(data["x"]).argmax(-1).astype("u1")
    assert np.mean(codes == data["y"]) > 0.95
    for index in range(4):
        found, wanted = (
            Image.open(tmp_path / f"out/data/images/{index}.png"),
            painted(codes[index], kind),
        )
        assert (found.mode, found.tobytes()) == (wanted.mode, wanted.tobytes())
        assert found.convert("RGB").tobytes() == wanted.convert("RGB").tobytes()
    large, wanted = Image.open(tmp_path / "out/large.png"), painted(codes[0], kind)
    assert np.mean(np.array(large) == np.array(wanted).repeat(3, 0).repeat(2, 1)) > 0.95
    lightyear(*words[:3], "--out", tmp_path / "data" / "drawn")
    assert len(sources.load(str(tmp_path / "data"), DataOptions()).y) == 40
    np.savez(tmp_path / "more.npz", x=data["x"][:2])
    lightyear(*words[:2], tmp_path / "more.npz", "--out", tmp_path / "more")
    assert Image.open(tmp_path / "more/more_1.png").tobytes() == painted(codes[1], kind).tobytes()
    assert "holds other files" in lightyear(*words, tmp_path / "data/masks")[2]
    (tmp_path / "data/masks/masks.csv").write_text("path,mask\n")
    assert "holds something other" in lightyear(*words, tmp_path / "data/masks")[2]


def test_a_volumes_mask_lies_on_its_scan(lightyear, tmp_path):
    rng, affine = (
        np.random.default_rng(0),
        np.array([[0, 0, 2, 5], [-1, 0, 0, 6], [0, 3, 0, 7], [0, 0, 0, 1.0]]),
    )
    for folder in ("imagesTr", "labelsTr"):
        (tmp_path / "data" / folder).mkdir(parents=True)
    for index in range(24):
        mask = np.uint8(4 * (rng.random((2, 3, 4)) > 0.6)).repeat(2, 0).repeat(2, 1).repeat(2, 2)
        scan = np.int16(300.0 * mask - 1000 + rng.normal(0, 30, mask.shape))
        for folder, voxels in {"imagesTr": scan, "labelsTr": mask}.items():
            nibabel.Nifti1Image(voxels, affine).to_filename(
                tmp_path / f"data/{folder}/{index}.nii.gz"
            )
    run(MASKS | {"data.source": tmp_path / "data"}, tmp_path / "run")
    lightyear(
        "predict", tmp_path / "run", tmp_path / "data/imagesTr/23.nii.gz", "--out", tmp_path / "out"
    )
    found = nibabel.load(tmp_path / "out/23.nii.gz")
    np.testing.assert_array_equal(found.affine, affine)
    assert np.mean(found.get_fdata() == mask) > 0.97

    larger = np.tile(mask, (3, 1, 2))[:11, :5, :13].repeat(2, 1)  # and finer, and as DICOM
    units = {"RescaleSlope": 1, "RescaleIntercept": -1000}
    write_series(tmp_path / "new" / "series", larger * np.uint16(300), (3, 0.5, 2), **units)
    write_nifti(tmp_path / "wanted.nii", larger, (3, 0.5, 2))
    lightyear("predict", tmp_path / "run", tmp_path / "new", "--out", tmp_path / "out2")
    found, wanted = map(nibabel.load, (tmp_path / "out2/series.nii.gz", tmp_path / "wanted.nii"))
    np.testing.assert_allclose(found.affine, wanted.affine)
    assert np.mean(found.get_fdata() == wanted.get_fdata()) > 0.97


@pytest.fixture
def exported(lightyear, hospitals, tmp_path):
    file = tmp_path / "model.safetensors"
    assert lightyear("export", hospitals / "run", "--client", "Zürich", "--out", file)[0] == 0
    return file


def test_an_export_predicts_without_its_run(lightyear, hospitals, exported):
    of_run = lightyear("predict", hospitals / "run", hospitals / "new", "--client", "Zürich")
    assert lightyear("predict", exported, hospitals / "new")[:2] == (0, of_run[1])
    assert "Give no client" in lightyear("predict", exported, hospitals / "new", "--client", "0")[2]


def started_from(file, labels, settings=(), x=X):
    config = MLP | {"model.pretrained": file, "train.lr": 0, "rounds": 1, "data.clients": 2}
    return run(config | {"data.partition": "iid", **dict(settings)}, data={"x": x, "y": labels})


def test_an_export_predicts_alike_on_other_data_with_its_classes_in_another_order(
    hospitals, exported
):
    with safe_open(exported, "numpy") as file:
        assert json.loads(file.metadata()["classes"]) == CLASSES
    darker = np.float32(X / 400)
    result = started_from(
        exported, np.array(CLASSES)[Y], {"data.classes": ["shirt", "=bag", "coat"]}, darker
    )
    assert_close(
        result.predict(X), load(hospitals / "run").predict(X, "Zürich")[:, [2, 0, 1]], 1e-5
    )


def test_a_head_that_does_not_fit_is_new_and_another_model_is_refused(hospitals, exported):
    with pytest.warns(UserWarning, match="a new one is trained"):
        found = started_from(exported, Y % 2).global_model["params"]
    body, head = sorted(found)
    assert_close(found[body], load(hospitals / "run").client_model(2)["params"][body], 1e-6)
    assert found[head]["kernel"].shape == (8, 2)
    with pytest.raises(InputError, match=r"holds another model: .* \(8,\) there, and \(9,\) here"):
        build(MLP | {"model.pretrained": exported, "model.hidden": 9}, data=(X, Y))


def test_an_export_merges_its_adapters(lightyear, tmp_path):
    config = MLP | {
        "model.frozen": "*",
        "model.lora": 2,
        "data.clients": 2,
        "data.partition": "iid",
    }
    result = run(config | {"method.name": "fedavg"}, tmp_path / "run", data=(X, Y))
    lightyear("export", tmp_path / "run", "--out", file := tmp_path / "lora.safetensors")
    assert_close(started_from(file, Y).predict(X), result.predict(X), 1e-5)
    assert_close(load(file).predict(X), result.predict(X), 1e-5)


def test_an_export_of_format_1_gives_its_old_answer_also_for_a_picture(lightyear, tmp_path):
    write_dicom(tmp_path / "a.dcm", image := noise(8, 8, 3), "RGB")
    save(tmp_path / "b.png", image)
    file = FIXTURES / "format_1" / "colour_dicom.safetensors"
    rows = read(lightyear("predict", file, tmp_path)[1])
    assert [float(row["a"]) for row in rows] == pytest.approx([0.9171968] * 2, abs=1e-5)
