"""Simulated time, by the formulas of the docs."""

import codecs

import jax.numpy as jnp
import numpy as np
import pytest

from lightyear_jax import InputError, build
from lightyear_jax.links import traces
from lightyear_jax.links.clock import ClockOptions
from lightyear_jax.methods import DFedAvg, FedAvg
from tests.helpers import (
    TINY,
    assert_close,
    flat,
    read_lines,
    run_tiny,
    slow,
    small_images,
    without_seconds,
)
from tests.methods.toy import EPOCHS, SGD, Toy, toy_data

MODEL, LATENCY = 4 * 51, 0.25
SPEEDS, RATES = np.array([12.0, 3.0, 40.0, 9.0, 25.0]), np.array([510, 2040, 102, 816, 408])
CLOCK = {
    "clock.samples_per_second": SPEEDS.tolist(),
    "clock.megabits": (8 * RATES / 1e6).tolist(),
    "clock.latency": LATENCY,
}


def seconds(toy, round=0):
    return pytest.approx(float(toy.infos[round]["round_seconds"]), rel=1e-5)


def turns(toy, up=MODEL):
    return 2 * LATENCY + (MODEL + up) / RATES + EPOCHS * toy.sizes / SPEEDS


def arrivals(ready, load):
    """[receiver, sender] times, from the bytes on each link."""
    slower = np.maximum.outer(load.sum(1) / RATES, load.sum(0) / RATES)
    return np.where(load > 0, ready[None] + LATENCY + slower, 0)


def test_a_servers_round_lasts_as_long_as_its_slowest_client():
    shaky = {"method.clients_per_round": 3, "network.dropout": 0.3}
    toy, plain = Toy("fedavg", CLOCK | shaky, rounds=5), Toy("fedavg", shaky, rounds=5)
    for round, info in enumerate(toy.infos):
        came = np.asarray(info["cohort"])[np.asarray(info["present"])]
        assert turns(toy)[came].max(initial=0) == seconds(toy, round)
    assert len({float(info["round_seconds"]) for info in toy.infos}) > 1
    assert (toy.models() == plain.models()).all()
    assert "round_seconds" not in plain.infos[0]


def test_compression_shortens_the_upload():
    toy = Toy("fedavg", CLOCK | {"compression.name": "qsgd", "clock.samples_per_second": 1e9})
    up = toy.sent(0) / 5 - MODEL
    assert up < MODEL / 3
    assert 2 * LATENCY + (MODEL + up) / RATES.min() == seconds(toy)


@pytest.mark.parametrize("name", ["scaffold", *slow("ditto", "median", "fedper")])
def test_the_late_are_absent_as_if_they_had_dropped_out(name, monkeypatch):
    toy = Toy(name, CLOCK | {"clock.deadline": 6.0})
    in_time = turns(toy, MODEL * (3 if name == "scaffold" else 1)) <= 6
    assert 1 < in_time.sum() < 5
    assert (toy.infos[0]["present"] == in_time).all()
    assert seconds(toy) == 6
    attending = "lightyear_jax.links.reliability.Reliability.attending"
    monkeypatch.setattr(attending, lambda *_: jnp.array(in_time))
    assert_close(toy.states[-1], Toy(name, {"network.dropout": 0.5}).states[-1], 1e-6)


@pytest.mark.parametrize("deadline", [None, 9.0])
def test_peers_share_their_rates_among_their_links(deadline):
    toy = Toy("dfedavg", CLOCK | {"clock.deadline": deadline})
    ready, limit = EPOCHS * toy.sizes / SPEEDS, deadline or np.inf
    stays = ready <= limit
    times = arrivals(ready, MODEL * np.outer(stays, stays) * (1 - np.eye(5)))
    assert min(times.max() if stays.all() else np.inf, limit) == seconds(toy)
    heard = (times > 0) & (times <= limit) | np.eye(5, dtype=bool)
    start, after = toy.trained(0)
    means = heard @ after / heard.sum(1, keepdims=True)
    assert_close(toy.models(1), np.where(stays[:, None], means, start), 1e-5)
    if deadline:
        assert stays.sum() == 4
        assert 5 < heard.sum() < 17


@pytest.mark.parametrize(("name", "passes"), [("lightyear", 5), ("balance", 0)])
def test_peers_then_score_each_model_and_their_own(name, passes):
    toy = Toy(name, CLOCK)
    exchange = arrivals(EPOCHS * toy.sizes / SPEEDS, MODEL * (1 - np.eye(5))).max()
    sizes = np.array([len(y) for _, y in toy.validation])
    assert exchange + (passes * sizes / 3 / SPEEDS).max() == seconds(toy)


def test_ntk_dfl_sends_weights_twice_and_then_jacobians_and_builds_a_kernel():
    toy = Toy("ntk_dfl", CLOCK, {"method.steps": [5]}, rounds=1)
    links, sample = 1 - np.eye(5), 4 * (3 * 51 + 3 + 1)
    weights = arrivals(np.zeros(5), MODEL * links).max()
    jacobians = arrivals(5 * toy.sizes * 7 / 3 / SPEEDS, links * toy.sizes[None] * sample).max()
    kernel = toy.sizes.sum() ** 2 / 2 * (sample / 4) / (3 * 51) / SPEEDS.min()
    assert 2 * weights + jacobians + kernel == seconds(toy)


@pytest.mark.parametrize("base", [FedAvg, DFedAvg])
def test_a_users_own_bytes_and_work_take_time(base):
    class Chatty(base):
        def run_round(self, round):
            round.count(100, 1000)
            round.work(50.0)
            return super().run_round(round)

    equal = {"clock.samples_per_second": 10, "clock.megabits": 0.008}
    plain, chatty = (
        Toy(method, equal, rounds=1).infos[0]["round_seconds"] for method in (base, Chatty)
    )
    assert float(chatty - plain) == pytest.approx(100 * 1000 / 5 / 1000 + 50 / 10, rel=1e-5)


