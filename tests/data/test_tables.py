"""Features in CSV files, Hugging Face's Parquet folders, and LEAF's texts."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from lightyear_jax import InputError
from tests.data.files import load, names, noise

CLEAN = "age,sex,Hospital,label\n61.5,F,Köln,ill\n40,M,Bonn,well\n-3,f,Köln,well\n"
SAVED = {
    "clean": CLEAN.encode(),
    "Excel in Germany": CLEAN.replace(",", ";")
    .replace(".", ",")
    .replace("\n", "\r\n")
    .encode("cp1252"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "a title and a mark": f"\ufeffOur patients\n\n{CLEAN},,,\n".encode(),
    "typed": CLEAN.replace(",", " , ").replace("-", "−").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_features_as_people_save_them(tmp_path, form):
    (file := tmp_path / "table.csv").write_bytes(SAVED[form])
    dataset = load(file)
    assert dataset.x[:, 0, 0].tolist() == [[61.5, 1, 0], [40, 0, 1], [-3, 1, 0]]
    assert names(dataset.y, dataset.classes) == ["ill", "well", "well"]
    assert names(dataset.site, dataset.sites) == ["Köln", "Bonn", "Köln"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("40", "NA", "row 3: the age is empty"),
        ("40", "40 y", "row 3: age is '40 y'"),
        ("40", '"1,040"', "separators of thousands"),
        ("40", "4,0", "5 cells under 4 headers"),
        ("label", "status", "set data.label_column"),
        ("sex", "age", "two columns called age"),
    ],
)
def test_doubtful_tables_are_refused(tmp_path, old, new, message):
    (file := tmp_path / "table.csv").write_text(CLEAN.replace(old, new))
    with pytest.raises(InputError, match=message):
        load(file)


def test_lists_of_labels_and_columns_of_flags_agree(tmp_path):
    (tmp_path / "a.csv").write_text("size,label\n1,Edema|Mass\n2,Mass\n3,\n")
    (tmp_path / "b.csv").write_text("size,Edema,Mass\n1,yes,1\n2,no,1\n3,no,0\n")
    for dataset in (
        load(tmp_path / "a.csv"),
        load(tmp_path / "b.csv", label_column=("edema", "mass")),
    ):
        assert (dataset.classes, dataset.y.tolist()) == (
            ("Edema", "Mass"),
            [[1, 1], [0, 1], [0, 0]],
        )


def write(file, columns, features=None):
    file.parent.mkdir(parents=True, exist_ok=True)
    about = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    pq.write_table(pa.table(columns, metadata=about), file)


def embedded(images):
    def cell(image):
        Image.fromarray(image).save(buffer := io.BytesIO(), "png")
        return {"bytes": buffer.getvalue(), "path": None}

    return list(map(cell, images))


def test_a_hub_folder_of_images(tmp_path):
    x, features = noise(6, 4, 4, 3), {"label": {"names": ["dog", "cat"], "_type": "ClassLabel"}}
    parts = {"train": (x[:3], [1, 0, 1]), "validation": (x[3:5], [0, 0]), "test": (x[5:], [-1])}
    for split, (images, labels) in parts.items():
        file = tmp_path / "data" / f"{split}-00000-of-00001.parquet"
        write(file, {"img": embedded(images), "label": labels}, features)
    with pytest.warns(UserWarning, match="test split .* has no labels"):
        dataset = load(tmp_path)
    np.testing.assert_array_equal(dataset.x, x[:5])
    assert (dataset.classes, dataset.y.tolist()) == (("dog", "cat"), [1, 0, 1, 0, 0])
    assert dataset.subset.tolist() == [0, 0, 0, 1, 1]


def test_masks_tokens_and_vectors_in_parquet(tmp_path):
    x = noise(2, 4, 4)
    write(file := tmp_path / "a.parquet", {"image": embedded(x), "mask": embedded(x // 128 * 255)})
    np.testing.assert_array_equal(load(file).y, x > 127)
    write(file := tmp_path / "b.parquet", {"input_ids": [[7, 300, 2], [5]], "label": [0, 1]})
    assert load(file).x.tolist() == [[7, 300, 2], [0, 0, 5]]
    write(file := tmp_path / "c.parquet", {"v": [[0.5, 2], [1.5, 3]], "k": [8, 9], "y": ["a", "b"]})
    assert load(file).x[:, 0, 0].tolist() == [[0.5, 2, 8], [1.5, 3, 9]]


def test_a_git_lfs_pointer_is_no_parquet_file(tmp_path):
    (tmp_path / "train.parquet").write_text("version 1\noid sha256:0\n")
    with pytest.raises(InputError, match="a clone needs Git LFS"):
        load(tmp_path)


def test_shakespeare(tmp_path):
    data = {"LEAR": {"x": ["to b", "o be"], "y": ["e", " "]}, "FOOL": {"x": ["bet "], "y": ["t"]}}
    content = {"users": list(data), "num_samples": [2, 1], "user_data": data}
    (file := tmp_path / "all_data.json").write_text(json.dumps(content))
    dataset = load(file)
    assert dataset.x.dtype == np.int32
    assert ["".join(names(row, dataset.classes)) for row in dataset.x] == ["to b", "o be", "bet "]
    assert names(dataset.y, dataset.classes) == ["e", " ", "t"]
    assert names(dataset.site, dataset.sites) == ["LEAR", "LEAR", "FOOL"]


def test_check_shows_what_was_understood(lightyear, tmp_path):
    splits = ["train"] * 3 + ["val", "test"]
    rows = [
        f"{i},[b]{'AB'[i % 2]},{splits[i // 2 % 5]},{'ill' if i < 4 else 'well'}" for i in range(20)
    ]
    (file := tmp_path / "table.csv").write_text("\n".join(["age,site,split,label", *rows]))
    shown = " ".join(lightyear("check", f"data.source={file}", "method.name=fedavg")[1].split())
    assert "Task: classification, scored by accuracy. Inputs: 20 rows of 1 features" in shown
    assert "ill 4 0 0 0 well 8 4 4 4 (all samples) 12 4 4 4" in shown
    assert "[b]A 6 2 2 2 [b]B 6 2 2 2" in shown
