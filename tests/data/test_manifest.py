import re
import time

import numpy as np
import pytest

from lightyear_jax import InputError
from lightyear_jax.data import cache
from tests.data.files import grey, load, names, noise, save, values

CLEAN = """path,label,site,patient,split
scans/0.png,benign,1,7,train
scans/1.png,malignant,1,7,train
scans/2.png,benign,2,8,validation
scans/3.png,malignant,10,9,test
"""


@pytest.fixture
def manifest(tmp_path):
    for index in range(4):
        grey(tmp_path / "scans" / f"{index}.png", index)

    def write(text, encoding="utf-8"):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        return tmp_path / "list.csv"

    return write


def test_a_clean_manifest(manifest):
    dataset = load(manifest(CLEAN))
    assert values(dataset) == [0, 1, 2, 3]
    assert names(dataset.y, dataset.classes) == ["benign", "malignant"] * 2
    assert names(dataset.site, dataset.sites) == ["1", "1", "2", "10"]
    assert dataset.patient.tolist() == [0, 0, 1, 2]
    assert dataset.subset.tolist() == [0, 0, 1, 2]


AS_SAVED = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "header": lambda text: text.replace("path,label,site,patient", " Path ,LABEL,Site,Patient ID"),
    "blank rows": lambda text: text.replace("train\n", "train\n\n,,,,\n"),
    "title row": lambda text: "Scans of 2024, all sites\n\n" + text,
    "windows paths": lambda text: text.replace("/", "\\"),
    "zero-padded ids": lambda text: text.replace(",1,7,", ",01,007,", 1),
    "full-width digits": lambda text: text.replace(",7,", ",７,", 1),
    "case": lambda text: text.replace("benign", "Benign", 1),
    "other headers": lambda text: text.replace("site,patient,split", "client_id,Patients,subset"),
    "looser headers": lambda text: "where,dx,clinic,case_id,usage" + text[text.index("\n") :],
    "ids": lambda text: re.sub(r"scans/|\.png", "", text.replace("path", "image_id")),
    "names": lambda text: text.replace("scans/", ""),
    "stray marks": lambda text: text.replace("benign,2", "benign.,2"),
    "a note over lines": lambda text: text.replace("split", "split,note").replace(
        "test", 'test,"a\nb"'
    ),
    "quotes and spaces": lambda text: text.replace(",benign,", ', "benign",'),
}


@pytest.mark.parametrize("change", AS_SAVED)
def test_a_manifest_as_people_save_it(manifest, change):
    assert load(manifest(AS_SAVED[change](CLEAN))).digest == load(manifest(CLEAN)).digest


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_names_survive_each_encoding(manifest, encoding):
    dataset = load(manifest(CLEAN.replace("benign", "bénin – 5€"), encoding))
    assert dataset.classes == ("bénin – 5€", "malignant")


def test_names_that_look_blank(manifest):
    text = CLEAN.replace("benign", "-").replace("malignant", "+")
    assert load(manifest(text)).classes == ("+", "-")


def test_symbols_that_could_pass_for_another_encoding(manifest):
    assert load(manifest(CLEAN.replace("benign", "°C"))).classes[1] == "°C"


def test_utf_16_and_numbers_for_labels(manifest):
    text = CLEAN.replace("benign", "0").replace("malignant", "1")
    assert load(manifest(text, "utf-16")).digest == load(manifest(CLEAN)).digest


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("scans/1", "scans/9", r"row 3: There is no file .*9\.png"),
        ("1.png,malignant", "1.png,", "row 3: the label is empty"),
        ("1.png,malignant", "1.png,N/A", "row 3: the label is empty"),
        (",8,", ",#DIV/0!,", "row 4: the patient is empty"),
        ("8,validation", '8,validation,"', "row 4: a quote is never closed"),
        ("scans/1", "scans/0", "row 3 repeats the image of .*row 2"),
        (",2,", ",NA,", "row 4: the site is empty"),
        ("test\n", "holdout\n", "row 5: the split is 'holdout'"),
        ("test\n", "test,extra\n", "row 5 has 6 cells"),
    ],
)
def test_a_bad_row_is_named(manifest, old, new, message):
    with pytest.raises(InputError, match=f"list.csv.*{message}"):
        load(manifest(CLEAN.replace(old, new)))


def test_a_corrupt_image_is_named(manifest, tmp_path):
    image = tmp_path / "scans" / "2.png"
    save(image, noise(4, 4))
    image.write_bytes(image.read_bytes()[:50])
    with pytest.raises(InputError, match=r"row 4: Cannot read .*2\.png"):
        load(manifest(CLEAN))


def test_a_nan_pixel_is_named(manifest, tmp_path):
    save(tmp_path / "scans" / "1.tif", np.full((4, 4), np.nan, np.float32))
    with pytest.raises(InputError, match=r"row 3: .*1\.tif .*NaN"):
        load(manifest(CLEAN.replace("1.png", "1.tif")))


def test_a_mask_of_another_size_is_named(manifest, tmp_path):
    grey(tmp_path / "mask.png", 255, side=5)
    with pytest.raises(InputError, match=r"row 3: The mask .*mask\.png is 5×5"):
        load(manifest("path,mask\nscans/0.png,scans/1.png\nscans/2.png,mask.png\n"))


