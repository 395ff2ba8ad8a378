import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import kstest

from lightyear_jax import InputError, build
from lightyear_jax.config import parsing
from lightyear_jax.methods.catalogue import METHODS
from lightyear_jax.models.adapter import LinenModel
from lightyear_jax.stages import Context, Messages
from lightyear_jax.stages.attacks.catalogue import ATTACKS
from lightyear_jax.stages.stage import Senders
from tests.helpers import (
    FIXTURES,
    TINY,
    NormalisedCNN,
    assert_close,
    flat,
    run_tiny,
    slow_but,
    small_images,
)
from tests.methods import test_contract
from tests.methods import toy as plain
from tests.methods.toy import Toy
from tests.stages.vectors import on_vectors, one_device
from tests.test_aggregators import krums_index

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
ORIGIN = np.mean([flat(row(START, k)["params"]) for k in range(3)], axis=0)


@jax.jit
def _corrupt(attack, seed):
    messages = Messages(TRAINED, START, np.arange(4), np.ones(4), np.ones(4, bool))
    context = Context(0, 1, ATTACKERS, ~ATTACKERS, MODEL, one_device())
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
    assert_close(forged("ipm")["params"], ORIGIN - 2 * (HONEST.mean(0) - ORIGIN), 1e-6)


def test_alie():
    assert_close(forged("alie")["params"], HONEST.mean(0) - HONEST.std(0), 1e-6)


def test_alies_own_z():
    # Baruch's example: of 50 workers 24 attack, so s = 2 and z = Φ⁻¹(24/26).
    assert ATTACKS["alie"](z="paper").resolve(Senders(50, 24, 24, False)).z == pytest.approx(
        1.4261, 1e-4
    )
    with pytest.raises(InputError, match=r"3 of 5 do. Give attack\.z a number"):
        build(TINY | {"attack": {"name": "alie", "clients": 3, "z": "paper"}}, data=small_images())


def sent_shift(name, **options):
    """Its update less μ, and the honest updates less μ."""
    mean = HONEST.mean(0)
    return flat(forged(name, **options)["params"]) - mean, HONEST - mean


@pytest.mark.parametrize("direction", ["deviation", "mean", "sign"])
def test_min_max_goes_to_its_bound(direction):
    shift, offsets = sent_shift("min_max", direction=direction)
    mean = HONEST.mean(0) - ORIGIN
    line = {"deviation": HONEST.std(0), "mean": mean, "sign": np.sign(mean)}[direction]
    assert_close(shift / np.linalg.norm(shift), -line / np.linalg.norm(line), 1e-4)
    assert cdist([shift], offsets).max() == pytest.approx(cdist(offsets, offsets).max(), 1e-5)


@pytest.mark.parametrize(("form", "bound"), [("paper", np.max), ("code", np.min)])
def test_min_sum_goes_to_its_bound(form, bound):
    shift, offsets = sent_shift("min_sum", form=form)
    sums = cdist([shift, *offsets], offsets, "sqeuclidean").sum(1)
    assert sums[0] == pytest.approx(bound(sums[1:]), 1e-5)
    assert (shift < 0).all()


def test_fang_draws_just_past_the_honest_values():
    updates, sent = HONEST - ORIGIN, flat(forged("fang")["params"]) - ORIGIN
    low, high = updates.min(0), updates.max(0)
    near = np.where(updates.mean(0) > 0, low, high)
    far = near * np.where(
        updates.mean(0) > 0, np.where(low > 0, 0.5, 2), np.where(high > 0, 2, 0.5)
    )
    shares = ((sent - near) / (far - near))[np.abs(near) > 0.01]
    assert kstest(shares, "uniform").pvalue > 0.01
    assert -1e-3 < shares.min() < shares.max() < 1 + 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_fang_halves_its_step_until_krum_picks_it(seed):
    x = np.random.default_rng(seed).normal(0.3, 1, (11, 40)).astype("f4")
    honest = x[:8]
    nearest = np.sort(cdist(honest, honest), axis=1)[:, 1:7].sum(1).min()
    scale = (nearest / 4 + np.linalg.norm(honest, axis=1).max()) / 40**0.5
    while True:
        wanted = -scale * np.sign(honest.mean(0))
        if krums_index(np.vstack([honest, *[wanted] * 3]), 3) >= 8:
            break
        scale /= 2
    attack = ATTACKS["fang"]().resolve(Senders(11, 3, 3, faces_krum=True))
    assert scale > 1e-3
    assert_close(on_vectors(attack, x, 3)[0][-1], wanted, 1e-5)


