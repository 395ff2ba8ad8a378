"""Compressed updates, at a server and between peers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lightyear_jax import InputError
from lightyear_jax.links.reliability import Reliability
from lightyear_jax.stages.compression import Compression
from tests.helpers import NormalisedCNN, assert_close, flat, run_tiny, slow
from tests.methods.toy import KEY, Toy, rows

TOP = {"compression.name": "top_k", "compression.share": 0.1}
KEPT, MODEL = 6, 4 * 51
SIZE = 4 * KEPT + 7  # the values, and a bitmap of 51


def top(vectors):
    least = np.sort(np.abs(vectors), axis=1)[:, -KEPT, None]
    return np.where(np.abs(vectors) >= least, vectors, 0)


@pytest.mark.parametrize("feedback", [True, False])
def test_top_k_at_a_server(feedback):
    toy, error = Toy("fedavg", TOP | {"compression.error_feedback": feedback}), 0
    for round in range(3):
        start, after = toy.trained(round)
        owed = after - start + error
        error = feedback * (owed - top(owed))
        step = toy.sizes / toy.sizes.sum() @ top(owed)
        assert_close(toy.models(round + 1)[0], start[0] + step, 1e-5)
    assert toy.sent(0) == 5 * (MODEL + SIZE)
    assert ("compression" in toy.states[3].per_client) == feedback


@pytest.mark.parametrize("feedback", [True, False])
def test_peers_mix_copies_that_follow_from_the_messages_alone(feedback):
    settings = {"compression.error_feedback": feedback, "topology.name": "line"}
    toy = Toy("dfedavg", TOP | settings | {"method.weighting": "metropolis"})
    copies = toy.models(0)
    for round in range(3):
        _, after = toy.trained(round)
        copies = copies + top(after - copies)
        mixed = toy.metropolis() @ copies
        wanted = after + np.sqrt(KEPT / 51) * (mixed - copies) if feedback else mixed
        assert_close(toy.models(round + 1), wanted, 1e-5)
        assert toy.sent(round) == 8 * SIZE


@pytest.mark.parametrize("name", ["fedvg", *slow("lightyear_guarded")])
def test_keeping_everything_changes_nothing(name):
    whole, plain = Toy(name, TOP | {"compression.share": 1.0}), Toy(name)
    assert_close(whole.models(3), plain.models(3), 1e-5)
    assert whole.sent(2) == plain.sent(2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_peer_that_missed_messages_pays_for_them(dynamic):
    network = {"network.dropout": 0.2, "network.link_loss": 0.4, "compression.share": 0.35}
    toy = Toy("dfedavg", TOP | network | {"topology": {"name": "ring", "dynamic": dynamic}})
    size, missed, costs = 4 * 18 + 7, np.zeros((5, 5), int), set()
    for round, info in enumerate(toy.infos):
        present, sent = np.asarray(info["present"]), 0
        neighbours = np.array([toy.neighbours(round, i) for i in range(5)])
        heard = Reliability(0.2, 0.4).delivered(KEY, round, neighbours, True)
        missed += present
        for (i, slot), j in np.ndenumerate(neighbours):
            if present[i] and present[j]:
                sent += (cost := min(missed[i, j] * size, MODEL))
                missed[i, j] *= not heard[i, slot]
                costs.add(cost)
        assert toy.sent(round) == sent
    assert costs == {size, 2 * size, MODEL}


def test_top_k_sends_no_more_than_it_counts_when_values_tie():
    compression = Compression(name="top_k", share=0.07)
    sent = compression.compressed(KEY, jnp.ones(100).at[50].set(-2))
    assert np.flatnonzero(sent).tolist() == [0, 1, 2, 3, 4, 5, 50]
    shapes = {"params": jax.ShapeDtypeStruct((10_000,), jnp.float32)}
    assert Compression(name="top_k").message_bytes(40_000, shapes) == 100 * (4 + 4)
    assert Compression(name="qsgd", bits=3).message_bytes(40_000, shapes) == 5000 + 4


def test_qsgd_is_unbiased_on_its_levels_and_contracts_under_feedback():
    vector, keys = jax.random.normal(KEY, (200,)), jax.random.split(KEY, 4000)

    def draws(feedback):
        code = Compression(name="qsgd", bits=2, error_feedback=feedback)
        return np.asarray(jax.vmap(code.compressed, (0, None))(keys, vector)), code

    (plain, code), norm = draws(False), np.linalg.norm(vector)
    levels = plain * 3 / norm
    assert np.abs(levels - levels.round()).max() < 1e-5
    assert np.abs(levels - np.asarray(vector * 3 / norm)).max() < 1
    assert np.abs(plain.mean(0) - vector).max() < 4 * (norm / 6) / np.sqrt(4000)
    assert code.contraction(200) == pytest.approx(1 / (1 + np.sqrt(200) / 3))
    errors = ((draws(True)[0] - np.asarray(vector)) ** 2).sum(1)
    assert errors.mean() < (1 - code.contraction(200)) * norm**2


def test_feedback_loses_nothing_under_qsgd():
    toy = Toy("fedavg", {"compression": {"name": "qsgd", "bits": 1}, "method.weighting": "uniform"})
    trained = sum(np.subtract(*toy.trained(round)[::-1]).mean(0) for round in range(3))
    owed = rows(toy.states[3].per_client["compression"]).mean(0)
    assert_close(toy.models(3)[0] - toy.models(0)[0] + owed, trained, 1e-5)


@pytest.mark.parametrize("name", ["median", "balance"])
def test_a_broken_update_is_seen_as_such_and_poisons_no_state(name):
    toy = Toy(name, TOP | {"attack": {"name": "nan", "clients": [1]}})
    assert np.isfinite(flat(toy.states[3])).all()
    assert (toy.models(3) != toy.models(0)).any()


def test_buffers_go_whole():
    result = run_tiny(TOP | {"method.name": "fedavg", "rounds": 1}, model=NormalisedCNN())
    params, buffers = 40 + 8 + 650, 8
    up = 4 * 70 + -(-params // 8) + 4 * buffers
    assert result.metrics[0]["bytes_sent"] == 5 * (4 * (params + buffers) + up)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("ntk_dfl", TOP, "Set method.top_k or method.bits"),
        ("ntk_fl", TOP, "Set method.top_k or method.bits"),
        ("dispfl", TOP, "Set method.bits"),
        ("dfedavg", TOP | {"method.bits": 4}, "Unset method.bits"),
        ("gradient_tracking", TOP, "two vectors"),
        ("fedavg", {"compression.bits": 4}, "Set compression.name = qsgd"),
    ],
    ids=str,
)
def test_refusals(name, settings, message):
    with pytest.raises(InputError, match=message):
        Toy(name, settings, {})