def test_camelyon17_as_wilds_distributes_it(tmp_path):
    lines = [",patient,node,x_coord,y_coord,tumor,slide,center,split"]
    for row, (patient, center) in enumerate([("004", 0), ("004", 0), ("021", 1)]):
        slide = f"patient_{patient}_node_4"
        grey(tmp_path / "patches" / slide / f"patch_{slide}_x_{row}_y_96.png", row)
        lines.append(f"{row},{patient},4,{row},96,{row % 2},0,{center},{row % 2}")
    (tmp_path / "metadata.csv").write_text("\n".join(lines))
    dataset = load(tmp_path)
    assert (values(dataset), dataset.y.tolist()) == ([0, 1, 2], [0, 1, 0])
    assert dataset.site.tolist() == dataset.patient.tolist() == [0, 0, 1]


def test_isic19_as_flamby_distributes_it(tmp_path):
    lines = ["image,target,center,fold,fold2"]
    for row, fold in enumerate(["train", "train", "test"]):
        grey(tmp_path / "ISIC_2019_Training_Input_preprocessed" / f"ISIC_{row:07}.jpg", 100 * row)
        lines.append(f"ISIC_{row:07},{row % 2},{row // 2},{fold},{fold}_{row // 2}")
    (tmp_path / "train_test_split").write_text("\n".join(lines))
    dataset = load(tmp_path)
    assert values(dataset) == pytest.approx([0, 100, 200], abs=1)
    assert (dataset.site.tolist(), dataset.subset.tolist()) == ([0, 0, 1], [0, 0, 2])


@pytest.fixture
def sorted_scans(tmp_path):
    for n, folder in enumerate(["Oslo/ill", "Oslo/well", "Rome/ill", "Rome/well"]):
        grey(tmp_path / folder / f"IMG_{n}.png", n)
    return tmp_path


@pytest.mark.parametrize("header", ["Image ID,MRN", "id,MRN,diagnosis"])
def test_a_table_in_the_folder_adds_to_its_levels(sorted_scans, header):
    rows = ["IMG_0,7,ill", "IMG_1,7,well", "IMG_2,8,ill", "IMG_3,9,well"]
    rows = [row.split(",")[: header.count(",") + 1] for row in rows]
    (sorted_scans / "ids.csv").write_text("\n".join([header, *map(",".join, rows)]))
    dataset = load(sorted_scans)
    assert (dataset.site.tolist(), dataset.y.tolist()) == ([0, 0, 1, 1], [0, 1, 0, 1])
    assert dataset.patient.tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["ill", "well"], "does not list .*IMG_2"), (["ill"] * 4, "row 3: the label is not that of")],
)
def test_a_table_in_the_folder_does_not_overrule_it(sorted_scans, labels, message):
    rows = [f"IMG_{n}.png,{label}" for n, label in enumerate(labels)]
    (sorted_scans / "notes.csv").write_text("\n".join(["file,label", *rows]))
    with pytest.raises(InputError, match=message):
        load(sorted_scans)


def test_folders_that_a_table_does_not_explain_need_their_roles(tmp_path):
    for n, site in enumerate(["Oslo", "Rome"]):
        grey(tmp_path / site / f"é{n}.png", n)
    (tmp_path / "a.csv").write_text("image,label\ne\u03010,ill\ne\u03011,well", "utf-8")
    with pytest.raises(InputError, match="folders such as Oslo may be some"):
        load(tmp_path)
    assert load(tmp_path, levels=("site",)).sites == ("Oslo", "Rome")
    assert load(tmp_path, levels=("unused",)).digest == load(tmp_path / "a.csv").digest


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("ids.csv", "image_id,pid\nIMG_0,7\nIMG_1,7\nIMG_2,8\nIMG_3,9", "pid repeats"),
        (
            "ids.csv",
            "image_id,MRN\nX,7\nIMG_0,7\nIMG_1,7\nIMG_2,8\nIMG_3,9",
            "row 2: There is no image",
        ),
        ("ids.csv", "patient,hospital\n7,Oslo", "may give sites"),
        ("Oslo/ids.csv", "file,patient\nIMG_0.png,7", "may give sites"),
    ],
)
def test_no_table_that_may_matter_is_passed_over(sorted_scans, file, text, message):
    (sorted_scans / "ages.csv").write_text("patient,age\n7,61")
    (sorted_scans / file).write_text(text)
    with pytest.raises(InputError, match=message):
        load(sorted_scans)


def test_a_file_that_is_edited_while_it_is_decoded_is_decoded_again(tmp_path):
    listed, calls = tmp_path / "listed.txt", []
    listed.write_text("old")
    dataset = load({"x": noise(4, 2, 2), "y": [0, 1, 0, 1]})

    def decode(further):
        further.append(listed)
        calls.append(listed.read_text())
        if len(calls) == 1:
            time.sleep(0.02)  # a file's clock ticks coarsely
            listed.write_text("new")
        return dataset

    for _ in range(3):
        cache.cached([], str(tmp_path), decode)
    assert calls == ["old", "new"]
