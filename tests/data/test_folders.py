import numpy as np
import pytest

from lightyear_jax import InputError
from lightyear_jax.data import images
from lightyear_jax.data.formats import pictures
from lightyear_jax.host import machine
from tests.data.files import grey, load, names, noise, save, values


def test_sites_and_classes(tmp_path):
    for index, folder in enumerate(["north/cat", "north/dog", "south/dog", "south/test/cat"]):
        grey(tmp_path / folder / "a.png", index)
    (tmp_path / "north" / "cat" / ".DS_Store").touch()
    dataset = load(tmp_path)
    assert values(dataset) == [0, 1, 2, 3]
    assert names(dataset.y, dataset.classes) == ["cat", "dog", "dog", "cat"]
    assert names(dataset.site, dataset.sites) == ["north", "north", "south", "south"]
    assert dataset.subset.tolist() == [0, 0, 0, 2]


def test_masks_are_resized_without_new_classes(tmp_path):
    mask = np.kron([[0, 255], [128, 0]], np.ones((3, 3))).astype(np.uint8)
    for name in "ab":
        save(tmp_path / "images" / f"{name}.jpg", noise(6, 6, 3))
        save(tmp_path / "labels" / f"{name}.png", mask)
    dataset = load(tmp_path, size=4)
    assert (dataset.x.shape, dataset.classes) == ((2, 4, 4, 3), ("0", "128", "255"))
    np.testing.assert_array_equal(dataset.y[0], np.kron([[0, 2], [1, 0]], np.ones((2, 2))))
    np.testing.assert_array_equal(load(tmp_path, mask_threshold=200).y[1], mask == 255)


def test_mixed_kinds_and_sizes_stay_integers(tmp_path):
    grey(tmp_path / "a" / "0.png", 10)
    save(tmp_path / "a" / "1.png", np.full((4, 4, 4), [1, 2, 3, 99], np.uint8))
    save(tmp_path / "b" / "2.png", np.full((4, 4), 60_000, np.uint16))
    save(tmp_path / "b" / "3.bmp", np.full((7, 9, 3), [4, 5, 6], np.uint8))
    with pytest.warns(UserWarning, match="2 sizes.* 4×4"):
        dataset = load(tmp_path)
    assert (dataset.x.shape, dataset.x.dtype) == ((4, 4, 4, 3), np.uint16)
    wanted = [[2570] * 3, [257, 514, 771], [60_000] * 3, [1028, 1285, 1542]]
    assert dataset.x[:, 1, 1].tolist() == wanted


def test_images_are_decoded_once_until_they_change(tmp_path, monkeypatch):
    grey(tmp_path / "a" / "0.png", 1)
    grey(tmp_path / "b" / "0.png", 2)
    first = load(tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(images, "dataset_of")
        assert load(tmp_path).digest == first.digest
    grey(tmp_path / "b" / "0.png", 3)
    assert values(load(tmp_path)) == [1, 3]


def test_images_that_cannot_fit_are_refused_before_decoding(tmp_path, monkeypatch):
    grey(tmp_path / "a" / "0.png", 1)
    grey(tmp_path / "b" / "0.png", 2)
    monkeypatch.setattr(machine, "ram_bytes", lambda: 10**8)
    monkeypatch.delattr(pictures, "read")
    with pytest.raises(InputError, match=r"128 MB.* would take 384 MB.* 100 MB.* Lower data\.size"):
        load(tmp_path, size=8000)


def test_an_oversized_image_is_refused(tmp_path):
    save(tmp_path / "a" / "wide.png", np.zeros((1, 20_000), np.uint8))
    with pytest.raises(InputError, match=r"wide\.png .*over the limit, 16,384"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["images/a.png", "images/b.png", "masks/a.png"], r"b\.png has no mask"),
        (["images/a.png", "masks/a.png", "masks/b.png"], r"b\.png has no image"),
        (["cat/a.png", "north/dog/a.png"], "different depths"),
        (["a.png"], "Cannot tell the class"),
        (["cat/a.png"], "one class"),
        ([], "holds no images"),
    ],
)
def test_unclear_layouts_are_refused(tmp_path, files, message):
    for file in files:
        grey(tmp_path / file, 0)
    with pytest.raises(InputError, match=message):
        load(tmp_path)
