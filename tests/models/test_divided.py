"""Frozen and personal parameters, and LoRA."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from lightyear_jax import InputError, build, load
from lightyear_jax.config import loading, parsing
from lightyear_jax.core import trees
from lightyear_jax.methods.catalogue import METHODS
from lightyear_jax.models import catalogue, patterns
from lightyear_jax.runs.placing.compiled import Programs
from lightyear_jax.runs.preparing.experiment import prepare
from lightyear_jax.stages.attacks.catalogue import ATTACKS
from tests import programs
from tests.helpers import TINY, NormalisedCNN, assert_close, flat, run_tiny, slow_but, small_images
from tests.methods.test_contract import settings_of
from tests.methods.toy import HEAD, LR, Toy, gradient

DEEP = {"model.name": "cnn", "model.channels": [2], "model.batch_norm": True, "model.hidden": 4}
DIVIDED = {"model.frozen": "Conv_*", "model.personal": ["head/bias"]}


def built(settings, **objects):
    base = {key: value for key, value in TINY.items() if key.split(".")[0] not in objects}
    return build(base | settings, data=small_images(), **objects)


@pytest.mark.parametrize(
    ("given", "found"),
    [
        (["Conv_*"], "Conv_0/kernel Conv_1/bias"),
        (["Conv_1"], "Conv_1/bias"),
        (["*/bias"], "Conv_1/bias block/Conv_0/bias"),
        (["block/Conv_0/"], "block/Conv_0/bias"),
        (["*", "!Conv_*", "Conv_0/kernel"], "Conv_0/kernel block/Conv_0/bias"),
    ],
)
def test_a_pattern_fits_a_path_or_a_layer_around_it(given, found):
    leaves = [f"params/{path}" for path in ("Conv_0/kernel", "Conv_1/bias", "block/Conv_0/bias")]
    assert patterns.matching(given, leaves, "key") == {f"params/{p}" for p in found.split()}


def test_frozen_parameters_are_never_decayed_sent_or_attacked():
    attack = {"attack.name": "sign_flip", "attack.clients": [1]}
    toy = Toy("dfedavg", {"model.frozen": ["Dense_*"], "train.weight_decay": 0.1} | attack)
    start, after = toy.trained(0, extra=lambda w: 0.1 * w, moving=HEAD)
    sent = after * np.array([1, -1, 1, 1, 1])[:, None]
    assert_close(toy.models(1)[:, HEAD], ((sent.sum(0) - sent + after) / 5)[:, HEAD], 1e-5)
    assert_close(toy.models(3)[:, ~HEAD], start[:, ~HEAD], 0)
    assert toy.sent(0) == 20 * 4 * HEAD.sum()


def test_personal_parameters_are_trained_and_kept_but_no_hook_sees_them():
    toy = Toy("fedprox", {"model.personal": "head", "method.mu": 0.5})
    for round in (0, 1):
        start = toy.models(round)
        pulls = [lambda w, own=own: 0.5 * ~HEAD * (w - own) for own in start]
        after = np.array([toy.sgd(start[k], k, pulls[k]) for k in range(5)])
        wanted = np.where(HEAD, after, toy.sizes / toy.sizes.sum() @ after)
        assert_close(toy.models(round + 1), wanted, 1e-5)
    assert toy.sent(0) == 10 * 4 * (~HEAD).sum()
    assert_close(toy.method.global_model(toy.states[2]), wanted.mean(0), 1e-5)


def test_a_kernel_method_evolves_what_is_not_frozen():
    settings = {"model.frozen": "Dense_0", "method.steps": [1], "train.lr": 1e-2 * LR}
    toy = Toy("ntk_fl", settings | {"method.clients_per_round": 5}, {})
    start, pooled = toy.models(0)[0], map(np.concatenate, zip(*toy.train, strict=True))
    step, wanted = toy.models(1)[0] - start, -gradient(start, *pooled)[HEAD]
    assert not step[~HEAD].any()
    assert step[HEAD] @ wanted / np.linalg.norm(step) / np.linalg.norm(wanted) > 0.9999


@pytest.mark.parametrize("name", slow_but(list(METHODS)[::3], METHODS))
def test_every_method_holds_frozen_parameters_once(name):
    divided = {"model.frozen": "Conv_*"} if name.startswith(("ntk", "fed3r")) else DIVIDED
    more = {"network.dropout": 0.1, "compute.devices": 2}
    placed = Programs(*built(settings_of(name) | DEEP | divided | more), seed=0)
    method, federation, key = placed.method, placed.federation, programs.KEY
    before = programs.placed_state(method, federation)
    after, _ = jax.eval_shape(type(method).step, method, key, before, federation)
    assert jax.tree.map(jnp.shape, after) == jax.tree.map(jnp.shape, before)
    holders = [name for name in trees.named_leaves(after) if "Conv_0/kernel" in name]
    assert holders == ["shared/frozen/params/Conv_0/kernel"]
    whole = jax.eval_shape(method.global_model, after)
    assert jax.tree.structure(whole) == jax.tree.structure(method.trainer.model.whole.shapes)


@pytest.mark.parametrize(
    "attack",
    slow_but(
        ["adaptive", "alie", "backdoor", "dissensus", "head", "noise", "random"],
        sorted(ATTACKS.keys() - {"none"}),
    ),
)
def test_every_attack_takes_a_divided_model(attack):
    name = "lightyear_shielded" if attack == "adaptive" else "dfedavg"
    settings = {"method.name": name, "attack": {"name": attack, "clients": 1}}
    divided = {"model.frozen": "Dense_0/kernel", "model.personal": "Dense_0/bias"}
    method, federation = built(settings | divided)
    state = programs.placed_state(method, federation)
    traced = jax.make_jaxpr(method.step)(programs.KEY, state, federation).jaxpr
    assert not [v for e, _ in programs.equations(traced) for v in e.outvars if _is_stack(v)]


def _is_stack(var):
    return getattr(var.aval, "shape", ()) == (5, 49, 16)


def test_frozen_layers_are_not_differentiated():
    def products(**settings):
        settings |= {"method.name": "fedavg", "compute.path": "accelerator"}
        method, federation = built(DEEP | settings)
        key = jax.random.key(0)
        state = jax.eval_shape(method.init, key, federation)
        lowered = jax.jit(method.step).lower(key, state, federation)
        return lowered.as_text().count("stablehlo.convolution")

    assert (products(), products(**{"model.frozen": "Conv_0"})) == (2, 1)


@pytest.mark.end_to_end
@pytest.mark.parametrize("path", ["cpu", "accelerator"])
def test_a_hundred_clients_share_one_resnet(path):
    settings = {"model.name": "resnet18", "model.frozen": ["*", "!head"], "method.name": "dfedavg"}
    settings |= {"data": {"clients": 100, "partition": "iid", "samples_per_client": 8}}
    settings |= {"train.batch_size": 2, "compute": {"devices": 1, "path": path, "chunk": 4}}
    experiment = prepare(loading.load(parsing.load(settings, data=small_images())))
    one = trees.nbytes(experiment.method.trainer.model.whole.shapes)
    assert programs.held_bytes(experiment) < 3 * one
    assert experiment.footprint.device < 2 * one


def test_a_run_stores_whole_models_and_a_personal_layer_keeps_its_statistics(tmp_path):
    settings = {"method.name": "fedavg", "model.frozen": "Conv_0", "model.personal": "Batch*"}
    result = run_tiny(settings | {"eval.ranked_average": True}, tmp_path, model=NormalisedCNN())
    stored, images = load(tmp_path, model=NormalisedCNN()), small_images()
    assert_close((stored.models, stored.global_model), (result.models, result.global_model), 0)
    differs = {n for n, a in trees.named_leaves(stored.models).items() if (a[0] != a[1]).any()}
    assert {name.rpartition("/")[2] for name in differs} == {"scale", "bias", "mean", "var"}
    assert all("BatchNorm_0" in name for name in differs)
    assert_close(stored.predict(images["x"][:9], 3), result.predict(images["x"][:9], 3), 1e-6)
    accuracy = np.mean(stored.predict(images["x_test"]).argmax(1) == images["y_test"])
    assert accuracy == pytest.approx(result.summary["global"])
    assert result.summary["ranked_average"]["random"][-1] == pytest.approx(accuracy, abs=0.1)


def test_lora_adds_a_low_rank_product_to_each_frozen_kernel():
    sizes = {"patch": 4, "width": 8, "depth": 1, "heads": 2}
    base = catalogue.create(catalogue.MODELS["vit"], sizes, 3, (8, 8, 1))
    model, key = patterns.adapted(base, ("*", "!head"), 2), jax.random.key(0)
    x, first = jax.random.normal(key, (2, 8, 8, 1)), jax.jit(model.init)(key)
    assert_close(model.logits(first, x), base.logits(jax.jit(base.init)(key), x), 1e-6)

    def merged(layer):
        if "lora_a" not in layer:
            return {k: merged(v) if isinstance(v, dict) else v for k, v in layer.items()}
        product = np.tensordot(layer["lora_a"], layer["lora_b"], 1)
        return {"kernel": layer["kernel"] + product, "bias": layer["bias"]}

    rng = np.random.default_rng(0)
    moved = jax.tree.map(lambda a: np.float32(a + 0.3 * rng.normal(size=a.shape)), first)
    assert sum(name.endswith("lora_a") for name in trees.named_leaves(first)) == 7
    assert_close(model.logits(moved, x), base.logits(merged(moved), x), 1e-5)


def test_a_run_trains_sends_and_reopens_its_adapters(tmp_path):
    settings = {"method.name": "fedavg", "model.frozen": "*", "model.lora": 2, "train.lr": 0.03}
    result = run_tiny(settings, tmp_path)
    assert result.metrics[0]["bytes_sent"] == 10 * 4 * 2 * (49 + 16 + 16 + 10)
    assert result.summary["global"] > result.metrics[0]["global"] + 0.05
    x = small_images()["x"][:9]
    assert_close(load(tmp_path).predict(x), result.predict(x), 1e-6)


class Adapted(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.LoRALinear(49, 10, lora_rank=2, rngs=rngs)

    def __call__(self, x):
        return self.layer(x.reshape(len(x), -1))


def test_an_nnx_lora_layer_keeps_its_base_kernel():
    module = Adapted(nnx.Rngs(0))
    result = run_tiny({"method.name": "dfedavg", "model.frozen": ["*", "!*/lora"]}, model=module)
    layer = result.global_model["params"]["layer"]
    assert_close(layer["kernel"], module.layer.kernel[...], 0)
    assert flat(layer["lora"]["lora_b"]).any()
    assert result.metrics[0]["bytes_sent"] == 20 * 4 * 2 * (49 + 10)


def test_a_factory_keeps_its_own_argument_of_such_a_name():
    def factory(num_classes, lora=0, frozen=False):
        return nn.Sequential([lambda x: x.reshape(len(x), -1), nn.Dense(lora), nn.Dense(10)])

    method, _ = built({"model.lora": 3, "model.frozen": True}, model=factory)
    assert trees.count(method.trainer.model.shapes) == 50 * 3 + 4 * 10


def test_the_logits_score_cannot_see_a_head_and_the_guard_can():
    with pytest.raises(InputError, match="every neighbour would agree"):
        built({"model.frozen": "Dense_0"})
    for remedy in ({"method.score": "softmax"}, {"method.name": "lightyear_guarded"}):
        assert built({"model.frozen": "Dense_0"} | remedy)[0].trainer.model.frozen


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.frozen": "Conv_*"}, "'Conv_.' matches no.*Dense_0/bias, Dense_0/kernel, head/b"),
        ({"model.personal": ["head", "head.bias"]}, "model.personal: 'head.bias' matches no"),
        ({"model.frozen": "!head"}, "nothing to leave out"),
        ({"model.frozen": "*"}, "nothing to train"),
        ({"model.personal": "*"}, "nothing is left to send"),
        ({"model.frozen": "head", "model.personal": "*/bias"}, "head/bias is both"),
        ({"model.lora": 2}, "Set model.frozen"),
        ({"model.personal": "head", "method.name": "ntk_dfl"}, "model.personal has no meaning"),
        ({"model.personal": "head", "attack": {"name": "head", "clients": 1}}, "that is sent"),
        ({"model.frozen": "head", "method.name": "fedrep"}, "model.frozen covers it"),
        ({"method.name": "fedbn"}, "the model has none"),
    ],
    ids=str,
)
def test_refusals(settings, message):
    with pytest.raises(InputError, match=message):
        built(settings)
