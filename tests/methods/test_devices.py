"""The same round on more devices, on the accelerator path, and under a user's transformations."""

import re

import jax
import numpy as np
import pytest

from lightyear_jax import build
from lightyear_jax.methods import ServerRule
from lightyear_jax.runs.placing.compiled import Programs
from tests.helpers import TINY, NormalisedCNN, assert_close, flat, run_tiny, slow, small_images
from tests.programs import KEY, working_bytes

HOST_CALL, CPU_REWRITE = r"custom_call @\w*callback|infeed|outfeed", "inlineable"
SGD = {"train.optimizer": "sgd", "train.lr": 0.05}
UNEQUAL = {"data.partition": "dirichlet", "data.samples_per_client": None}
GUARDED = {"method.name": "lightyear_guarded", "attack.name": "dynamic", "attack.clients": 2}


@pytest.mark.end_to_end
@pytest.mark.usefixtures("ring")
@pytest.mark.parametrize(
    "compute",
    [{"compute.devices": 4}, *slow({"compute.path": "accelerator"})],
    ids=str,
)
def test_a_peer_round_with_dropout_batch_norm_and_attackers(compute):
    one = run_tiny(SGD | UNEQUAL | GUARDED, model=NormalisedCNN)
    other = run_tiny(SGD | UNEQUAL | GUARDED | compute, model=NormalisedCNN)
    assert_close(other.models, one.models, 1e-4)
    assert other.summary["per_client"] == pytest.approx(one.summary["per_client"], abs=0.02)


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    "settings",
    [
        SGD | {"method.name": "fedvg", "method.clients_per_round": 3, "compute.chunk": 2},
        {"method.name": "ntk_dfl", "topology.name": "line", "method.batches": 4}
        | {
            "method.steps": [100],
            "method.tolerance": 1e-5,
        },  # a near tie of two t may go either way
    ],
    ids=["fedvg", "ntk_dfl"],
)
def test_the_accelerator_path_matches(settings):
    vmapped = run_tiny(settings | {"compute.path": "accelerator"})
    assert_close(vmapped.models, run_tiny(settings).models, 1e-3)


def test_a_memory_budget_sets_the_chunk():
    def chunk(memory):
        settings = {"compute.path": "accelerator", "compute.memory": memory, "model.hidden": 4096}
        return build(TINY | settings, data=small_images())[1].axis.chunk

    assert chunk(None) == 5
    assert 1 < chunk(0.1) < 5


def lowered(method, federation, platform):
    state = jax.eval_shape(method.init, KEY, federation)
    traced = jax.jit(method.step).trace(KEY, state, federation)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def small_cnn_round(name, path):
    settings = {"compute.path": path, "compute.devices": 2, "model.hidden": None}
    return build(TINY | settings, data=small_images(), model=NormalisedCNN, method=name)


@pytest.mark.parametrize("name", ["lightyear_guarded", "fedvg", "ntk_dfl"])
def test_a_round_lowers_for_gpus_and_tpus_without_host_calls_or_cpu_rewrites(name):
    built = small_cnn_round(name, "accelerator")
    for platform in ("cuda", "tpu"):
        text = lowered(*built, platform)
        assert "stablehlo.convolution" in text
        assert not re.search(f"{HOST_CALL}|{CPU_REWRITE}", text)


def test_those_patterns_can_match():
    class Printing(ServerRule):
        def weigh(self, cohort):
            jax.debug.print("{}", cohort.sizes)
            return cohort.by_size(cohort.finite)

    text = lowered(*small_cnn_round(Printing, "cpu"), "cpu")
    assert re.search(HOST_CALL, text)
    assert re.search(CPU_REWRITE, text)


@pytest.mark.usefixtures("ring")
def test_more_devices_hold_less_and_never_gather_the_models():
    def compiled(devices):
        graph = {"topology.name": "regular", "data.clients": 64, "data.samples_per_client": 15}
        settings = {"model.hidden": 1024, "compute.devices": devices}
        programs = Programs(*build(TINY | graph | settings, data=small_images()), seed=0)
        return programs.compiled_step(programs.init())

    two, eight = compiled(2), compiled(8)
    held = [
        one.memory_analysis().argument_size_in_bytes + working_bytes(one) for one in (two, eight)
    ]
    assert held[1] <= 0.4 * held[0]
    assert "collective-permute" in eight.as_text()
    assert not re.search(r"\[64,49,1024\]", eight.as_text())


def test_a_server_round_gathers_no_models_when_the_clients_do_not_divide():
    settings = {"data.clients": 62, "data.samples_per_client": 15, "compute.devices": 8}
    programs = Programs(
        *build(TINY | settings | {"method.name": "scaffold"}, data=small_images()), 0
    )
    text = programs.compiled_step(programs.init()).as_text()
    assert "[8,49,16]" in text
    assert not re.search(r"\[6\d,49,16\]", text)


def test_a_server_rounds_work_follows_the_cohort():
    def flops(clients):
        settings = {"data.clients": clients, "data.samples_per_client": 10}
        config = TINY | settings | {"method.name": "fedavg", "method.clients_per_round": 4}
        programs = Programs(*build(config, data=small_images()), seed=0)
        return programs.compiled_step(programs.init()).cost_analysis()["flops"]

    assert flops(100) < 1.2 * flops(10)


def test_other_clients_sizes_do_not_change_a_clients_training(tmp_path):
    def first_model(other):
        path = tmp_path / f"{other}.json"
        path.write_text(str([list(range(45)), list(range(100, 100 + other))]))
        settings = {"data.partition": path, "data.mean": 0.3, "data.std": 0.3}
        models = run_tiny(
            SGD | settings | {"method.name": "local"}, model=NormalisedCNN, data=small_images()
        ).models
        return flat(jax.tree.map(lambda leaf: leaf[0], models))

    np.testing.assert_allclose(first_model(20), first_model(300), atol=1e-6)
