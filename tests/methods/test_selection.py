"""Whom a server chooses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from lightyear_jax import InputError, build
from lightyear_jax.methods import Candidates, FedAvg, Oort, PowerOfChoice
from lightyear_jax.methods.rounds.choosing import HISTORY
from tests.helpers import assert_close, read_table, run_tiny
from tests.links.test_clock import CLOCK, LATENCY, MODEL, RATES, SPEEDS, seconds, turns
from tests.methods.toy import KEY, Toy, logits, loss, toy_data

KEYS = jax.random.split(KEY, 2000)


def candidates(count, sizes, round=0, **known):
    zeros = jnp.zeros(len(sizes))
    blank = dict.fromkeys(["seconds", "turns", "last", "losses"], zeros)
    blank |= {"poll": lambda ids: 0.0 * ids, "memory": Oort().first_memory()}
    return Candidates(jnp.array(round), count, jnp.array(sizes), **blank | known)


def test_power_of_choice_takes_the_plain_mean_of_those_of_highest_loss():
    choice = {"method.selection": PowerOfChoice(times=3), "method.clients_per_round": 2}
    toy = Toy("fedavg", CLOCK | choice)
    for round, info in enumerate(toy.infos):
        start, after = toy.trained(round)
        worst = np.sort(np.argsort([-loss(start[0], *split) for split in toy.train])[:2])
        assert info["cohort"].tolist() == worst.tolist()
        assert_close(toy.models(round + 1)[0], after[worst].mean(0), 1e-5)
        assert toy.sent(round) == (5 + 2) * MODEL
        poll = 2 * LATENCY + MODEL / RATES + toy.sizes / 3 / SPEEDS
        assert poll.max() + turns(toy, up=0)[worst].max() == seconds(toy, round)


def test_it_polls_in_proportion_to_size():
    clients = candidates(1, [1, 2, 7])
    polled = jax.vmap(lambda key: jnp.isfinite(PowerOfChoice()(key, clients)))(KEYS)
    left_out = [0.2 * 7 / 8 + 0.7 * 2 / 3, 0.1 * 7 / 9 + 0.7 / 3, 0.1 * 2 / 9 + 0.2 / 8]
    assert_close(1 - polled.mean(0), np.array(left_out), 0.05)


def oort_shares(clients):
    chosen = jax.vmap(lambda key: Oort()(key, clients))(KEYS[:200])
    assert (chosen.sum(1) == clients.count).all()
    return np.asarray(chosen.mean(0))


@pytest.mark.parametrize(("round", "new"), [(0, 9), (29, 5), (500, 2)])
def test_oort_tries_ever_fewer_new_clients(round, new):
    turns = jnp.arange(60) % 2
    shares = oort_shares(candidates(10, [5] * 60, round, turns=turns, losses=1.0 * turns))
    assert shares[::2].sum() == pytest.approx(new)
    assert shares[::2].min() > 0


def test_oort_weighs_loss_against_time_and_neglect():
    ones, losses = jnp.ones(20), jnp.linspace(1, 2, 20)
    known = {"turns": ones, "last": 50 * ones, "losses": losses, "seconds": ones}

    def favourites(**changes):
        shares = oort_shares(candidates(2, [9] * 20, 60, **known | changes))
        return set(np.flatnonzero(shares).tolist())

    assert favourites() == {17, 18, 19}
    assert favourites(seconds=ones.at[15:].set(2)) == {12, 13, 14}
    assert 10 in favourites(last=known["last"].at[10].set(0))


@pytest.mark.parametrize(("lately", "wanted"), [(105, 0.35), (50, 0.3), (700, 0.25)])
def test_oorts_pacer(lately, wanted):
    memory = {"quantile": jnp.array(0.3), "earlier": 100.0, "lately": lately - 6.0}
    known = {"turns": jnp.array([2, 1]), "last": jnp.full(2, 38), "losses": jnp.array([2.0, 9])}
    after = Oort().remember(candidates(1, [3, 3], 39, memory=memory, **known))
    assert after == pytest.approx({"quantile": wanted, "earlier": lately, "lately": 0})


def least_used(key, clients):
    return -clients.turns - clients.seconds / 100


def test_a_function_chooses_by_the_history():
    toy = Toy(
        "krum",
        CLOCK | {"method.selection": least_used, "method.clients_per_round": 3} | {"method.f": 0},
    )
    order = np.argsort(turns(toy)).tolist()
    wanted = [sorted((order * 2)[at : at + 3]) for at in (0, 3, 6)]
    assert [info["cohort"].tolist() for info in toy.infos] == wanted
    losses = toy.states[1].shared[HISTORY]["losses"]
    for k, (x, y) in enumerate(toy.train):
        each = log_softmax(logits(toy.models(0)[0], x), axis=1)[np.arange(len(y)), y]
        assert losses[k] == pytest.approx(np.sqrt(np.mean(each**2)) * (k in wanted[0]), rel=1e-5)


def test_a_rule_built_in_python_keeps_its_selection():
    assert FedAvg(selection=least_used).needs.selection is least_used
    assert FedAvg(selection="oort").needs.selection == Oort()
    assert FedAvg(selection="uniform").needs.selection is None


def test_refusals():
    with pytest.raises(InputError, match="has no choice, as all 5"):
        build({"method": {"name": "fedavg", "selection": "oort"}}, data=toy_data())
    with pytest.raises(InputError, match=r"must be a function of \(key, clients\)"):
        build({"method": {"name": "fedavg", "selection": lambda: 0}}, data=toy_data())
    with pytest.raises(InputError, match="a number for each client"):
        Toy(
            "fedavg",
            {"method.selection": lambda key, c: jnp.arange(2), "method.clients_per_round": 2},
        )


@pytest.mark.end_to_end
def test_a_report_shows_turns_and_time(lightyear, figures, tmp_path):
    settings = {"method": {"name": "fedavg", "selection": "oort", "clients_per_round": 2}}
    settings |= {"clock": {"samples_per_second": [80, 80, 80, 80, 8], "deadline": 5}, "rounds": 4}
    elsewhere = settings | {"compute.path": "accelerator", "compute.devices": 2}
    run_tiny(elsewhere | {"rounds": 2}, tmp_path)
    result = run_tiny(elsewhere, tmp_path)
    assert_close(result.models, run_tiny(settings).models, 1e-3)
    assert lightyear("report", tmp_path, "--target", 0.99)[0] == 0
    total = result.metrics[-1]["simulated_seconds"]
    assert f"| \\> {total:.3g} s (1; 1 never reached) |" in read_table(tmp_path / "table.md")
    turns = np.loadtxt(tmp_path / "participation.csv", delimiter=",", skiprows=1, usecols=(3, 4))
    assert turns.sum() == 8
    assert turns[:4, 0].all()
    assert turns[4].tolist() == [0, 1]
    assert figures["time"].axes[0].get_xlabel() == "simulated time"
    assert [bar.get_height() for bar in figures["participation"].axes[0].patches] == [*turns.T.flat]
