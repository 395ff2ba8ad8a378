"""One picture gives the same pixels, however it is saved."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from lightyear_jax import InputError, build
from lightyear_jax.data.formats import pictures
from tests.data.files import load, noise, save
from tests.helpers import TINY, small_images

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PICTURE = noise(6, 10)
SAVED = {
    "bytes.png": PICTURE,
    "words.png": PICTURE * np.uint16(257),
    "words.pgm": PICTURE * np.uint16(257),
    "unit.tif": PICTURE / np.float32(255),
    "levels.tif": np.float32(PICTURE),
}


@pytest.mark.parametrize(
    "files",
    [
        ("bytes.png", "unit.tif"),
        ("bytes.png", "levels.tif"),
        ("bytes.png", "words.pgm"),
        ("words.png", "levels.tif"),
        ("bytes.png", "words.png", "words.pgm", "unit.tif"),
    ],
    ids=str,
)
def test_mixed_kinds_of_number_share_a_white(tmp_path, files):
    for index, file in enumerate(files):
        save(tmp_path / str(index) / file, np.roll(SAVED[file], index, 1))
    dataset, wanted = load(tmp_path), [np.roll(PICTURE, n, 1) / 255 for n in range(len(files))]
    np.testing.assert_allclose(dataset.x[..., 0] / dataset.white, wanted, 1e-6)


def test_scales_that_cannot_be_matched(tmp_path):
    save(tmp_path / "a" / "0.png", PICTURE)
    save(tmp_path / "b" / "0.tif", 8 * np.float32(PICTURE) - 1000)
    with pytest.raises(InputError, match="no white to match"):
        load(tmp_path)


def test_12_bits_in_16_need_saying_only_beside_other_pictures(tmp_path):
    deep = np.rint(PICTURE[::-1] / 255 * 4095).astype(np.uint16)
    for name in "ab":
        save(tmp_path / name / "0.png", deep)
    assert (load(tmp_path).white, load(tmp_path, bits=12).white) == (None, 4095)
    with pytest.raises(InputError, match=r"more than data.bits = 10"):
        load(tmp_path, bits=10)
    save(tmp_path / "a" / "0.png", PICTURE)
    with pytest.raises(InputError, match=r"Set data.bits"):
        load(tmp_path)
    np.testing.assert_array_equal(load(tmp_path, bits=12).x[..., 0], [deep[::-1], deep])


@pytest.mark.parametrize(("dtype", "whites"), [("f4", (1, 255)), ("u2", (4095, 65535))])
def test_sites_on_different_scales_are_refused(tmp_path, dtype, whites):
    x = np.array([PICTURE / 255 * white for white in whites for _ in "ab"], dtype)
    arrays = {"x": x, "y": [0, 1, 0, 1], "site": ["Oslo", "Oslo", "Rome", "Rome"]}
    for image, label, site in zip(*arrays.values(), strict=True):
        save(tmp_path / site / str(label) / "0.tif", image)
    for source in (arrays, tmp_path):
        with pytest.raises(InputError, match=r"differ in scale.*Oslo"):
            load(source)
        np.testing.assert_array_equal(load(source, window="none").x[..., 0], x)


DEEP = noise(6, 10, 3) * np.uint16(251)
TIFFS = {
    "planar": (DEEP.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, DEEP),
    "lzw": (DEEP, {"compression": "lzw", "byteorder": ">"}, DEEP),
    "alpha": (DEEP[..., [0, 1, 2, 0]], {"extrasamples": ["unassalpha"]}, DEEP),
    "white is zero": (65535 - DEEP[..., 0], {"photometric": "miniswhite"}, DEEP[..., :1]),
    "bytes, white is zero": (255 - PICTURE, {"photometric": "miniswhite"}, PICTURE[..., None]),
    "turned": (np.rot90(DEEP), {"extratags": [(274, "H", 1, 6)]}, DEEP),
    "doubles": (PICTURE / 2, {}, PICTURE[..., None] / 2),
    "pages": (noise(5, 6, 10), {"photometric": "minisblack"}, noise(5, 6, 10)[..., None]),
}


@pytest.mark.parametrize("kind", TIFFS)
def test_tiff(tmp_path, kind):
    stored, settings, wanted = TIFFS[kind]
    for name in "ab":
        (tmp_path / name).mkdir()
        tifffile.imwrite(tmp_path / name / "0.tif", stored, **settings)
    np.testing.assert_array_equal(load(tmp_path).x[0], wanted)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_turning_is_as_pillow_does_it(tmp_path, orientation):
    save_turned(tmp_path / "0.png", PICTURE, orientation)
    with Image.open(tmp_path / "0.png") as image:
        wanted = ImageOps.exif_transpose(image)
    np.testing.assert_array_equal(pictures.turned(PICTURE, orientation), wanted)


def test_16_bit_colour_keeps_its_low_bits(tmp_path):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    colour = noise(6, 10, 3) * np.uint16(5)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in colour)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 10, 6, 16, 2, 0, 0, 0))
    png = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.png").write_bytes(png)
    np.testing.assert_array_equal(load(tmp_path).x[0], colour, strict=True)


def save_turned(path, array, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(array).save(path, exif=exif)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("drawn", ["upright", "as stored"])
def test_exif_turns_an_image_and_its_mask(tmp_path, suffix, drawn):
    upright = np.rot90(PICTURE, -1)
    save_turned(tmp_path / "images" / f"0{suffix}", PICTURE, 6)
    save(tmp_path / "masks" / "0.png", (upright if drawn == "upright" else PICTURE) > 99)
    dataset = load(tmp_path)
    np.testing.assert_array_equal(dataset.x[0, ..., 0], upright)
    np.testing.assert_array_equal(dataset.y[0], upright > 99)


def test_a_mask_whose_size_does_not_tell_its_way_up(tmp_path):
    save_turned(tmp_path / "images" / "0.png", PICTURE, 3)
    save(tmp_path / "masks" / "0.png", PICTURE > 99)
    with pytest.warns(UserWarning, match="lack their image's EXIF rotation"):
        load(tmp_path)


def standardised(scale, dtype, mean, std):
    data = {"x": (scale * np.float32(small_images()["x"])).astype(dtype), "y": small_images()["y"]}
    train = build(TINY | {"data.mean": mean, "data.std": std}, data=data)[1].train
    return (train.x[0] - train.mean[0, 0]) / train.std[0, 0]


@pytest.mark.parametrize(
    "case",
    [
        (1, "f4", 0.5, 0.25),
        (1 / 255, "f4", 0.5, 0.25),
        (1, "f4", 127.5, 63.75),
        (1, "u1", 127.5, 63.75),
    ],
)
def test_a_given_mean_means_the_same_on_every_scale(case):
    np.testing.assert_allclose(standardised(*case), standardised(1, "u1", 0.5, 0.25), atol=1e-5)


def test_a_mean_that_does_not_fit_the_pixels():
    with pytest.warns(UserWarning, match="not 0 ± 1"):
        standardised(4, "u2", 0.5, 0.25)