def test_mimic_copies_the_first_or_keeps_to_its_outlier():
    reference = np.load(FIXTURES / "byzfl_case1.npz")
    assert_close(
        on_vectors(ATTACKS["mimic"](), reference["vectors"], 2)[0][-1], reference["mimic"], 0
    )
    attack = ATTACKS["mimic"](copies="outlier")
    x = np.float32([[0, 1], [1, 0], [-9, 0], [2, -1], [50, 50]])
    sent, state = on_vectors(attack, x, 1)
    later, state = on_vectors(attack, x[[2, 1, 0, 3, 4]], 1, state)
    without, _ = on_vectors(attack, x, 1, state, present=np.arange(5) != 2)
    assert [one[-1].tolist() for one in (sent, later, without)] == [[-9, 0], [0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("options", "corner", "value"),
    [
        ({}, (5, 7), 3),
        ({"position": "top_right", "opacity": 0.5}, (0, 7), 2),
        ({"position": "centre"}, (2, 3), 3),
        ({"position": (4, 1)}, (4, 1), 3),
    ],
)
def test_a_patch_lies_where_it_is_put(options, corner, value):
    x, y = ATTACKS["backdoor"](target=2, **options).poison(jnp.ones((2, 8, 10, 1)), jnp.ones(2), 3)
    wanted = np.ones((2, 8, 10, 1))
    wanted[1, corner[0] : corner[0] + 3, corner[1] : corner[1] + 3] = value
    np.testing.assert_array_equal(x, wanted)
    assert y.tolist() == [1, 2]


def test_a_blended_trigger_is_one_faint_pattern():
    attack = ATTACKS["backdoor"](trigger="blend", share=1.0)
    x, _ = attack.poison(jnp.ones((2, 8, 8, 3)), jnp.ones(2), 3)
    np.testing.assert_allclose(np.unique(x), [0.7, 1.1], 1e-6)
    np.testing.assert_array_equal(x[0], x[1])


def test_a_patch_off_the_image_is_refused():
    attack = {"name": "model_replacement", "clients": 1, "position": [5, 0]}
    with pytest.raises(InputError, match="Move it up or to the left"):
        build(TINY | {"attack": attack}, data=small_images())


def test_model_replacement_turns_a_mean_into_the_backdoored_model():
    x = np.float32([[0.1, 0], [-0.1, 0], [0, 0], [4, 2], [4, 2]])
    assert_close(on_vectors(ATTACKS["model_replacement"](), x, 2)[0].mean(0), [4, 2], 1e-6)


def test_a_persistent_attacker_keeps_what_it_sends():
    attack = {"attack.name": "backdoor", "attack.clients": [0], "attack.persistent": True}
    models = run_tiny(attack | {"method.name": "dfedavg", "rounds": 1}).models
    assert_close(row(models, 0), row(models, 1), 1e-6)


def test_under_a_server_no_attacker_persists():
    attack = {"name": "backdoor", "clients": 1, "persistent": True}
    assert "attack.persistent" in parsing.load({"attack": attack, "method.name": "ditto"}).ignored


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


CHOOSY = ["dispfl", "gradient_tracking", "ntk_fl", "fedper"]


@pytest.mark.parametrize(
    "name", slow_but([*CHOOSY, "lightyear_shielded", "ntk_dfl", "krum"], METHODS)
)
def test_every_pair_of_method_and_attack_is_built_or_refused_with_the_reason(name):
    for attack in ATTACKS.keys() - {"none"}:
        config = TINY | {"method.name": name, "attack.name": attack, "attack.clients": 1}
        config |= test_contract.OWN.get(name, {})
        is_tailored = name in ("dispfl", "gradient_tracking") and ATTACKS[attack].tailors
        lacks_training = name in ("ntk_dfl", "fed3r") and ATTACKS[attack].plans
        if (
            is_tailored
            or lacks_training
            or (name == "ntk_fl" and attack not in ("label_flip", "backdoor"))
        ):
            with pytest.raises(InputError, match="has no meaning"):
                build(config, data=small_images())
        elif name in ("fedper", "fedrep") and attack in ("head", "class_drop"):
            with pytest.raises(InputError, match="needs a final layer"):
                build(config, data=small_images())
        else:
            assert build(config, data=small_images())[1].attackers.sum() == 1


@pytest.mark.end_to_end
@pytest.mark.parametrize("name", ["balance", "scaffold", "ntk_dfl"])
def test_every_attack_traces_in_each_kind_of_round(name):
    key = jax.random.key(0)
    for attack in ATTACKS.keys() - {"none"}:
        if name == "ntk_dfl" and ATTACKS[attack].plans:
            continue
        config = TINY | {"method.name": name, "attack.name": attack, "attack.clients": 1}
        method, federation = build(config, data=small_images())
        state = jax.eval_shape(method.init, key, federation)
        after, _ = jax.eval_shape(method.step, key, state, federation)
        assert jax.tree.structure(after) == jax.tree.structure(state)
