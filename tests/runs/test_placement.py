"""A run takes the cores that it can use, with no setting."""

import os
import subprocess
import sys

import pytest

from lightyear_jax import InputError, build
from lightyear_jax.config import loading, parsing
from lightyear_jax.host import machine
from lightyear_jax.runs.preparing.experiment import prepare
from tests.helpers import TINY, assert_close, finish, run_tiny, small_images

UNSET = TINY | {"compute.devices": None}


def devices_of(settings):
    return build(UNSET | settings, data=small_images())[1].axis.mesh.size


@pytest.mark.parametrize(
    ("settings", "devices"),
    [
        ({}, 5),
        ({"data.clients": 16, "data.samples_per_client": 50}, 8),
        ({"data.clients": 9, "data.samples_per_client": 50}, 5),  # some device has two anyway
        ({"method.name": "fedavg", "method.clients_per_round": 3}, 3),
        ({"method.name": "ntk_fl"}, 1),
        ({"method.name": "ntk_dfl", "topology.name": "star"}, 2),  # the centre has most of the work
        ({"compute.devices": 7}, 7),
    ],
)
def test_of_eight_devices_a_run_takes_those_it_can_keep_busy(settings, devices):
    assert devices_of(settings) == devices


@pytest.mark.parametrize("memory", [None, 1])
def test_a_run_too_large_for_every_core_takes_fewer(monkeypatch, memory):
    settings = {"train.batch_size": 4096, "compute.memory": memory}
    on_two = parsing.load(TINY | settings | {"compute.devices": 2}, data=small_images())
    one_device = prepare(loading.load(on_two)).footprint.device  # nearly all of it is the batch
    monkeypatch.setattr(machine, "ram_bytes", lambda: int(2.5 * one_device))
    assert devices_of(settings) == 2
    if memory is None:
        with pytest.raises(InputError, match="needs about"):
            devices_of(settings | {"compute.devices": 5})


def test_devices_share_the_global_test_set():
    """300 images divide among no 7 devices."""
    settings = {"eval.also": ["auroc", "balanced_accuracy"], "rounds": 1}
    one, seven = (run_tiny(settings | {"compute.devices": n}).summary for n in (1, 7))
    names = ["global", "auroc_global", "balanced_accuracy_global"]
    assert_close([seven[name] for name in names], [one[name] for name in names], 1e-5)


LAGGING = """
import time, jax, lightyear_jax
from lightyear_jax.host import files, machine
machine.cores = lambda: 3
_, federation = lightyear_jax.build({"data.clients": 3, "data.samples_per_client": 20})
print("devices", federation.axis.mesh.size, flush=True)

def lag(x):
    return jax.pure_callback(lambda x: time.sleep(SECONDS * int(x == 0)) or x, x, x)

print(jax.jit(lambda ids: federation.axis.map(lag, ids).sum())(federation.ids))
"""


@pytest.mark.parametrize("seconds", [0, pytest.param(45, marks=pytest.mark.slow)])
def test_a_fresh_process_gets_a_device_a_core_and_waits_for_a_slow_one(seconds):
    environment = {k: v for k, v in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    command = [sys.executable, "-c", LAGGING.replace("SECONDS", str(seconds))]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    assert finish(subprocess.Popen(command, env=environment, **pipes)).endswith("devices 3\n3\n")
