"""Every method learns steadily at its defaults, also beside an idle, copied or absent client."""

import numpy as np
import pytest

from lightyear_jax import run
from lightyear_jax.methods.catalogue import METHODS
from lightyear_jax.stages import Attack
from tests.helpers import slow_but


class Idle(Attack):
    def forge(self, attacker):
        return attacker.start


SHORT_ROUNDS = {"fedbuff": 2, "fedasync": 8, "ad_psgd": 5}
SETTINGS = {
    "fedbn": {"model": {"name": "cnn", "channels": [4], "hidden": 32, "batch_norm": True}},
    **{name: {"data.samples_per_client": 200} for name in ("ntk_dfl", "ntk_fl")},
    # As many updates between two scores as the others have in a round.
    **{name: {"rounds": 20 * n, "eval.every": n} for name, n in SHORT_ROUNDS.items()},
}
TROUBLES = {
    "idle": {"attack.name": Idle(), "attack.clients": 1},
    "copied": {"attack.name": "mimic", "attack.clients": 1},
    "absent": {"network.dropout": 0.3},
}


def scores(name, settings=()):
    """The honest clients' accuracy in rounds 5 to 20."""
    config = {"method.name": name, "rounds": 20, "data.partition": "iid", "compute.devices": 1}
    lines = run(config | SETTINGS.get(name, {}) | dict(settings)).metrics
    return np.array([line["honest_mean"] for line in lines if "honest_mean" in line])[4:]


@pytest.mark.end_to_end
@pytest.mark.parametrize("name", slow_but(["gradient_tracking"], METHODS))
def test_it_learns_steadily_on_clean_iid_data(name):
    found = scores(name)
    assert found[-1] > 0.7
    assert (np.maximum.accumulate(found) - found).max() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("trouble", TROUBLES)
@pytest.mark.parametrize("name", [name for name in METHODS if name != "ntk_fl"])
def test_one_clients_trouble_does_not_stop_it(name, trouble):
    found = scores(name, TROUBLES[trouble])
    if trouble == "idle" and name in ("krum", "asmr"):  # by their definitions, they choose it
        assert found[-1] == found[0]
    else:
        assert found[-1] > max(0.7, found[0])


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("name", "settings"), [("geometric_median", {}), ("fedvg", {"method.norm": "delta"})]
)
def test_an_idle_client_does_not_hold_the_model(name, settings):
    assert scores(name, settings | TROUBLES["idle"] | {"rounds": 5})[-1] > 0.7
