import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lightyear_jax import InputError, build
from lightyear_jax.data import shared_validation
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.splits import assign
from tests.data.files import load, noise

# Class 2 is absent, and class 4 has one image.
Y = np.repeat([0, 1, 3, 4], [300, 200, 99, 1])
DATA = {"x": noise(600, 2, 2), "y": Y}
DATASET = load(DATA)
BALANCED = load({"x": noise(4000, 2, 2), "y": np.arange(4000) % 10})
alphas = st.floats(-3, 6).map(lambda power: 10**power)
seeds = st.integers(0, 999)


def hands(dataset=DATASET, seed=0, **options):
    return assign(dataset, DataOptions(**options), seed).clients


@given(st.sampled_from(["iid", "dirichlet", "shards"]), alphas, st.integers(1, 60), seeds)
@example("dirichlet", 0.001, 60, 0)
@example("dirichlet", 1e6, 60, 0)
def test_partitions_are_disjoint_complete_and_never_too_small(partition, alpha, clients, seed):
    dealt = hands(seed=seed, partition=partition, alpha=alpha, clients=clients)
    assert len(dealt) == clients
    assert sorted(np.concatenate(dealt)) == list(range(600))
    assert min(map(len, dealt)) >= 10


@given(alphas, st.integers(1, 100), seeds)
@example(0.001, 100, 0)
def test_clients_of_one_size_draw_without_replacement(alpha, size, seed):
    dealt = hands(seed=seed, alpha=alpha, clients=6, samples_per_client=size)
    assert set(map(len, dealt)) == {size}
    assert len(set(np.concatenate(dealt))) == 6 * size


@pytest.mark.parametrize("size", [None, 50])
def test_alpha_sets_the_skew(size):
    def largest_share(alpha):
        dealt = hands(BALANCED, alpha=alpha, clients=10, samples_per_client=size)
        return np.mean([np.bincount(BALANCED.y[rows]).max() / len(rows) for rows in dealt])

    assert largest_share(0.001) > 0.7 > largest_share(1.0) > largest_share(1e6) < 0.2


def test_overlapping_clients_take_the_floor_of_their_shares():
    dealt = hands(BALANCED, partition="dirichlet_overlap", clients=50, samples_per_client=200)
    assert all(190 < len(set(rows)) == len(rows) <= 200 for rows in dealt)


def test_shards_hold_few_classes():
    dealt = hands(BALANCED, partition="shards", clients=20)
    assert max(len(set(BALANCED.y[rows])) for rows in dealt) == 2


def test_too_many_clients_are_refused_with_the_numbers():
    with pytest.raises(InputError, match=r"61 clients with 10 samples each need 610.* has 600"):
        hands(clients=61)


def test_splits_follow_their_shares():
    options = DataOptions(samples_per_client=64, split=(320, 128, 192))
    assert [len(split[0]) for split in assign(DATASET, options, 0).splits] == [32, 13, 19]


@given(st.sampled_from(["site", "iid", "dirichlet"]), seeds)
def test_a_patient_never_straddles_splits(partition, seed):
    rng = np.random.default_rng(seed)
    patient = rng.integers(80, size=600)
    dataset = load(DATA | {"patient": patient, "site": rng.integers(3, size=600)})
    found = assign(dataset, DataOptions(partition=partition, clients=3, holdout=0.1), seed)
    groups = [set(patient[np.concatenate(split)]) for split in (*found.splits, [found.holdout])]
    assert all(groups)
    assert sum(map(len, groups)) == len(set(patient))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[0, 600]]", "client 0 lists 600"),
        ("[[0], [1.5]]", "client 1 lists 1.5"),
        ("[[0, 0]]", "twice"),
        ("[[0], []]", "Client 1 has no training images"),
        ('{"0": [1]}', "must hold a JSON list"),
        ("[[0,]]", "not valid JSON"),
    ],
)
def test_bad_partition_files(tmp_path, text, message):
    (tmp_path / "parts.json").write_text(text)
    with pytest.raises(InputError, match=message):
        hands(partition=str(tmp_path / "parts.json"))


def test_sites_set_the_clients_and_a_conflict_is_refused():
    data = DATA | {"site": np.arange(600) % 3}
    assert build({"compute.devices": 1}, data=data)[1].clients == 3
    with pytest.raises(InputError, match=r"sites make 3 clients, but data\.clients = 8"):
        build({"data.clients": 8}, data=data)


def test_pixels_stay_integers_and_are_normalised_by_training_data_alone():
    data = DATA | {"x_test": np.full((50, 2, 2), 255, np.uint8), "y_test": Y[:50]}
    _, federation = build({"data.clients": 1, "compute.devices": 1}, data=data)
    train = np.asarray(federation.train.x[0, : federation.train.size[0]])
    assert train.dtype == np.uint8
    assert federation.global_test.mean.item() == pytest.approx(train.mean(), rel=1e-5)
    assert federation.test.std.item() == pytest.approx(train.std(), rel=1e-5)


def server_set(external=None, **options):
    options = DataOptions(**options)
    assignment = assign(BALANCED, options, 0)
    return assignment, *shared_validation.select(BALANCED, external, assignment, options, 0)


def test_the_server_validates_on_the_union_or_on_a_holdout():
    assignment, x, _ = server_set()
    np.testing.assert_array_equal(x, BALANCED.x[np.sort(np.concatenate(assignment.validation))])
    assignment, x, _ = server_set(holdout=0.1)
    np.testing.assert_array_equal(x, BALANCED.x[assignment.holdout])
    assert len(x) == 400
    assert not np.isin(assignment.holdout, np.concatenate(assignment.clients)).any()


def test_an_imbalanced_validation_set():
    counts = np.bincount(server_set(holdout=0.5, imbalance=0.1)[2])
    assert counts[-1] / counts[0] == pytest.approx(0.1, abs=0.02)


def test_an_external_validation_set_is_mapped_and_conformed():
    external = load({"x": noise(4, 8, 8, 3), "y": ["boot", "hat", "shirt", "boot"]})
    _, x, y = server_set(external, label_map={"boot": 9, "hat": "drop", "shirt": 6})
    assert (x.shape, y.tolist()) == ((3, 2, 2, 1), [9, 6, 9])
    with pytest.raises(InputError, match="class hat maps to no class"):
        server_set(external, label_map={"boot": 9, "shirt": 6})
