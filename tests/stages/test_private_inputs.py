"""With the same noise, one client's data moves a private model no further than the clip allows."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open

from lightyear_jax import InputError, build, load, run
from tests.helpers import NormalisedCNN, flat

CLIENTS, CLIP = 6, 1e-3
PRIVATE = {"method.name": "fedavg", "rounds": 1, "compute.devices": 1, "eval.details": False}
PRIVATE |= {"privacy.clip": CLIP, "privacy.noise": 0.05, "train.optimizer": "sgd", "train.lr": 0.1}
UNIT = {"data.mean": 0, "data.std": 1}
SITE = np.repeat(np.arange(CLIENTS), 12)
FIRST = SITE == 0
_rng = np.random.default_rng(0)
IMAGES = {"x": _rng.integers(0, 128, (len(SITE), 6, 6), np.uint8), "site": SITE}
IMAGES["y"] = np.arange(len(SITE)) % 2
FEATURES = IMAGES | {"x": _rng.uniform(size=(len(SITE), 3)).astype(np.float32)}
QUANTITIES = FEATURES | {"y": _rng.normal(size=len(SITE)).astype(np.float32)}


def changed(data, key, change):
    """`data`, with another `key` at the first client."""
    values = data[key].copy()
    values[FIRST] = change(values[FIRST])
    return data | {key: values}


def longer(data):
    return {key: np.concatenate([values, values[FIRST][:7]]) for key, values in data.items()}


NEIGHBOURS = {
    "pixels": (IMAGES, changed(IMAGES, "x", lambda x: x + 127), {}),
    "features": (FEATURES, changed(FEATURES, "x", lambda x: 1e3 * x), UNIT),
    "targets": (
        QUANTITIES,
        changed(QUANTITIES, "y", lambda y: y + 100),
        UNIT | {"data.task": "regression", "data.target_mean": 0, "data.target_std": 2},
    ),
    "classes": (IMAGES, changed(IMAGES, "y", lambda y: 2), {"data.classes": [0, 1, 2]}),
    "class weights": (
        IMAGES,
        changed(IMAGES, "y", lambda y: 1),
        {"train.class_weights": "balanced"},
    ),
    "sizes": (IMAGES, longer(IMAGES), {"train.batch_size": 4}),
    "buffers": (
        IMAGES,
        changed(IMAGES, "x", lambda x: x + 127),
        {"model.name": NormalisedCNN, "model.frozen": "BatchNorm_0"},
    ),
}


@pytest.mark.end_to_end
@pytest.mark.parametrize("kind", NEIGHBOURS)
def test_one_client_moves_the_model_and_its_file_by_no_more_than_the_clip(
    kind, lightyear, tmp_path
):
    *sources, settings = NEIGHBOURS[kind]
    settings = PRIVATE | settings | ({} if "model.name" in settings else {"model.hidden": 4})
    first, second = (run(settings, tmp_path / str(n), data=one) for n, one in enumerate(sources))
    assert first.summary["epsilon"] == second.summary["epsilon"] > 0
    moved = np.linalg.norm(flat(first.global_model) - flat(second.global_model))
    assert 0 < moved <= 1.01 * 2 * CLIP / CLIENTS

    def metadata(name):
        assert lightyear("export", tmp_path / name, "--out", tmp_path / "m.safetensors")[0] == 0
        with safe_open(tmp_path / "m.safetensors", "numpy") as file:
            return file.metadata()

    assert "model.name" in settings or metadata("0") == metadata("1")


def test_pixels_are_centred_on_grey_and_targets_take_the_configs_scale():
    train = build(PRIVATE, data=IMAGES)[1].train
    assert (train.mean[0], train.std[0]) == (127.5, 127.5)
    train = build(PRIVATE | NEIGHBOURS["targets"][2], data=QUANTITIES)[1].train
    assert train.target_scale[0].tolist() == [[0], [2]]


BYTES_AS_FLOATS = IMAGES | {"x": 2.0 * IMAGES["x"]}
TOKENS = IMAGES | {"x": IMAGES["x"][:, 0] % 3}


@pytest.mark.parametrize(
    ("data", "settings", "remedy"),
    [
        (FEATURES, {}, "Set data.mean and data.std"),
        (BYTES_AS_FLOATS, {"data.mean": 0.5, "data.std": 0.5}, "on that scale, such as 127.5"),
        (QUANTITIES, UNIT | {"data.task": "regression"}, "Set data.target_mean"),
        (changed(IMAGES, "y", lambda y: 2), {}, "alone has the class 2.*data.classes"),
        (changed(TOKENS, "x", lambda x: 9), {"model.name": "lstm"}, "Set model.vocab_size"),
        (IMAGES, {"data.holdout": 4}, "data.holdout is drawn"),
        (IMAGES, {"privacy.delta": 0.2}, "exposed outright"),
    ],
    ids=["features", "white", "targets", "class", "token", "holdout", "delta"],
)
def test_what_only_the_clients_data_could_tell_is_asked_for(data, settings, remedy):
    with pytest.raises(InputError, match=remedy):
        build(PRIVATE | settings, data=data)
    build(PRIVATE | settings | {"privacy.noise": 0}, data=data)


def test_a_category_or_a_letter_of_one_client_is_refused(tmp_path):
    kinds = np.where(np.arange(len(SITE)) == 0, "c", np.array(["a", "b"])[IMAGES["y"]])
    rows = ["kind,site,label", *map("{},{},{}".format, kinds, SITE, IMAGES["y"])]
    (tmp_path / "table.csv").write_text("\n".join(rows))
    with pytest.raises(InputError, match="alone has kind = c"):
        build(PRIVATE | UNIT | {"data.source": tmp_path / "table.csv"})

    rows = [
        f"{note},{row}"
        for note, row in zip(["note", *(f"n{n}" for n in range(72))], rows, strict=True)
    ]
    (tmp_path / "notes.csv").write_text("\n".join(rows))
    with pytest.raises(InputError, match="show that note is an identifier"):
        build(PRIVATE | UNIT | {"data.source": tmp_path / "notes.csv"})

    users = {name: {"x": [f"ab{last}"] * 4, "y": list("abab")} for name, last in ("pa", "qa", "rz")}
    leaf = {"users": list(users), "num_samples": [4] * 3, "user_data": users}
    (tmp_path / "leaf.json").write_text(json.dumps(leaf))
    settings = {"model.name": "lstm", "data.classes": list("abz")}
    with pytest.raises(InputError, match="alone has the letter 'z'"):
        build(PRIVATE | settings | {"data.source": tmp_path / "leaf.json"})


@pytest.mark.filterwarnings("ignore:The images come in")
@pytest.mark.parametrize(
    ("odd", "key", "value"), [(("L", (5, 5)), "size", 4), (("RGB", (4, 4)), "channels", 1)]
)
def test_files_that_differ_need_the_config_to_choose(tmp_path, odd, key, value):
    for index in range(12):
        path = tmp_path / f"site{index % 3}" / "ab"[index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new(*(("L", (4, 4)) if index else odd), 9 * index + 5).save(path)
    with pytest.raises(InputError, match=f"files differ in {key}.*Set data.{key}"):
        build(PRIVATE | {"data.source": tmp_path})
    assert build(PRIVATE | {"data.source": tmp_path, f"data.{key}": value})[0].states_epsilon


def test_personal_parts_are_in_no_global_model(lightyear, tmp_path):
    settings = PRIVATE | {"model.hidden": 4, "model.personal": "head"}
    for result in (run(settings, tmp_path, data=IMAGES), load(tmp_path)):
        with pytest.raises(InputError, match="personal parts belong to the clients"):
            result.predict(IMAGES["x"])
        assert np.isfinite(result.predict(IMAGES["x"], client=1)).all()
        assert np.isnan(flat(result._opened[1][2]["params"]["head"])).all()
    status, _, errors = lightyear("export", tmp_path, "--out", tmp_path / "m.safetensors")
    assert (status, "--client" in errors) == (2, True)
