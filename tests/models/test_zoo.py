import subprocess

import jax
import numpy as np
import pytest
from flax import traverse_util
from safetensors.numpy import save_file

from lightyear_jax import InputError, build, load, run
from lightyear_jax.config import choices
from lightyear_jax.core import trees
from lightyear_jax.models.catalogue import MODELS, create
from lightyear_jax.models.weights import architectures, published
from tests.helpers import ROOT, TINY, discs, flat, run_tiny, slow_but, small_images


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("resnet18", 11_689_512),
        ("resnet50", 25_557_032),
        ("densenet121", 7_978_856),
        ("efficientnet_b0", 5_288_548),
        ("vit", 86_567_656),
    ],
)
def test_parameter_counts_on_imagenet(name, published):
    assert trees.count(create(MODELS[name], {}, 1000, (224, 224, 3)).shapes["params"]) == published


def test_the_papers_cnn():
    layers = [26 * 32, 801 * 64, 3137 * 512, 513 * 62]
    assert trees.count(create(MODELS["cnn"], {}, 62, (28, 28, 1)).shapes["params"]) == sum(layers)


SMALL = {
    "resnet50": {"width": 4, "depths": [1, 1]},
    "densenet121": {"growth": 4, "depths": [1, 1]},
    "efficientnet_b0": {"width": 0.1, "depth": 0.1},
    "vit": {"patch": 4, "width": 8, "depth": 1, "heads": 2},
    "transunet": {
        "stem": 4,
        "stem_depths": [1, 1, 1],
        "width": 8,
        "depth": 1,
        "heads": 2,
        "decoder": [4, 4, 4, 4],
    },
}


def small_config(name):
    data = discs(100, side=24) if name == "transunet" else small_images()
    model = {"model": {"name": name, **SMALL[name]}, "model.hidden": None}
    return TINY | model | {"data.samples_per_client": 20}, data


@pytest.mark.end_to_end
@pytest.mark.parametrize("name", slow_but(["densenet121", "efficientnet_b0", "vit"], SMALL))
def test_small_versions_trace_through_a_round(name):
    config, data = small_config(name)
    method, federation = build(config, data=data)
    state = jax.eval_shape(method.init, jax.random.key(0), federation)
    _, info = jax.eval_shape(method.step, jax.random.key(0), state, federation)
    assert info["scores"].shape == (5, 4)
    assert method.trainer.model.anatomy.final_layer() == "head"


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_small_versions_train(name):
    config, data = small_config(name)
    before, after = (run_tiny(config | {"train.lr": lr}, data=data) for lr in (0, 0.01))
    assert after.summary["status"] == "done"
    assert np.mean(flat(after.models["params"]) != flat(before.models["params"])) > 0.3


@pytest.fixture
def pretrained(tmp_path):
    """The config of a tiny ResNet that starts from a file in timm's layout, and its tensors."""
    rng, options = np.random.default_rng(0), {"width": 2, "depths": [1]}
    stored = {"conv1.weight": (2, 3, 7, 7), "fc.weight": (1000, 2), "fc.bias": (1000,)}
    stored |= {f"layer1.0.conv{index}.weight": (2, 2, 3, 3) for index in (1, 2)}
    for norm in ("bn1", "layer1.0.bn1", "layer1.0.bn2"):
        stored |= {f"{norm}.{k}": (2,) for k in ("weight", "bias", "running_mean", "running_var")}
    stored = {name: rng.uniform(size=shape).astype("f4") for name, shape in stored.items()}
    save_file(stored, file := tmp_path / "weights.safetensors")
    config = TINY | {"model.hidden": None, "method.name": "fedavg"}
    config["model"] = {"name": "resnet18", "pretrained": file, **options}
    return config, stored


def state_normalisation(folder):
    text = '{"pretrained_cfg": {"mean": [0, 0.2, 1], "std": [1, 1, 1]}}'
    (folder / "config.json").write_text(text)


def test_a_local_file_of_weights_loads_under_a_new_head(tmp_path, pretrained):
    config, stored = pretrained
    method, federation = build(config, data=small_images())
    model = method.global_model(jax.jit(method.init)(jax.random.key(0), federation))
    found = traverse_util.flatten_dict(model, sep="/")
    on_grey = stored["conv1.weight"].sum(1).transpose(1, 2, 0)
    np.testing.assert_allclose(found["params/conv1/kernel"][:, :, 0], on_grey, rtol=1e-6)
    assert (found["batch_stats/layer1_0/bn2/var"] == stored["layer1.0.bn2.running_var"]).all()
    assert found["params/head/kernel"].shape == (2, 10)
    state_normalisation(tmp_path)
    train = build(config, data=small_images())[1].train
    assert (train.mean[0], train.std[0]) == pytest.approx((102, 255))
    assert build(config | {"data.mean": 0.2}, data=small_images())[1].train.mean[0] == 51
    config["model"]["width"] = 3
    with pytest.raises(InputError, match=r"no tensor .* that fits"):
        build(config, data=small_images())


