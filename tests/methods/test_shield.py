"""`lightyear_shielded`, and the projection that it is made of."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from flax import nnx
from scipy.special import log_softmax

from lightyear_jax import InputError, build, run
from lightyear_jax.compute.samples import Samples
from lightyear_jax.kernels import seen_directions
from lightyear_jax.models import catalogue
from lightyear_jax.models.adapter import LinenModel
from tests.helpers import (
    TINY,
    NormalisedCNN,
    assert_close,
    flat,
    read_lines,
    run_tiny,
    small_images,
)
from tests.methods import toy as plain
from tests.methods.test_guard import UNCHECKED
from tests.methods.toy import CLIENTS, KEY, ROUNDS, Toy
from tests.programs import named

SHIELD = {"method.name": "lightyear_shielded"}


def by_eigenvectors(inputs, step, strength):
    values, vectors = np.linalg.eigh(inputs.T @ inputs / len(inputs))
    return vectors * (values / (values + strength * values.mean())) @ vectors.T @ step


@pytest.mark.parametrize("shape", [(5, 30), (30, 5)])
def test_the_filter_is_its_formula_and_is_solved_in_the_smaller_side(shape):
    rng = np.random.default_rng(0)
    inputs, step = rng.normal(1, size=shape), rng.normal(size=(shape[1], 3))
    arguments = (np.pad(inputs, [(0, 2), (0, 0)]).astype("f4"), 3.0)
    found = seen_directions.seen(seen_directions.filter_of(*arguments), step.astype("f4"))
    assert_close(found, by_eigenvectors(inputs, step, 3), 1e-5)
    solves = named(jax.make_jaxpr(seen_directions.filter_of)(*arguments).jaxpr, "cholesky")
    [(side, _)] = {solve.invars[0].aval.shape for solve, _ in solves}
    assert side <= 7


def test_without_inputs_nothing_is_seen():
    blind = seen_directions.filter_of(jnp.zeros((4, 6)), 1.0)
    assert not seen_directions.seen(blind, jnp.ones((6, 2))).any()


class Varied(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(4, (3, 2), strides=(1, 2), kernel_dilation=(2, 1))(x))
        x = nn.LayerNorm()(nn.Conv(4, (3, 3), feature_group_count=4, name="depthwise")(x))
        x = nn.DenseGeneral((2, 3), axis=(-3, -2, -1))(x).reshape(len(x), -1)
        return x @ self.param("transposed", nn.initializers.normal(1), (3, 6)).T


class Modern(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.conv = nnx.Conv(2, 3, (2, 2), use_bias=False, rngs=rngs)
        self.head = nnx.Linear(3, num_classes, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.conv(x)).mean((1, 2)))


IMAGES = np.random.default_rng(0).normal(size=(3, 5, 6, 2)).astype("f4")


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_a_faint_filter_keeps_all_that_the_images_can_show_and_drops_the_rest(kind):
    model = LinenModel(Varied(), (5, 6, 2))
    if kind == "nnx":
        model = catalogue.create(Modern, {}, 3, (5, 6, 2), None)
    samples = Samples(IMAGES, np.zeros(3, int), jnp.array(2), jnp.zeros(2), jnp.ones(2))

    @jax.jit
    def effects():
        variables, other = (model.init(jax.random.key(seed)) for seed in (0, 1))
        step = jax.tree.map(lambda leaf: leaf + 0.1, other["params"])
        directions = seen_directions.SeenDirections(model, positions=1000)
        seen = directions.of_step(directions.filters(KEY, variables, samples, 1e-4), step)
        linear = jax.tree.map(lambda whole, part: whole * part.any(), step, seen)

        def logits(params):
            return model.forward(variables | {"params": params}, IMAGES, None)[0]

        return seen, *(jax.jvp(logits, [variables["params"]], [one])[1] for one in (seen, linear))

    seen, found, wanted = effects()
    assert_close(found[:2], wanted[:2], 5e-3)
    assert np.abs(found[2] - wanted[2]).max() > 0.01, "the third image is padding"
    still = {name for name, layer in seen.items() if not flat(layer).any()}
    assert still == ({"depthwise", "LayerNorm_0"} if kind == "linen" else set())


def test_a_round_is_the_guard_then_the_filter_then_the_test():
    settings = {"attack.name": "label_flip", "attack.clients": [1], "method.tau": 0.0} | UNCHECKED
    toy, verdicts = Toy("lightyear_shielded", settings | {"method.margin": 0.05}), set()
    guard = Toy("lightyear_guarded", settings | {"method.gamma": 1.0})
    for t in range(ROUNDS):
        guard.states[t] = toy.states[t]
        mixed = plain.rows(guard.stepped(t, guard.federation).per_client["model"])
        for i in range(CLIENTS):
            own, x = toy.sgd(toy.models(t)[i], i), toy.train[i][0]
            steps, parts = plain.tensors(mixed[i] - own), []
            for inputs, bias, kernel in [(x, *steps[:2]), (plain.features(own, x), *steps[2:])]:
                ones = np.pad(inputs, [(0, 0), (1, 0)], constant_values=1)
                parts.append(by_eigenvectors(ones, np.vstack([bias, kernel]), 6))
            moved, (x, y) = own + flat(parts), toy.validation[i]
            before, after = (
                -log_softmax(plain.logits(theta, x), 1)[np.arange(len(y)), y]
                for theta in (own, moved)
            )
            test = scipy.stats.ttest_1samp(after - before, 0.05 * before.mean(), alternative="less")
            moves = test.pvalue < 0.025 and not np.allclose(moved, own, atol=1e-6)
            assert_close(toy.models(t + 1)[i], moved if moves else own, 1e-5)
            assert toy.infos[t]["accepted"][i].any() == moves
            verdicts.add(moves)
    assert verdicts == {True, False}


def test_batch_norm_stays_the_clients_own():
    settings = {"rounds": 1, "method.margin": 9.0, "method.tau": 0.0, "train.lr": 0.01}
    shielded, alone = (
        run_tiny(one, model=NormalisedCNN).models
        for one in (settings | SHIELD, {"rounds": 1, "train.lr": 0.01, "method.name": "local"})
    )
    for own in (lambda m: m["batch_stats"], lambda m: m["params"]["BatchNorm_0"]):
        assert_close(own(shielded), own(alone), 1e-5)
    assert not np.allclose(*(flat(m["params"]["Conv_0"]) for m in (shielded, alone)), atol=1e-4)


def test_a_model_without_a_layer_to_share_is_refused():
    class Scales(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.LayerNorm()(x.reshape(len(x), -1)[:, :10])

    settings = {key: value for key, value in TINY.items() if key != "model.hidden"}
    with pytest.raises(InputError, match="Use lightyear_guarded"):
        build(settings | SHIELD, data=small_images(), model=Scales())


@pytest.mark.end_to_end
def test_it_stops_a_backdoor_that_passes_the_guard():
    settings = {"data.clients": 6, "data.partition": "iid", "model.hidden": 32, "train.lr": 0.003}
    settings |= {"attack": {"name": "backdoor", "clients": 5, "persistent": True}}
    settings["attack"] |= {"trigger": "blend", "opacity": 0.2}
    settings |= {"data.samples_per_client": 600, "eval.every": 12, "compute.devices": 1}
    guarded, shielded = (
        run(settings | {"method.name": f"lightyear_{name}"}).summary["attack_success"]
        for name in ("guarded", "shielded")
    )
    assert shielded < 0.15 < 0.5 < guarded


@pytest.mark.slow
def test_a_dozen_validation_images_let_no_sign_flipped_model_in(real_data, tmp_path):
    data = {"source": real_data / "pneumonia.npz", "clients": 4, "partition": "iid"}
    data |= {"samples_per_client": 160, "split": [60, 12, 88]}
    settings = {"data": data, "attack": {"name": "sign_flip", "clients": [0, 1]}}
    settings |= {"model.hidden": 32, "compute.devices": 1, "checkpoint.keep": 0, "eval.every": 12}

    def admitted(name, seed, more=()):
        out = tmp_path / f"{name}{seed}{len(more)}"
        run(settings | {"method.name": name, "seed": seed} | dict(more), out)
        lines = read_lines(out / "diagnostics.jsonl")
        return sum(j < 2 for line in lines for senders in line["accepted"][2:] for j in senders)

    assert sum(admitted("lightyear_guarded", seed, UNCHECKED) for seed in range(3)) > 0
    assert sum(admitted("lightyear_shielded", seed) for seed in range(3)) == 0
