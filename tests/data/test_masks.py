"""A class is a colour, however a mask is saved."""

import itertools

import numpy as np
import pytest
from PIL import Image

from lightyear_jax import InputError
from lightyear_jax.data.dataset import IGNORED
from tests.data.files import load, noise, save

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ONE = np.zeros((32, 48), np.uint8)
ONE[5:19, 9:30] = 1
TWO = ONE.copy()
TWO[24:30, :20] = 2
BLACK, WHITE, RED, BLUE = [0, 0, 0], [255, 255, 255], [255, 0, 0], [0, 0, 255]


def painted(indices, *colours):
    return Image.fromarray(np.array(colours, np.uint8)[indices])


def indexed(indices, *colours):
    image = Image.fromarray(indices)
    image.putpalette(np.ravel(colours).tolist())
    return image


def transparent(image):
    image.info["transparency"] = 0
    return image


@pytest.fixture
def read(tmp_path):
    def read(*masks, suffix=".png", **options):
        (tmp_path / "masks").mkdir(exist_ok=True)
        for index, mask in enumerate(masks):
            save(tmp_path / "images" / f"{index}.png", noise(*ONE.shape))
            mask = Image.fromarray(mask) if isinstance(mask, np.ndarray) else mask
            mask.save(tmp_path / "masks" / f"{index}{suffix}")
        return load(tmp_path, **options)

    return read


WHITE_ON_BLACK = {
    "grey": painted(ONE, 0, 255),
    "1-bit": painted(ONE, 0, 255).convert("1"),
    "16-bit": Image.fromarray(ONE * np.uint16(65535)),
    "rgb": painted(ONE, BLACK, WHITE),
    "rgba": painted(ONE, BLACK, WHITE).convert("RGBA"),
    "palette": indexed(ONE, BLACK, WHITE),
    "white first": indexed(1 - ONE, WHITE, BLACK),
    "black ink": painted(ONE, [0, 0, 0, 0], [0, 0, 0, 255]),
    "white ink": painted(ONE, [255, 0], [255, 255]),
    "palette's alpha": transparent(indexed(ONE, BLACK, BLACK)),
}


@pytest.mark.parametrize("options", [{}, {"mask_threshold": 127}, {"classes": (0, 255)}], ids=str)
def test_any_two_ways_to_save_a_binary_mask_agree(read, options):
    for pair in itertools.combinations_with_replacement(WHITE_ON_BLACK, 2):
        dataset = read(*map(WHITE_ON_BLACK.get, pair), **options)
        assert len(dataset.classes) == 2, pair
        np.testing.assert_array_equal(dataset.y, [ONE, ONE], str(pair))


def test_a_colour_is_one_class_in_every_file(read):
    first = painted(TWO, BLACK, WHITE, RED)
    others = [painted(ONE, BLACK, WHITE), painted(ONE, BLACK, BLUE).quantize(), first.quantize()]
    dataset = read(first, *others)
    assert dataset.classes == ("0", "#0000ff", "#ff0000", "255")
    two = np.array([0, 3, 2])[TWO]
    np.testing.assert_array_equal(dataset.y, [two, 3 * ONE, ONE, two])


def test_colours_on_a_transparent_ground_stay_apart(read):
    clear = [255, 255, 255, 0]
    dataset = read(painted(ONE, clear, [*RED, 255]), painted(ONE, clear, [*BLUE, 128]))
    np.testing.assert_array_equal(dataset.y, [2 * ONE, ONE])


def test_an_opaque_mask_among_ones_of_alpha_alone_is_full(read):
    ink = [0, 0, 0, 0], [0, 0, 0, 255]
    masks = [ONE, 0 * ONE, 1 + 0 * ONE]
    np.testing.assert_array_equal(read(*(painted(mask, *ink) for mask in masks)).y, masks)


@pytest.mark.parametrize("colours", [(BLACK, RED, BLUE), (WHITE, RED, BLUE), (BLACK,) * 3])
def test_a_consistent_palette_keeps_its_indices(read, colours):
    dataset = read(indexed(TWO, *colours), indexed(ONE, *colours), TWO)
    assert dataset.classes == ("0", "1", "2")
    np.testing.assert_array_equal(dataset.y, [TWO, ONE, TWO])


@pytest.mark.parametrize("size", [None, 8])
def test_stray_pixels_are_named_at_any_size(read, size):
    stray = 255 * ONE
    stray[0, :2] = 7, 250
    message = r"rare values.*: 7, 250, in \S+1\.png\. .*data\.classes, perhaps \[0, 255\]"
    with pytest.raises(InputError, match=message):
        read(255 * ONE, stray, size=size)
    np.testing.assert_array_equal(read(255 * ONE, stray, classes=(0, 255)).y[1], stray > 127)


def test_a_small_region_is_a_class(read):
    small = ONE.copy()
    small[:3, :4] = 2
    assert read(ONE, ONE, ONE, small).classes == ("0", "1", "2")


@pytest.mark.parametrize(
    ("colours", "options"),
    [
        ((0, 128, 255), {"classes": (0, 128, 255)}),
        ((BLACK, RED, WHITE), {"classes": ("black", "#ff0000", 255)}),
        ((BLACK, RED, RED), {"mask_threshold": 127}),
    ],
)
def test_jpeg(read, colours, options):
    with pytest.raises(InputError, match="rare values"):
        read(painted(TWO, *colours), suffix=".jpg")
    dataset = read(painted(TWO, *colours), suffix=".jpg", **options)
    assert np.mean(dataset.y[0] == TWO.clip(0, len(dataset.classes) - 1)) > 0.98


def test_ignored_values(read):
    wanted = np.array([0, 1, IGNORED])[TWO]
    grey = np.array([0, 128, 255], np.uint8)[TWO]
    for options in ({}, {"classes": (0, 128, 255)}, {"mask_threshold": 100}):
        dataset = read(grey, ignore=(255,), **options)
        assert len(dataset.classes) == 2
        np.testing.assert_array_equal(dataset.y[0], wanted)
    arrays = {"x": noise(1, *TWO.shape), "y": np.array([0, 1, -100])[TWO][None]}
    with pytest.raises(InputError, match=r"data\.ignore = \[-100\]"):
        load(arrays)
    np.testing.assert_array_equal(load(arrays, ignore=(-100,)).y[0], wanted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_threshold": 127}, "one class, as they hold 0, 1"),
        ({"classes": (0, 255)}, "No pixel .* nearest to 255"),
        ({"classes": (0, "rde")}, "'rde' is no value"),
        ({"classes": (0, "black")}, "twice"),
    ],
)
def test_settings_that_would_empty_the_masks_are_refused(read, options, message):
    with pytest.raises(InputError, match=message):
        read(ONE, **options)


def test_ones_beside_255s_need_a_decision(read):
    with pytest.raises(InputError, match=r"with 1 and .* with 255"):
        read(ONE, 255 * ONE)
    np.testing.assert_array_equal(read(ONE, 255 * ONE, mask_threshold=0).y, [ONE, ONE])


def test_a_warning_comes_from_the_cache_too(read, tmp_path):
    with pytest.warns(UserWarning, match="holds a value of data.ignore"):
        read(ONE, ignore=(9,))
    with pytest.warns(UserWarning, match="holds a value of data.ignore"):
        load(tmp_path, ignore=(9,))