@pytest.mark.parametrize(
    ("more", "settings", "message"),
    [
        ({"layer1.1.conv1.weight": (2, 2, 3, 3)}, "{}", "no place for 1 .* layer1.1.conv1.weight"),
        ({"conv1.bias": (2,)}, "{}", "no place for 1 .* conv1.bias"),
        (
            {"layer1.0.conv1.weight": (4, 1, 3, 3)},
            "{}",
            "no tensor layer1.0.conv1.weight that fits",
        ),
        ({}, '{"architecture": "resnetblur18"}', "resnetblur18, which is not the plain resnet18"),
    ],
    ids=["a block", "a bias", "as many numbers", "the same tensors"],
)
def test_weights_of_another_architecture_are_refused(tmp_path, pretrained, more, settings, message):
    config, stored = pretrained
    more = {name: np.ones(shape, "f4") for name, shape in more.items()}
    save_file(stored | more, config["model"]["pretrained"])
    (tmp_path / "config.json").write_text(settings)
    with pytest.raises(InputError, match=message):
        build(config, data=small_images())


@pytest.mark.parametrize(("key", "value"), [("num_attention_heads", 4), ("hidden_act", '"relu"')])
def test_a_vit_that_its_publisher_computes_otherwise_is_refused(tmp_path, key, value):
    (tmp_path / "config.json").write_text(f'{{"{key}": {value}}}')
    with pytest.raises(InputError, match=f"weights have {key} = "):
        architectures.check_settings(tmp_path, "vit", {"heads": 2, "width": 8})


@pytest.mark.slow
def test_a_stored_run_keeps_the_normalisation_that_it_began_with(tmp_path, pretrained):
    config, data = pretrained[0], small_images()
    whole = run(config, data=data)
    run(config | {"rounds": 1}, tmp_path / "out", data=data)
    state_normalisation(tmp_path)
    resumed = run(config, tmp_path / "out", data=data)
    np.testing.assert_array_equal(flat(resumed.models), flat(whole.models))


@pytest.mark.slow
@pytest.mark.parametrize(
    "repository", [one for examples in architectures.EXAMPLES.values() for one in examples]
)
def test_pretrained_logits_match_pytorch(repository, tmp_path, torch_python):
    file, exchange = published.locate(repository), tmp_path / "array.npy"
    np.save(exchange, x := np.random.default_rng(0).normal(size=(2, 224, 224, 3)).astype("f4"))
    script = ROOT / "tests" / "models" / "torch_logits.py"
    subprocess.run([torch_python, script, repository, file, exchange], check=True)
    wanted, chosen = np.load(exchange), choices.model({"pretrained": repository})
    assert repository in architectures.EXAMPLES[chosen.name]
    architectures.check_settings(file.parent, chosen.name, chosen.options)
    model = create(chosen.part, chosen.options, wanted.shape[1], (224, 224, 3))
    weights = published.read(file, chosen.name, model.shapes, head="dinov2" not in repository)
    identity = {"kernel": np.eye(wanted.shape[1]), "bias": np.zeros(wanted.shape[1])}
    weights["params"].setdefault("head", identity)
    np.testing.assert_allclose(jax.jit(model.logits)(weights, x), wanted, atol=1e-3, rtol=0)


def timm_vit(folder, width=128):
    shapes = {"cls_token": (1, 1, width), "pos_embed": (1, 10, width)}
    layers = {"patch_embed.proj": (width, 3, 4, 4), "norm": (width,)}
    block = {"attn.qkv": (3 * width, width), "attn.proj": (width, width), "norm1": (width,)}
    block |= {"mlp.fc1": (4 * width, width), "mlp.fc2": (width, 4 * width), "norm2": (width,)}
    for name, shape in (layers | {f"blocks.0.{name}": one for name, one in block.items()}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    stored = {name: rng.normal(0, 0.1, shape).astype("f4") for name, shape in shapes.items()}
    save_file(stored, folder / "model.safetensors")
    return stored


@pytest.mark.end_to_end
def test_weights_bring_their_models_name_and_sizes_and_the_run_opens_without_them(tmp_path):
    stored = timm_vit(tmp_path)
    config = {"model.pretrained": tmp_path / "model.safetensors", "model.frozen": ["*", "!head"]}
    run_tiny(config | {"model.hidden": None, "method.name": "fed3r"}, tmp_path / "out")
    (tmp_path / "model.safetensors").unlink()
    key = load(tmp_path / "out").global_model["params"]["encoder"]["attention_0"]["key"]["kernel"]
    wanted = stored["blocks.0.attn.qkv.weight"][128:256].T.reshape(128, 2, 64)
    np.testing.assert_array_equal(key, wanted)


def test_weights_that_we_cannot_load_get_the_list_of_those_that_we_can(tmp_path):
    config = {"model.pretrained": tmp_path / "model.safetensors"}
    timm_vit(tmp_path)
    with pytest.raises(InputError, match=r"are for vit, not resnet18\. Unset model\.name"):
        build(config | {"model.name": "resnet18"})
    (tmp_path / "config.json").write_text('{"architecture": "vit_base_patch16_clip_224"}')
    with pytest.raises(InputError, match=r"not the plain vit.*facebook/dinov2-small"):
        build(config)
    bert = {"encoder.layer.0.attention.attention.key.weight": np.ones((2, 2), "f4")}
    save_file(bert, config["model.pretrained"])
    with pytest.raises(InputError, match=r"no model for .*microsoft/resnet-50 \(resnet50\)"):
        build(config)
