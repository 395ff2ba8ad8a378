"""One client sends NaN, infinity or 1e30."""

import itertools

import numpy as np
import optax
import pytest

from lightyear_jax.stages import Attack, option
from tests.helpers import flat, run_tiny, slow

ROBUST = [
    *("lightyear", "lightyear_guarded", "oracle", "balance", "scclip"),
    *("krum", "afa", "asmr", "cfl", "median", "trimmed_mean", "fedvg"),
    *("lightyear_shielded", "ubar", "cs_plus", "centered_clipping", "fltrust", "flame"),
]
SETTINGS = {"attack.name": "nan", "attack.clients": [2], "train.lr": 0.01, "train.epochs": 3}


class Constant(Attack):
    """As the attack `nan`, but one compiled round serves every value."""

    value: float = option(0.0, "what to send")

    def forge(self, attacker):
        return optax.tree.full_like(attacker.model, self.value)


def runs(settings):
    return [run_tiny(SETTINGS | settings | {"attack.value": v}) for v in ("nan", "inf", 1e30)]


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    "settings",
    [
        *({"method.name": name} for name in ROBUST[::2]),
        *slow(*({"method.name": name} for name in ROBUST[1::2])),
        {"method.name": "scaffold", "method.weighting": "fedvg", "train.lr": 0.1},
    ],
    ids=lambda settings: settings["method.name"],
)
def test_a_robust_rule_stays_finite_and_learns(settings):
    for value in (np.nan, np.inf, 1e30):
        result = run_tiny(SETTINGS | settings, attack=Constant(value=value))
        assert result.summary["status"] == "done"
        assert np.isfinite(flat(result.models)).all()
        assert result.summary["honest_mean"] > max(0.45, result.metrics[0]["honest_mean"])


@pytest.mark.end_to_end
@pytest.mark.parametrize("name", ["fedavg", "dfedavg"])
def test_an_undefended_method_diverges_without_a_score(name):
    scores = ("honest_mean", "honest_worst", "all_mean", "validation_mean", "global")
    for result, key in itertools.product(runs({"method.name": name}), scores):
        assert result.summary["status"] == "diverged"
        assert result.summary[key] is None
        assert "not finite" in result.summary["null_reasons"][key]
