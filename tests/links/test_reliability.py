"""Clients that miss rounds, and messages that are lost."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lightyear_jax.links.reliability import Reliability
from tests.helpers import assert_close, flat, read_lines, run_tiny, slow
from tests.methods.test_contract import OWN
from tests.methods.toy import KEY, SGD, Toy

SHAKY = {"network.dropout": 0.4, "network.link_loss": 0.3}
MODEL = 4 * 51


def test_draws_have_their_rates_and_are_independent():
    network, ids = Reliability(0.2, 0.3), jnp.arange(20_000)
    first, second = (np.asarray(network.attending(KEY, round, ids)) for round in (0, 1))
    uploaded = np.asarray(network.uploaded(KEY, 0, ids, first))
    assert (first.mean(), (first & second).mean()) == pytest.approx((0.8, 0.64), abs=0.01)
    assert uploaded.mean() == pytest.approx(network.arrival, abs=0.01)
    links = np.asarray(network.delivered(KEY, 0, jnp.tile(ids[:200], (200, 1)), True))
    assert (links.mean(), (links & links.T).mean()) == pytest.approx((0.7, 0.49), abs=0.01)


def test_a_server_averages_what_arrives_and_counts_what_was_sent():
    toy, lost = Toy("fedavg", SHAKY), 0
    for round, info in enumerate(toy.infos):
        start, after = toy.trained(round)
        present, heard = np.asarray(info["present"]), np.asarray(info["weights"]) > 0
        assert not (heard & ~present).any()
        weights = toy.sizes * heard / max(1, toy.sizes @ heard)
        assert_close(toy.models(round + 1)[0], start[0] + weights @ (after - start), 1e-5)
        assert toy.sent(round) == 2 * present.sum() * MODEL
        lost += (present & ~heard).sum()
    assert lost


def test_an_absent_peer_neither_trains_nor_sends_nor_hears():
    toy, lost = Toy("dfedavg", SHAKY), 0
    for round, info in enumerate(toy.infos):
        start, after = toy.trained(round)
        present, neighbours = np.asarray(info["present"]), toy.federation.graph.neighbours[0]
        sent = present[:, None] & present[neighbours]
        heard = np.asarray(toy.method.pipeline.links.delivered(KEY, round, neighbours, sent))
        means = [after[[i, *np.asarray(neighbours[i])[heard[i]]]].mean(0) for i in range(5)]
        assert_close(toy.models(round + 1), np.where(present[:, None], means, start), 1e-5)
        assert (toy.models(round + 1) == start)[~present].all()
        assert toy.sent(round) == sent.sum() * MODEL
        lost += (sent & ~heard).sum()
    assert lost


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    "name",
    [
        *("cs_plus", "ntk_dfl", "fedadam", "krum", *slow("dispfl", "scaffold", "fedvg")),
        *slow("lightyear_shielded", "ubar", "fedfomo", "local", "ntk_fl", "feddyn", "elastic"),
        *slow("ditto", "afa", "cfl", "fltrust", "flame"),
    ],
)
def test_thin_rounds_stay_finite_and_an_empty_one_changes_nothing(name):
    train = {"method.steps": [5]} if name.startswith("ntk") else SGD | OWN.get(name, {})
    toy = Toy(name, SHAKY, train)
    assert np.isfinite(flat(toy.states[3])).all()
    assert (toy.models(3) != toy.models(0)).any()
    before = toy.states[3]
    after, info = toy.over(Reliability(1.0, 0.3), 3)
    assert_close(after.replace(round=before.round), before, 0)
    assert int(info["bytes_sent"]) == 0

    unheard, _ = toy.over(Reliability(0.0, 1.0), 3)
    assert np.isfinite(flat(unheard)).all()
    assert (flat([0, unheard.shared]) == flat([0, before.shared])).all()


def test_the_absent_keep_all_their_state():
    settings = {"network.dropout": 0.4, "compression.name": "top_k", "model.personal": "head"}
    toy = Toy("scaffold", settings)
    before, after = (jax.tree.leaves(state.per_client) for state in toy.states[2:])
    changed = [(np.reshape(a != b, (5, -1))).any(1) for a, b in zip(before, after, strict=True)]
    assert np.any(changed, 0).tolist() == toy.infos[2]["present"].tolist() != [True] * 5


@pytest.mark.parametrize("name", ["fedavg", "local"])
def test_a_run_records_who_was_absent(tmp_path, name):
    result = run_tiny({"method.name": name, "network.dropout": 0.4}, tmp_path)
    for round, record in enumerate(read_lines(tmp_path / "diagnostics.jsonl")):
        attending = Reliability(0.4).attending(KEY, round, jnp.arange(5))
        assert record["absent"] == np.flatnonzero(~attending).tolist()
    assert result.summary["status"] == "done"
