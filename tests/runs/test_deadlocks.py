"""Rounds end when each of XLA's threads has a device to serve, and a deadlock is no silence."""

import json
import re

import jax
import pytest

from lightyear_jax import build
from lightyear_jax.methods.catalogue import METHODS
from tests.helpers import TINY, finish, small_images, start_python
from tests.programs import KEY

SQUARED = {"method.loss": "squared", "data.samples_per_client": 30}
SOLVERS = [
    SQUARED | {"method.name": name, "method.solver": solver}
    for name in ("ntk_dfl", "ntk_fl")
    for solver in ("eigh", "expm")
]
FACTORISING = [
    *SOLVERS[:2],
    {"method.name": "lightyear_shielded"},
    {"method.name": "fedvg", "method.norm": "spectral"},
]
OWN = {"bulyan": {"method.f": 0}}
OWN["fedbn"] = {"model.name": "cnn", "model.channels": [4], "model.batch_norm": True}
RUNS = """
import json, sys
from tests.helpers import run_tiny
for settings in json.loads(sys.argv[1]):
    print(run_tiny(settings).summary["status"], settings, flush=True)
"""
STALLING = """
import sys, threading, time, jax
from lightyear_jax.methods import ServerRule
from lightyear_jax.runs.placing import watchdog
from tests.helpers import run_tiny

def stall(sizes):
    if sys.argv[1] == "stuck":
        threading.Event().wait()
    end = time.monotonic() + 3
    while time.monotonic() < end:
        pass
    return sizes

class Stalling(ServerRule):
    def weigh(self, cohort):
        return jax.pure_callback(stall, cohort.sizes, cohort.sizes) / cohort.sizes.sum()

watchdog._IDLE_SECONDS = 2
print(run_tiny({"compute.devices": 2, "rounds": 1}, method=Stalling).summary["status"])
"""


def assert_all_end(cases, path, devices):
    compute = {"compute.path": path, "compute.devices": devices, "data.clients": 6, "rounds": 2}
    threads = {"JAX_NUM_CPU_DEVICES": str(devices), "PJRT_NPROC": "2", "JAX_PLATFORMS": "cpu"}
    process = start_python(RUNS, json.dumps([one | compute for one in cases]), environment=threads)
    assert len(re.findall("^done ", finish(process, seconds=60 * len(cases)), re.M)) == len(cases)


@pytest.mark.parametrize("settings", FACTORISING, ids=lambda one: "-".join(map(str, one.values())))
def test_a_cpu_factorises_one_matrix_at_a_time_and_a_gpu_a_batch(settings):
    settings = TINY | settings | {"compute.path": "accelerator"}
    method, federation = build(settings, data=small_images())
    traced = jax.jit(method.step).trace(
        KEY, jax.eval_shape(method.init, KEY, federation), federation
    )

    def ranks(platform, library):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        shapes = re.findall(rf"{library}.* : \(?tensor<([\dx]+)xf32>", text)
        return {shape.count("x") + 1 for shape in shapes}

    assert ranks("cpu", "@lapack_") == {2}
    assert ranks("cuda", r"(?:@cusolver_|stablehlo\.cholesky|@cu_)") == {3}


@pytest.mark.end_to_end
def test_the_closed_form_solvers_end_on_two_devices_with_two_threads():
    assert_all_end(SOLVERS[:2], "accelerator", 2)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2, 4])
@pytest.mark.parametrize("path", ["cpu", "accelerator"])
def test_every_method_and_solver_ends(path, devices):
    methods = [{"method.name": name} | OWN.get(name, {}) for name in METHODS]
    assert_all_end([*methods, *SOLVERS, FACTORISING[-1]], path, devices)


@pytest.mark.end_to_end
def test_a_deadlock_ends_the_process_and_a_slow_device_does_not():
    cpu = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    assert "are deadlocked" in finish(start_python(STALLING, "stuck", environment=cpu), 1)
    assert finish(start_python(STALLING, "busy", environment=cpu)).endswith("done\n")
