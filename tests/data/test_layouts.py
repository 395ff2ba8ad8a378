"""Folders as data sets are distributed."""

import numpy as np
import pytest

from lightyear_jax import InputError
from lightyear_jax.data import leaks
from tests.data.files import grey, load, names, noise, save, values

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def mask(number):
    return (np.arange(64).reshape(8, 8) < 20 + number) * np.uint8(255)


@pytest.mark.parametrize(
    ("image", "its_mask"),
    [
        ("images/{split}/{n}.png", "masks/{split}/{n}.png"),
        ("{split}/image/{n}.png", "{split}/mask/{n}.png"),
        ("{split}_images/{n}.png", "{split}_masks/{n}.png"),
        ("{split}/{n}.png", "{split}_masks/{n}_mask.gif"),
        ("Images/{site}/{n}.png", "Ground Truth/{site}/{n}.png"),
        ("{site}/scans/{n}.png", "{site}/labels/{n}_seg.png"),
        ("{site}/img/{split}/image_{n}.png", "{site}/annotations/{split}/mask_{n}.png"),
        ("{n}.png", "{n}_mask.png"),
        ("volume-{n}.png", "segmentation-{n}.png"),
        ("{site}/scan ({n}).png", "{site}/scan ({n})_Mask.png"),
        ("{site}/{n}.bmp", "{site}/{n}.png"),
        ("{n}.png", "{n}.bmp"),
    ],
)
def test_images_find_their_masks(tmp_path, image, its_mask):
    facts = [("Oslo", "train"), ("Oslo", "val"), ("Rome", "test"), ("Rome", "train")]
    for n, (site, split) in enumerate(facts):
        pixels = noise(8, 8)
        pixels[0, 0] = n
        save(tmp_path / image.format(n=n, site=site, split=split), pixels)
        save(tmp_path / its_mask.format(n=n, site=site, split=split), mask(n))
    dataset = load(tmp_path)
    order = np.argsort(values(dataset))
    np.testing.assert_array_equal(dataset.y[order], [mask(n) > 0 for n in range(4)])
    assert dataset.subset[order].tolist() == ([0, 1, 2, 0] if "split" in image else [0] * 4)
    assert dataset.sites == (("Oslo", "Rome") if "site" in image else ())


@pytest.mark.parametrize(
    ("folders", "labels", "subsets"),
    [
        (["A/benign", "A/cyst", "B/Benign", "B/CYST"], ["Benign", "CYST"] * 2, [0] * 4),
        (["with_mask", "without_mask"], ["with_mask", "without_mask"], [0, 0]),
        (["invalid", "valid"], ["invalid", "valid"], [0, 0]),
        (["train/bad", "train/valid", "valid/valid"], ["bad", "valid", "valid"], [0, 0, 1]),
        (["cat/train", "cat/valid", "dog/train"], ["cat", "cat", "dog"], [0, 1, 0]),
    ],
)
def test_names_of_classes(tmp_path, folders, labels, subsets):
    for index, folder in enumerate(folders):
        grey(tmp_path / folder / f"{index}.png", index)
    dataset = load(tmp_path)
    assert (names(dataset.y, dataset.classes), dataset.subset.tolist()) == (labels, subsets)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["scans/1.png", "gt/1.png"], "gt may hold the masks of scans"),
        (["a/1.png", "a/1.bmp", "b/1.png", "b/1.bmp"], "one picture in two formats"),
        ([f"{c}/{f}.png" for c in "AB" for f in ("ct", "a_mask", "b_mask")], "cannot be paired"),
        (["a/old/1.png", "b/new/2.png"], "such as a/old. Set data.levels"),
        (["benign/1/a.png", "malignant/1/a.png"], "Set data.levels"),
        (["p01/cat/a.png", "p02/cat/a.png", "p02/dog/b.png"], "Set data.levels"),
        (["images/patient1/a.png", "masks/patient1/a.png"], "Set data.levels"),
    ],
)
def test_doubtful_folders_are_refused(tmp_path, files, message):
    for file in files:
        save(tmp_path / file, noise(8, 8))
    with pytest.raises(InputError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "levels"),
    [
        ("{site}/{label}/patient_{patient}", None),
        ("{site}/train/{label}/P{patient}", None),
        ("{label}/{site}/{patient}", ("class", "site", "patient")),
        ("train/{patient}/2024/{site}/{label}", ("split", "patient", "unused", "site", "class")),
    ],
)
def test_levels_of_folders(tmp_path, pattern, levels):
    facts = [("Oslo", "cat", 1), ("Oslo", "cat", 1), ("Oslo", "dog", 2), ("Rome", "dog", 3)]
    for n, (site, label, patient) in enumerate(facts):
        grey(tmp_path / pattern.format(site=site, label=label, patient=patient) / f"{n}.png", n)
    dataset = load(tmp_path, levels=levels)
    assert values(dataset) == [0, 1, 2, 3]
    assert (dataset.sites, dataset.classes) == (("Oslo", "Rome"), ("cat", "dog"))
    found = [column.tolist() for column in (dataset.site, dataset.y, dataset.patient)]
    assert found == [[0, 0, 0, 1], [0, 0, 1, 1], [0, 0, 1, 2]]
    with pytest.raises(InputError, match="lists 1 beside the split"):
        load(tmp_path, levels=("class",))


