"""The plan of a device's memory, against the CPU's compiler. `test_compiler` has a GPU's."""

import pytest

from lightyear_jax.config import loading, parsing
from lightyear_jax.runs.preparing.experiment import prepare
from tests.programs import held_bytes

SKEWED = {"data.partition": "dirichlet", "data.clients": 30, "train.optimizer": "sgd"}
RING = {"data.clients": 40, "data.samples_per_client": 100, "topology.name": "ring"}
FAMILIES = {
    "dfedavg": SKEWED,
    "lightyear": {},
    "lightyear_guarded": {},
    "fedavg": SKEWED | {"method.clients_per_round": 10},
    "fedvg": {},
    "krum": {},
    "scaffold": {},
    "ntk_dfl": RING,
    "ntk_fl": {},
}
QUICK = {("lightyear", "mlp"), ("fedvg", "cnn"), ("ntk_dfl", "mlp")}


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("method", "model"),
    [
        pytest.param(method, model, marks=[] if (method, model) in QUICK else pytest.mark.slow)
        for method in FAMILIES
        for model in ("mlp", "cnn")
    ],
)
def test_the_plan_is_within_half_again(method, model):
    settings = {"method.name": method, "model.name": model, "data.partition": "iid"}
    settings |= {"compute.path": "cpu", "compute.devices": 1, "compute.memory": 16}
    experiment = prepare(loading.load(parsing.load(settings | FAMILIES[method])))
    assert 1 / 1.5 <= experiment.footprint.device / held_bytes(experiment) <= 1.5
