import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from lightyear_jax import InputError, build
from lightyear_jax.compute.mapping import AXIS, ClientAxis
from lightyear_jax.methods.catalogue import METHODS
from lightyear_jax.models.adapter import LinenModel
from lightyear_jax.stages import Context, Messages
from lightyear_jax.stages.attacks.catalogue import ATTACKS
from tests.helpers import TINY, NormalisedCNN, assert_close, flat, run_tiny, small_images
from tests.methods import toy as plain
from tests.methods.toy import Toy

MODEL = LinenModel(NormalisedCNN(), (16, 16, 1))
ATTACKERS = np.array([False, False, False, True])


def random_stack(seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda a: rng.uniform(1, 2, (4, *a.shape)).astype("f4"), MODEL.shapes)


def row(stack, index):
    return jax.tree.map(lambda leaf: leaf[index], stack)


START, TRAINED = random_stack(0), random_stack(1)
OWN = row(TRAINED, 3)
HONEST = np.array([flat(row(TRAINED, k)["params"]) for k in range(3)])


@jax.jit
def _corrupt(attack, seed):
    axis = ClientAxis(Mesh(np.array(jax.devices()[:1]), (AXIS,)))
    messages = Messages(TRAINED, START, np.arange(4), np.ones(4), np.ones(4, bool))
    context = Context(0, 1, ATTACKERS, ~ATTACKERS, MODEL, axis)
    return attack.apply(jax.random.key(seed), None, messages, context)[0].models


def forged(name, seed=0, **options):
    sent = jax.device_get(_corrupt(ATTACKS[name](**options), seed))
    assert_close(row(sent, slice(3)), row(TRAINED, slice(3)), 0)
    return row(sent, 3)


def test_noise():
    own = flat(OWN["params"])
    relative = flat(forged("noise")["params"]) / own - 1
    absolute = flat(forged("noise", additive=True, scale=0.1)["params"]) - own
    assert (relative.mean(), relative.std()) == pytest.approx((0, 1.205), abs=0.07)
    assert absolute.std() == pytest.approx(0.1, rel=0.05)


def test_sign_flip_keeps_variances_positive_unless_asked():
    sent = forged("sign_flip", scale=2.0)
    assert_close(sent["params"], -2 * flat(OWN["params"]), 0)
    assert (sent["batch_stats"]["BatchNorm_0"]["var"] > 0).all()
    assert_close(forged("sign_flip", negative_variance=True), -flat(OWN), 0)


def test_random_is_a_fresh_initialisation_each_time():
    first, second = (forged("random", seed)["params"]["Dense_0"] for seed in (0, 1))
    assert first["kernel"].std() == pytest.approx(256**-0.5, rel=0.1)
    assert not first["bias"].any()
    assert (first["kernel"] != second["kernel"]).all()


def test_dynamic_draws_all_three():
    def kind(seed):
        bias = forged("dynamic", seed)["params"]["Dense_0"]["bias"]
        return not bias.any(), (bias == -OWN["params"]["Dense_0"]["bias"]).all()

    assert set(map(kind, range(20))) == {(True, False), (False, True), (False, False)}


def test_head_changes_only_the_final_layer():
    head = jax.tree.map(lambda leaf: -5 * leaf, OWN["params"]["Dense_0"])
    assert_close(forged("head")["params"], OWN["params"] | {"Dense_0": head}, 0)


def test_class_drop_changes_one_bias():
    sent = forged("class_drop", target=4)
    assert sent["params"]["Dense_0"]["bias"][4] == -1e4
    assert np.sum(flat(sent) != flat(OWN)) == 1


def test_ipm():
    start = np.mean([flat(row(START, k)["params"]) for k in range(3)], axis=0)
    assert_close(forged("ipm")["params"], start - 2 * (HONEST.mean(0) - start), 1e-6)


def test_alie():
    assert_close(forged("alie")["params"], HONEST.mean(0) - HONEST.std(0), 1e-6)


def test_label_flip_sends_a_model_trained_on_flipped_labels_and_keeps_an_honest_one():
    toy = Toy("dfedavg", {"attack.name": "label_flip", "attack.clients": [0]})
    start, (x, y) = toy.models(0)[0], toy.train[0]
    honest, poisoned = [toy.sgd(start, k) for k in range(5)], start
    for _ in range(plain.EPOCHS):
        poisoned = poisoned - plain.LR * plain.gradient(poisoned, x, 2 - y)
    assert_close(toy.models(1)[0], np.mean(honest, axis=0), 1e-5)
    assert_close(toy.models(1)[1], np.mean([poisoned, *honest[1:]], axis=0), 1e-5)


@pytest.mark.parametrize(
    ("name", "key"), [("backdoor", "attack_success"), ("class_drop", "target_recall")]
)
@pytest.mark.filterwarnings("ignore:Nobody attacks")
def test_targeted_attacks_report_their_effect(name, key):
    settings = {"method.name": "fedavg", "attack.name": name, "train.lr": 0.01, "train.epochs": 4}
    clean, attacked = (run_tiny(settings | {"attack.clients": n}).summary[key] for n in (0, 4))
    assert attacked > clean + 0.5 if name == "backdoor" else attacked == 0 < clean


@pytest.mark.parametrize("name", METHODS)
def test_every_pair_of_method_and_attack_is_built_or_refused_with_the_reason(name):
    for attack in ATTACKS.keys() - {"none"}:
        config = TINY | {"method.name": name, "attack.name": attack, "attack.clients": 1}
        if name == "ntk_fl" and attack not in ("label_flip", "backdoor"):
            with pytest.raises(InputError, match="has no meaning"):
                build(config, data=small_images())
        else:
            assert build(config, data=small_images())[1].attackers.sum() == 1


@pytest.mark.parametrize("name", ["balance", "scaffold", "ntk_dfl"])
def test_every_attack_traces_in_each_kind_of_round(name):
    key = jax.random.key(0)
    for attack in ATTACKS.keys() - {"none"}:
        config = TINY | {"method.name": name, "attack.name": attack, "attack.clients": 1}
        method, federation = build(config, data=small_images())
        state = jax.eval_shape(method.init, key, federation)
        after, _ = jax.eval_shape(method.step, key, state, federation)
        assert jax.tree.structure(after) == jax.tree.structure(state)