@pytest.mark.parametrize("file", ["Graz/cat/1.nrrd", "Graz/scans.zip", "Oslo/cat/2.heic"])
def test_files_that_may_be_samples_are_never_left_out(tmp_path, file):
    for name in ("cat", "dog"):
        grey(tmp_path / "Oslo" / name / "1.png", 0)
    for name in ("Oslo/README", "Oslo/cat/1.xml", "all.zip"):
        (tmp_path / name).touch()
    assert len(load(tmp_path).y) == 2
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    with pytest.raises(InputError, match=f"{file} cannot be read"):
        load(tmp_path)


@pytest.mark.parametrize("copy", ["test/cat/3.jpg", "test/cat/other.bmp"])
def test_a_picture_in_two_formats_is_refused_wherever_they_lie(tmp_path, copy):
    for n in range(8):
        save(tmp_path / "train" / ("dog", "cat")[n % 2] / f"{n}.png", noise(16, 16, seed=n))
    save(tmp_path / copy, noise(16, 16, seed=99))
    assert len(load(tmp_path).y) == 9
    save(tmp_path / copy, noise(16, 16, seed=3))
    with pytest.raises(InputError, match=r"3\.png are one picture in two formats"):
        load(tmp_path)


def test_two_masks_of_one_image_are_refused(tmp_path):
    for file in ("1.png", "1_mask.png", "1_mask_1.png"):
        save(tmp_path / file, mask(0))
    with pytest.raises(InputError, match="mask one image"):
        load(tmp_path)


def test_a_link_is_followed_unless_it_loops(tmp_path):
    grey(tmp_path / "elsewhere" / "0.png", 1)
    grey(tmp_path / "data" / "a" / "0.png", 0)
    (tmp_path / "data" / "b").symlink_to("../elsewhere")
    assert values(load(tmp_path / "data")) == [0, 1]
    (tmp_path / "elsewhere" / "back").symlink_to("../data")
    with pytest.raises(InputError, match="back links to a folder that holds it"):
        load(tmp_path / "data")


def test_isic19_needs_its_table_and_prefers_the_lightyear_authors(tmp_path):
    for folder, n in np.ndindex(2, 3):
        grey(tmp_path / f"ISIC_2019_Training_Input{'_preprocessed' * folder}" / f"I{n}.jpg", n)
    (tmp_path / "ISIC_2019_Training_GroundTruth.csv").write_text("image,MEL,NV\nI0,0.0,1.0\n")
    with pytest.raises(InputError, match="Copy train_test_split"):
        load(tmp_path)
    (tmp_path / "train_test_split").write_text("image,target,center,fold\nI0,0,0,train\n")
    rows = "image,label,client_id,split\nI0,0,4,train\nI1,1,4,val\nI2,1,5,test\n"
    (tmp_path / "fl_metadata.csv").write_text(rows)
    dataset = load(tmp_path)
    assert names(dataset.site, dataset.sites) == ["4", "4", "5"]
    assert dataset.subset.tolist() == [0, 1, 2]


def test_camelyon17_with_the_lightyear_authors_split(tmp_path):
    slide = "patient_004_node_4"
    for name, splits in {"metadata": "010", "p2pfl_metadata": ["test", "train", "val"]}.items():
        lines = [f"4,4,{x},9,{x % 2},0,{split}" for x, split in enumerate(splits)]
        header = "patient,node,x_coord,y_coord,tumor,center,split"
        (tmp_path / f"{name}.csv").write_text("\n".join([header, *lines]))
    for x in range(3):
        grey(tmp_path / "patches" / slide / f"patch_{slide}_x_{x}_y_9.png", x)
    with pytest.raises(InputError, match="patient 4 is in two splits"):
        leaks.check(load(tmp_path))
    leaks.check(dataset := load(tmp_path, ignore_columns=("patient",)))
    assert dataset.subset.tolist() == [2, 0, 1]


def test_ham10000_as_its_authors_distribute_it(tmp_path):
    rows = ["lesion_id,image_id,dx,dx_type,age,sex,localization,dataset"]
    for n, centre in enumerate(["rosendahl", "rosendahl", "vidir_modern"]):
        grey(tmp_path / f"HAM10000_images_part_{1 + n % 2}" / f"ISIC_{n}.jpg", 100 * n)
        rows.append(f"HAM_{n // 2},ISIC_{n},{('nv', 'mel')[n // 2]},histo,,male,scalp,{centre}")
    (tmp_path / "HAM10000_metadata").write_text("\n".join(rows))
    dataset = load(tmp_path, site_column="dataset")
    assert values(dataset) == pytest.approx([0, 100, 200], abs=1)
    assert dataset.site.tolist() == dataset.patient.tolist() == [0, 0, 1]
