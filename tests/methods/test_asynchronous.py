"""The asynchronous methods, against plain simulations of one event after another."""

import heapq

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lightyear_jax import InputError, build
from lightyear_jax.core import keys
from lightyear_jax.links.clock import Clock
from lightyear_jax.methods.rounds import arrivals
from tests.helpers import assert_close, run_tiny, slow, without_seconds
from tests.links.test_clock import CLOCK, LATENCY, MODEL, RATES, SPEEDS, seconds, turns
from tests.methods.toy import EPOCHS, KEY, SGD, Toy, toy_data


def buffered(toy, count, combine, lengths):
    """Yields each round's model, end and staleness. At most one client is ever idle."""
    theta, now = toy.models(0)[0], 0.0
    working = toy.states[0].shared[arrivals.AT_WORK]["jobs"]["clients"].tolist()
    jobs = [(lengths[k], k, 0, theta) for k in working]
    idle = sorted(set(range(5)) - set(working))
    for round in range(len(toy.infos)):
        buffer, waiting = [], []
        while len(buffer) < count:
            now, k, born, start = min(jobs, key=lambda job: job[0])
            jobs = [job for job in jobs if job[1] != k]
            buffer.append((k, round - born, start, toy.sgd(start, k)))
            if idle and len(buffer) < count:
                jobs.append((now + lengths[idle[0]], idle.pop(), round, theta))
            else:
                waiting.append(idle.pop() if idle else k)
        theta = combine(theta, buffer)
        jobs += [(now + lengths[k], k, round + 1, theta) for k in waiting]
        idle = sorted(set(range(5)) - {job[1] for job in jobs})
        yield theta, now, {k: age for k, age, *_ in buffer}


def assert_follows(toy, simulated):
    before, ages = 0, set()
    for round, (theta, now, staleness) in enumerate(simulated):
        info = toy.infos[round]
        assert (
            dict(zip(info["cohort"].tolist(), info["staleness"].tolist(), strict=True)) == staleness
        )
        assert float(info["round_seconds"]) == pytest.approx(now - before, abs=1e-4)
        assert_close(toy.models(round + 1)[0], theta, 1e-5)
        before, ages = now, ages | set(staleness.values())
    assert len(ages) > 1


def discounted(buffer, sign=lambda k: 1):
    return np.array([sign(k) * (end - start) / (1 + age) ** 0.5 for k, age, start, end in buffer])


@pytest.mark.parametrize("concurrency", [4, 5])
def test_fedbuff(concurrency):
    toy = Toy("fedbuff", CLOCK | {"method.concurrency": concurrency}, rounds=9)
    assert toy.sent(0) == 2 * 2 * MODEL
    combine = lambda theta, buffer: theta + discounted(buffer).mean(0)  # noqa: E731
    assert_follows(toy, buffered(toy, 2, combine, turns(toy)))


def test_a_robust_rule_aggregates_the_buffer_of_an_attacked_server():
    def combine(theta, buffer):
        forged = [(k, age, theta, -(theta + end - start) if k == 0 else theta + end - start)
                  for k, age, start, end in buffer]  # fmt: skip
        return theta + np.median(discounted(forged), 0)

    settings = {"method.concurrency": 5, "method.clients_per_round": 3}
    toy = Toy(
        "median", CLOCK | settings | {"attack": {"name": "sign_flip", "clients": [0]}}, rounds=6
    )
    assert_follows(toy, buffered(toy, 3, combine, turns(toy)))


def test_a_job_is_cut_off_at_the_deadline():
    def combine(theta, buffer):
        heard = [one for one in buffer if turns(toy)[one[0]] <= 6.1]
        return theta + (discounted(heard).mean(0) if heard else 0)

    toy = Toy("fedbuff", CLOCK | {"clock.deadline": 6.1}, rounds=7)
    assert_follows(toy, buffered(toy, 2, combine, np.minimum(turns(toy), 6.1)))
    assert not all(info["present"].all() for info in toy.infos)


def test_fedasync():
    def combine(theta, buffer):
        [(_, age, _, end)] = buffer
        return theta + 0.6 / (1 + age) ** 0.5 * (end - theta)

    toy = Toy("fedasync", CLOCK | {"method.concurrency": 4}, rounds=12)
    assert_follows(toy, buffered(toy, 1, combine, turns(toy)))


def test_fedbuff_is_fedavg_where_all_speeds_are_equal():
    equal = {"data.samples_per_client": 24, "clock.latency": 1.0}
    toy, plain = Toy("fedbuff", equal | {"method.clients_per_round": 5}), Toy("fedavg", equal)
    assert_close(toy.models(), plain.models(), 1e-6)
    assert float(plain.infos[2]["round_seconds"]) == seconds(toy, 2)
    assert toy.sent(2) == plain.sent(2)


