"""A large population costs little more than its cohort, and a host reads only its own rows."""

import re

import jax
import numpy as np
import pytest
from scipy import stats

from lightyear_jax import build
from lightyear_jax.compute.samples import Listing
from lightyear_jax.data import statistics
from lightyear_jax.data.dataset import Dataset
from lightyear_jax.data.options import DataOptions
from lightyear_jax.methods.rounds import sampling
from lightyear_jax.runs.placing import placement
from lightyear_jax.runs.placing.compiled import Programs
from tests.helpers import TINY, assert_close, run_tiny, slow, small_images
from tests.programs import KEY, equations

OVERLAPPING = {
    "data.clients": 60,
    "data.partition": "dirichlet_overlap",
    "method.clients_per_round": 6,
    "train.class_weights": "balanced",
    "compute.devices": 2,
}


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    "settings",
    [
        {"method.name": "fedvg", "attack.name": "backdoor", "attack.clients": 20},
        {"method.name": "fedavg", "compute.path": "accelerator"},
    ],
    ids=["cpu", "accelerator"],
)
def test_listed_rows_give_what_copies_give(monkeypatch, settings):
    copied = run_tiny(OVERLAPPING | settings)
    monkeypatch.setattr(placement, "_MOST_COPIED_CLIENTS", 10)
    assert isinstance(build(TINY | OVERLAPPING | settings, data=small_images())[1].train, Listing)
    listed = run_tiny(OVERLAPPING | settings)
    assert_close(listed.global_model, copied.global_model, 1e-5)
    assert listed.summary["per_client"] == pytest.approx(copied.summary["per_client"])


def test_a_large_populations_cohort_is_uniform_and_never_lists_the_population():
    def sample(round):
        return sampling.fixed_size(KEY, round, 200_000, 2000).ids

    assert all(
        var.aval.size < 5000
        for eqn, _ in equations(jax.make_jaxpr(sample)(0).jaxpr)
        for var in eqn.outvars
    )
    cohorts = np.array(jax.jit(jax.vmap(sample))(np.arange(50)))
    assert (np.diff(cohorts) > 0).all()
    assert stats.kstest(cohorts.ravel() / 200_000, "uniform").pvalue > 0.01


@pytest.mark.end_to_end
@pytest.mark.parametrize("path", ["cpu", *slow("accelerator")])
def test_ntk_dfl_passes_samples_around_the_ring(path):
    settings = {"method.name": "ntk_dfl", "topology.name": "ring", "compute.path": path}
    settings |= {"data.clients": 22, "data.samples_per_client": 26}
    programs = Programs(*build(TINY | settings | {"compute.devices": 4}, data=small_images()), 0)
    text = programs.compiled_step(programs.init()).as_text()
    assert "u8[6,13,7,7,1]" in text
    assert not re.search(r"u8\[2\d,13,7,7", text)
    one, four = (run_tiny(settings | {"compute.devices": n, "rounds": 1}) for n in (1, 4))
    assert_close(four.models, one.models, 1e-3)


def test_hosts_pool_the_statistics_of_their_own_rows(monkeypatch):
    x = np.random.default_rng(0).uniform(size=(30, 2, 2, 3)) * np.arange(30)[:, None, None, None]
    hands, local = np.split(np.arange(30), [4, 20]), np.array([True, False, True])
    others = statistics._moments(x, hands[1])[None].view(np.uint32)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(
        statistics.multihost_utils, "process_allgather", lambda own, tiled: np.vstack([own, others])
    )
    wanted = x.mean((0, 1, 2)), x.std((0, 1, 2))
    x[hands[1]] = np.nan
    assert_close(
        statistics.of_channels(Dataset(x, x, ()), hands, local, DataOptions()), wanted, 1e-6
    )
