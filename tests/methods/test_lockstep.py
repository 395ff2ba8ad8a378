"""The accelerator path: the shape of its program, and that it gives what the CPU path gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightyear_jax import InputError, build
from lightyear_jax.compute.groups import Profile
from lightyear_jax.links import exchange
from lightyear_jax.methods.catalogue import METHODS
from lightyear_jax.runs.evaluating import evaluation
from tests.helpers import TINY, NormalisedCNN, assert_close, run_tiny, slow, slow_but, small_images
from tests.programs import KEY, equations, multiplications, named, traced

LOCKSTEP = {"compute.path": "accelerator"}
SGD = {"train.optimizer": "sgd", "train.lr": 0.05, "train.batch_size": 8}
SKEWED = {"data.partition": "dirichlet", "data.samples_per_client": None, "data.alpha": 0.1}
POISONED = {"attack.name": "label_flip", "attack.clients": 2}
SAMPLED = {"method.clients_per_round": 4}
RING = {"topology.name": "ring"}


def built(settings, **objects):
    base = {key: value for key, value in TINY.items() if key.split(".")[0] not in objects}
    return build(base | LOCKSTEP | settings, data=small_images(), **objects)


def products(jaxpr, primitives=("dot_general", "multilinear")):
    """The precisions and types that they have."""

    def of(eqn):
        params = dict(eqn.params["form"].params) if "form" in eqn.params else eqn.params
        return params["precision"] and params["precision"][0].name, eqn.invars[0].aval.dtype.name

    return {of(eqn) for name in primitives for eqn, _ in named(jaxpr, name)}


def on_the_bundled_images(settings):
    base = {"data.clients": 50, "compute.devices": 1, "train.batch_size": 8}
    return traced(*build(base | LOCKSTEP | settings))


QUICK = ["dfedavg", "lightyear_guarded", "afa", "fedvg"]


@pytest.mark.parametrize("devices", [2, *slow(1, 5)])
@pytest.mark.parametrize("name", slow_but(QUICK, sorted(METHODS.keys() - {"ntk_dfl", "ntk_fl"})))
def test_no_loop_has_a_length_that_is_data(name, devices):
    settings = SKEWED | POISONED | {"method.name": name, "compute.devices": devices}
    if name in ("krum", "multi_krum", "bulyan"):  # five clients are too few for two attackers
        settings["method.f"] = 0
    jaxpr = traced(*built(settings, model=NormalisedCNN))
    assert named(jaxpr, "multilinear")
    decisions = named(jaxpr, "while") + named(jaxpr, "regularized_incomplete_beta")
    # The compiler settles a choice of platform, and that `finetune` is due in every round.
    # A cohort that is a sample skips the groups of sizes that it lacks.
    assert not decisions + named(jaxpr, "cond") * (
        name not in ("fed3r", "finetune", "lightyear_shielded", "fedbuff", "fedasync")
    )


def test_a_sampled_cohort_has_no_such_loop_either():
    jaxpr = on_the_bundled_images({"method.name": "fedvg", "data.alpha": 0.1} | SAMPLED)
    assert not named(jaxpr, "while")
    assert sum(trips for _, trips in named(jaxpr, "cond")) <= 32


@pytest.mark.parametrize("name", ["dfedavg", "lightyear", "fedavg", "fedvg"])
def test_a_skewed_split_costs_little_more_than_an_even_one(name):
    skewed, even = (
        multiplications(on_the_bundled_images({"method.name": name} | partition))
        for partition in ({"data.alpha": 0.1}, {"data.partition": "iid"})
    )
    assert even <= skewed <= 1.5 * even


def test_only_attackers_train_twice():
    plain = {"method.name": "fedavg", "data.partition": "iid"}
    clean, attacked = (
        multiplications(on_the_bundled_images(plain | attack)) for attack in ({}, POISONED)
    )
    assert attacked / clean == pytest.approx(52 / 50, abs=0.002)


@pytest.mark.parametrize(("clients", "is_product"), [(50, True), (200, False)])
def test_mixing_is_a_product_or_on_a_large_sparse_graph_a_gather(clients, is_product):
    settings = {"method.name": "dfedavg", "data.clients": clients, "data.partition": "iid"}
    products = named(on_the_bundled_images(settings | RING), "dot_general")
    shapes = {eqn.invars[0].aval.shape for eqn, _ in products}
    assert ((clients, clients) in shapes) == is_product


@pytest.mark.parametrize("loss", ["cross_entropy", "squared"])
def test_the_solver_has_one_loop_that_data_ends(loss):
    jaxpr = traced(
        *built({"method.name": "ntk_dfl", "method.loss": loss, "method.solver": "chebyshev"})
    )
    assert [trips for _, trips in named(jaxpr, "while")] == [1]
    assert not named(jaxpr, "cond")


@pytest.mark.parametrize("name", ["lightyear", "ntk_dfl"])
def test_kernels_follow_the_path(name):
    def is_rewritten(path):
        jaxpr = traced(*built({"method.name": name, "compute.path": path}, model=NormalisedCNN))
        return not any("Stock" in str(eqn.params) for eqn, _ in named(jaxpr, "multilinear"))

    assert is_rewritten("cpu")
    assert not is_rewritten("accelerator")


@pytest.mark.usefixtures("users_precision")
@pytest.mark.parametrize(
    ("matmul", "wanted"), [("auto", None), ("tf32", "HIGH"), ("full", "HIGHEST")]
)
def test_matmul_sets_the_precision_of_the_models_products(matmul, wanted):
    jaxpr = traced(*built({"method.name": "local", "compute.matmul": matmul}, model=NormalisedCNN))
    assert {precision for precision, _ in products(jaxpr)} == {wanted}


@pytest.mark.usefixtures("users_precision")
@pytest.mark.parametrize("name", ["lightyear_guarded", "fedvg"])
def test_scoring_follows_matmul_too(name):
    def convolutions(matmul):
        jaxpr = traced(*built({"method.name": name, "compute.matmul": matmul}, model=NormalisedCNN))
        return products(jaxpr, ["multilinear"])

    assert convolutions("auto") == {(None, "float32")}
    assert convolutions("bfloat16") == {("DEFAULT", "bfloat16")}


def test_chunk_sets_the_vmapped_width():
    def widths(chunk):
        jaxpr = traced(*built({"method.name": "local", "data.clients": 6, "compute.chunk": chunk}))
        return {eqn.outvars[0].aval.shape[0] for eqn, _ in named(jaxpr, "dot_general")}

    assert [widths(chunk) for chunk in (None, 3, 1000)] == [{6}, {3}, {6}]
    with pytest.raises(InputError, match=r"Lower compute\.chunk"):
        built({"compute.chunk": 5, "compute.memory": 0.0001})


@pytest.mark.parametrize(("partition", "is_data"), [(SKEWED, True), ({}, False)])
def test_clients_that_take_turns_share_one_loop(partition, is_data):
    settings = SGD | SAMPLED | {"method.name": "fedavg", "compute.chunk": 1}
    jaxpr = traced(*built(settings | partition, model=NormalisedCNN))
    assert len(named(jaxpr, "multilinear")) == 2  # forward, and the filters' gradient
    assert bool(named(jaxpr, "while")) == is_data


def test_evaluation_takes_the_room_that_training_leaves():
    def trips(batch_size):
        settings = {"model.name": "cnn", "model.hidden": 8, "train.batch_size": batch_size}
        method, federation = build({"compute.devices": 1} | settings | LOCKSTEP)
        state = jax.eval_shape(method.init, KEY, federation)
        scores = jax.make_jaxpr(evaluation._scores, static_argnums=(0, 1))
        jaxpr = scores(("accuracy",), False, method, state, federation).jaxpr
        assert not named(jaxpr, "while")
        return max(trips for _, trips in equations(jaxpr))

    assert trips(256) == 1
    assert trips(4) > 1


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    "settings",
    [
        *slow({"method.name": "lightyear", "attack.name": "nan", "attack.clients": 2}),
        {"method.name": "balance", "compute.devices": 2, "compute.chunk": 2, **RING, **POISONED},
        *slow({"method.name": "lightyear", "compute.devices": 3, "method.score": "calibration"}),
        {"method.name": "scaffold", "compute.devices": 2, **SAMPLED, **POISONED},
        {"method.name": "lightyear", "compute.chunk": 1, **POISONED},
        *slow({"method.name": "fedvg", "compute.chunk": 1, **SAMPLED, **POISONED}),
        *slow({"method.name": "fedvg", "attack.name": "backdoor", "attack.clients": 0}),
        {"method.name": "afa", "attack.name": "sign_flip", "attack.clients": 2},
        *slow({"method.name": "lightyear_guarded", "compute.devices": 7, **POISONED}),
        *slow({"method.name": "dpsgd", "compute.deterministic": True}),
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_groups_of_unequal_clients_give_the_cpu_paths_result(settings):
    settings = SGD | SKEWED | settings | {"data.clients": 7, "rounds": 2}
    plain = {key: value for key, value in settings.items() if not key.startswith("compute")}
    found, wanted = run_tiny(settings | LOCKSTEP), run_tiny(plain)
    assert_close(found.models, wanted.models, 1e-4)
    for key in wanted.summary.keys() & {"per_client", "global", "attack_success"}:
        assert found.summary[key] == pytest.approx(wanted.summary[key], abs=0.004)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("rows_a_gather", [0, 1000], ids=["gathers", "product"])
def test_mixing_ignores_broken_models_of_weight_zero(monkeypatch, devices, rows_a_gather):
    monkeypatch.setattr(exchange, "_GATHER_OVER_PRODUCT", rows_a_gather)
    axis = built({"compute.devices": devices})[1].axis
    rng = np.random.default_rng(0)
    sent, base = rng.normal(size=(2, 6, 4)).astype(np.float32)
    sent[3] = np.nan
    neighbours = (np.arange(6)[:, None] + [1, 3, 4]) % 6
    weights, mask = rng.uniform(size=(6, 3)), np.ones((6, 3), bool)
    weights[0, 1], mask[2, 0] = 0, False  # only client 5 takes the broken model

    def mix(sent, base):
        return exchange.Exchange.on(axis, sent, jnp.array(neighbours), mask).mix(base, weights)

    terms = weights[..., None] * (sent[neighbours] - base[:, None])
    wanted = base + np.where((mask & (weights > 0))[..., None], terms, 0).sum(1)
    assert np.isnan(wanted).any(1).tolist() == [False] * 5 + [True]
    np.testing.assert_allclose(jax.jit(mix)(sent, base), wanted, atol=1e-5)


@settings(max_examples=12)
@given(st.lists(st.integers(1, 400), min_size=2, max_size=150), st.integers(1, 9), st.booleans())
def test_every_client_is_worked_on_in_a_group_that_holds_it(sizes, chunk, is_cohort):
    profile = Profile.of(np.array(sizes), 1, 4, 400)
    sizes = jnp.array(sizes[:: 1 + is_cohort])
    work = jax.jit(lambda: profile.map(lambda room, n: (room, n), sizes, [sizes], chunk, is_cohort))
    capacities, seen = work()
    assert (seen == sizes).all()
    assert (capacities >= sizes).all()


def test_attackers_that_the_profile_does_not_know_are_not_silently_left_out():
    method, federation = built(POISONED | {"method.name": "fedavg"})
    more = federation.replace(attackers=jnp.arange(5) > 0)
    state, _ = jax.jit(method.step)(KEY, method.init(KEY, more), more)
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(method.global_model(state)))