def test_one_log_normal_factor_is_on_both_speed_and_rate():
    options = ClockOptions(samples_per_second=50.0, spread=0.7)
    clock = options.drawn(20_000, (), seed=1)
    logs = np.log(clock.speed / 50)
    assert (logs.mean(), logs.std()) == pytest.approx((0, 0.7), abs=0.02)
    assert_close(clock.rate / 1.25e6, clock.speed / 50, 1e-6)
    assert (options.drawn(9, (), seed=2).speed != clock.speed[:9]).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clock.megabits": 0}, r"clock\.megabits = 0 is not valid.*above 0"),
        ({"clock.samples_per_second": [1, 2, -3, 4, 5]}, "is not valid.*above 0"),
        ({"clock.megabits": "10Mbps"}, "'10Mbps' is no plain number"),
        ({"clock.megabits": [1, 2]}, "lists 2 numbers, and there are 5 clients"),
        ({"train.epochs": [1, 2]}, r"train\.epochs lists 2 numbers"),
        ({"train.steps": [], "train.epochs": None}, r"train\.steps lists 0 numbers"),
        (CLOCK | {"clock.deadline": 3}, r"Nobody can meet.*after 3\.3 seconds"),
        (CLOCK | {"clock.deadline": 2.2, "method.name": "dfedavg"}, "Nobody can meet"),
        (CLOCK | {"clock.deadline": 16, "method.name": "ntk_fl"}, "Nobody can meet"),
        ({"clock.deadline": 9, "method.name": "ad_psgd"}, "no peer of ad_psgd waits"),
    ],
)
def test_an_impossible_clock_is_refused(settings, message):
    train = {} if settings.get("method.name") == "ntk_fl" else SGD
    with pytest.raises(InputError, match=message):
        build({"method.name": "fedavg", "model.hidden": 6} | train | settings, data=toy_data())


def test_a_deadline_keeps_the_epsilon_and_what_depends_on_others_voids_it():
    private = TINY | {"method.name": "fedavg", "method.clients_per_round": 2}
    private |= {"privacy.clip": 1.0, "privacy.epsilon": 4.0}
    plain, hurried = (
        build(private | more, data=small_images())[0].privacy
        for more in ({}, {"clock.deadline": 1.0, "clock.spread": 1.0})
    )
    assert hurried.spent(3) == plain.spent(3)
    for more in ({"method.selection": "oort"}, {"method.concurrency": 4}):
        with pytest.raises(InputError, match="no matter of chance"):
            build(private | more, data=small_images())


CLEAN = "client,samples_per_second,megabits\n0,12,1.5\n1,3,20\n2,40,0.25\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode() + b",,\r\n",
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace(".", ",").encode(),
        b"Trace of May\n\nID, Speed, Bandwidth (Mbit/s)\n3, 40, .25\n1, 12, 1.5\n2, 3, 2e1",
        b"site,Mbps,samples/s\nnorth,20,3\nwest,0.25,40\neast,1.5,12\n",
        b",device,speed,rate\n0,f3a,12,1.5 Mbps\n1,09c,3,20 Mbps\n2,77b,40,0.25 Mbps\n",
    ],
)
def test_a_trace_reads_alike_however_it_was_saved(content, tmp_path):
    (path := tmp_path / "trace.csv").write_bytes(content)
    found = [
        traces.read(path, key, 3, ["east", "north", "west"]).tolist()
        for key in ("samples_per_second", "megabits")
    ]
    assert found == [[12, 3, 40], [1.5, 20, 0.25]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("kbps\n1\n2\n3", "has no column megabits"),
        ("MB/s\n1\n2\n3", "has no column megabits"),
        ("rate\n1 kbps\n2 kbps\n3 kbps", "gives rate in kbps"),
        ("megabits\n1\n2", "has 2 rows under its header, and there are 3"),
        ("id,megabits\n0,1\n1,\n2,3", "row 3: megabits is ''"),
        ("megabits\n1\n0\n3", "row 3: megabits is '0'"),
        ("id,megabits\n0,1,5\n1,2\n2,3", "row 2 has more cells"),
        ("id,megabits\n0,1\n1,2\n1,3", "does not name each client once"),
        ("site,megabits\neast,1\nnorth,2\nwset,3", "does not name each client once"),
        ("mbps,megabits\n1,1\n2,2\n3,3", "has both mbps and megabits"),
    ],
)
def test_a_doubtful_trace_is_refused(content, message, tmp_path):
    (path := tmp_path / "trace.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        traces.read(path, "megabits", 3, ["east", "north", "west"])


@pytest.mark.end_to_end
def test_the_time_adds_up_across_a_resume_and_a_changed_trace_is_another_run(tmp_path):
    (trace := tmp_path / "trace.csv").write_text("speed\n80\n40\n20\n160\n10\n")
    settings = {"method.name": "fedavg", "clock.samples_per_second": trace, "clock.deadline": 5}
    run_tiny(settings | {"rounds": 1}, out := tmp_path / "run")
    resumed = run_tiny(settings, out)
    assert [line["simulated_seconds"] for line in resumed.metrics] == [5, 10, 15]
    assert without_seconds(resumed.metrics) == without_seconds(run_tiny(settings).metrics)
    assert read_lines(out / "diagnostics.jsonl")[-1]["absent"] == [4]
    assert np.isfinite(flat(resumed.models)).all()
    trace.write_text("speed\n80\n40\n20\n160\n90\n")
    with pytest.raises(InputError, match=r"clock\.samples_per_second"):
        run_tiny(settings, out)