def test_successors_are_idle_and_may_end_within_their_round():
    lengths = np.exp(np.random.default_rng(0).normal(0, 1.5, 60)).astype(np.float32)
    clock, model = Clock(lengths, lengths, 0.0, None, lengths, lengths), {"round": jnp.array(0)}
    stored, now, seen, quick = arrivals.first(KEY, clock, 12, model), 0.0, set(), 0
    jobs = sorted((float(lengths[k]), k, 0) for k in stored["jobs"]["clients"].tolist())
    upcoming = jax.jit(lambda round, stored: arrivals.upcoming(KEY, round, clock, stored, 5))
    for round in range(40):
        busy = stored["jobs"]["clients"]
        idle = arrivals._idle(keys.derive(KEY, "successors", round), busy, 60, 5).tolist()
        assert len({*idle, *busy.tolist()}) == 17
        began, ended, found = now, {}, upcoming(round, stored)
        for successor in idle:
            now, k, ended[k] = heapq.heappop(jobs)
            born = round + (len(ended) == 5)
            heapq.heappush(jobs, (now + float(lengths[successor]), successor, born))
        fetched = stored["versions"]["round"][found.ended.places].tolist()
        assert dict(zip(found.ended.clients.tolist(), fetched, strict=True)) == ended
        assert float(found.seconds) == pytest.approx(now - began, abs=1e-4)
        stored = arrivals.stored_with(found, stored, {"round": round + 1})
        seen, quick = seen | set(idle), quick + len(set(idle) & set(ended))
    assert quick > 10
    assert len(seen) > 54


@pytest.mark.parametrize("attacker", [None, 2])
def test_ad_psgd(attacker):
    attack = {} if attacker is None else {"attack": {"name": "sign_flip", "clients": [attacker]}}
    speeds = SPEEDS * np.sqrt([2, 3, 5, 7, 11]) / 2  # no two events coincide
    clock = CLOCK | {"clock.samples_per_second": speeds}
    toy = Toy("ad_psgd", clock | attack | {"topology.name": "ring"}, rounds=14)
    models, held, jobs = toy.models(0), toy.models(0), np.zeros(5, int)

    def job(i, now):
        key = jax.random.fold_in(jax.random.fold_in(keys.derive(KEY, "partner"), i), jobs[i])
        j = toy.neighbours(0, i)[int(jax.random.randint(key, (), 0, 2))]
        swap = LATENCY + MODEL / min(RATES[i], RATES[j])
        return now + EPOCHS * toy.sizes[i] / speeds[i] + swap, i, j

    queue, now, ages = sorted(job(i, 0) for i in range(5)), 0.0, np.zeros(5, int)
    for round, info in enumerate(toy.infos):
        now += float(info["round_seconds"])
        ended = []
        while queue[0][0] <= now + 1e-4:
            time, i, j = heapq.heappop(queue)
            sent = {k: -models[k] if k == attacker else models[k].copy() for k in (i, j)}
            update = toy.sgd(held[i], i) - held[i]
            models[i], models[j] = (models[i] + sent[j]) / 2 + update, (models[j] + sent[i]) / 2
            assert info["staleness"][i] == ages[i]
            held[i], jobs[i], ages[i], ages[j] = models[i], jobs[i] + 1, 0, ages[j] + 1
            heapq.heappush(queue, job(i, time))
            ended.append(i)
        assert sorted(ended) == np.flatnonzero(info["ended"]).tolist()
        assert time == pytest.approx(now, abs=1e-4)
        assert toy.sent(round) == 2 * len(ended) * MODEL
        assert_close(toy.models(round + 1), models, 1e-5)
    assert jobs.sum() > 14
    assert jobs.min() > 0


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"name": "fedbuff", "concurrency": 6}, "at most the 5 clients"),
        ({"name": "krum", "concurrency": 4, "clients_per_round": 5}, "at least the 5"),
        ({"name": "fedbuff", "selection": "oort"}, "hears whoever comes next"),
        ({"name": "scaffold", "concurrency": 4}, "must not be stale"),
    ],
)
def test_refusals(method, message):
    with pytest.raises(InputError, match=message):
        build({"method": method}, data=toy_data())


def test_ad_psgd_refuses_one_way_links(tmp_path):
    (edges := tmp_path / "edges.txt").write_text("0 1\n1 0\n1 2\n")
    topology = {"name": str(edges), "directed": True}
    with pytest.raises(InputError, match="each edge both ways"):
        build({"method.name": "ad_psgd", "topology": topology}, data=toy_data())


_MEETINGS = {
    "top_k": {"compression.name": "top_k", "compression.share": 0.3, "network.dropout": 0.2},
    "backdoor": {"attack": {"name": "backdoor", "clients": 2}, "train.epochs": [1, 2, 1, 1, 3]},
    "tailored": {"attack": {"name": "optimal_ipm", "clients": 2}},
}


@pytest.mark.end_to_end
@pytest.mark.parametrize("name", ["fedbuff", "ad_psgd", *slow("fedasync")])
@pytest.mark.parametrize("meeting", ["top_k", *slow("backdoor", "tailored")])
def test_devices_lockstep_and_resuming_change_only_the_rounding(name, meeting, tmp_path):
    settings = SGD | _MEETINGS[meeting] | {"method.name": name, "clock.spread": 0.5, "rounds": 6}
    elsewhere = settings | {"compute.path": "accelerator", "compute.devices": 2}
    run_tiny(elsewhere | {"rounds": 2}, tmp_path)
    resumed, whole = run_tiny(elsewhere, tmp_path), run_tiny(settings)
    assert_close(resumed.models, whole.models, 1e-3)
    for found, wanted in zip(*map(without_seconds, (resumed.metrics, whole.metrics)), strict=True):
        assert found["simulated_seconds"] == pytest.approx(wanted["simulated_seconds"])
        assert found["bytes_sent"] == wanted["bytes_sent"]
