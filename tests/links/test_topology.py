import networkx as nx
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from lightyear_jax import InputError
from lightyear_jax.links.topology import TOPOLOGIES, TopologyOptions, draw
from tests.helpers import run_tiny, small_images
from tests.methods.toy import rows


def graphs(name, clients, rounds=1, seed=0, **options):
    """A list a round, with each client's list of the clients that it hears."""
    neighbours, mask = draw(TopologyOptions(str(name), **options), clients, rounds, seed)
    pairs = zip(neighbours, mask, strict=True)
    return [[ids[real].tolist() for ids, real in zip(*pair, strict=True)] for pair in pairs]


@given(st.sampled_from(TOPOLOGIES), st.integers(1, 30), st.integers(0, 29), st.integers(0, 99))
def test_graphs_are_simple_symmetric_and_of_their_kind(name, clients, degree, seed):
    degree %= clients
    assume(name != "regular" or clients * degree % 2 == 0)
    known = {
        "complete": nx.complete_graph(clients),
        "ring": nx.cycle_graph(clients) if clients > 2 else nx.path_graph(clients),
        "line": nx.path_graph(clients),
        "star": nx.star_graph(clients - 1),
    }
    for heard in graphs(name, clients, 3, seed, degree=degree, dynamic=True):
        edges = [(i, j) for i, ids in enumerate(heard) for j in ids]
        assert sorted(edges) == sorted({(j, i) for i, j in edges if i != j})
        if name in known:
            assert nx.is_isomorphic(nx.Graph(dict(enumerate(heard))), known[name])
        if name == "regular":
            assert set(map(len, heard)) == {degree}


@pytest.mark.parametrize("name", ["ring", "star", "regular", "erdos_renyi"])
def test_dynamic_graphs_change_and_do_not_depend_on_the_number_of_rounds(name):
    short, long = (graphs(name, 20, rounds, dynamic=True) for rounds in (2, 5))
    assert short == long[:2]
    assert any(graph != long[0] for graph in long)
    assert graphs(name, 20, 5) == long[:1]


def test_erdos_renyi_has_its_mean_degree():
    (heard,) = graphs("erdos_renyi", 2000, degree=6)
    assert np.mean(list(map(len, heard))) == pytest.approx(6, abs=0.25)


@pytest.mark.parametrize(
    "text",
    [
        "0 1\n1.0 2.0\n",
        "\ufeffsource;target\r\n\r\n0;1\r\n1;2",
        '# a line\n"0","1"\n1\t2 # end\n2,1\n',
        "0 1 {}\n1 2 {'colour': 'red'}\n",
        "0.000000000000000000e+00 1.000000000000000000e+00\n1.0e+00 2.0e+00\n",
        '# "a note\nfrom,to,note\n0,1,ok\n1,2,"a, b"\n',
    ],
)
def test_edge_lists_as_people_write_them(tmp_path, text):
    (tmp_path / "edges.csv").write_text(text)
    assert graphs(tmp_path / "edges.csv", 4) == [[[1], [0, 2], [1], []]]


@pytest.mark.parametrize(
    "text",
    ["0 1 0.5\n1 2 X\n", "0 1 {'weight': 0.5}\n1 2 {'weight': X}\n", "a,b,weight\n0,1,.5\n1,2,X\n"],
)
def test_weights_must_be_equal(tmp_path, text):
    (file := tmp_path / "edges.txt").write_text(text.replace("X", "5e-1"))
    assert graphs(file, 3) == [[[1], [0, 2], [1]]]
    for weight in ("0.0", "1.5"):
        file.write_text(text.replace("X", weight))
        with pytest.raises(InputError, match="weighs its edges"):
            graphs(file, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1\n1 4\n", "row 2.* from 0 to 3"),
        ("0 1 2\n", "row 1"),
        ("0.0 1.0 0.0\n1.0 0.0 1.0\n", "row 1"),
        ("about 0,1\n1,2\n", "row 1"),
        ("0,1\n#REF!,2\n", "row 2"),
        ("a,b\n", "no edges"),
    ],
)
def test_bad_edge_lists(tmp_path, text, message):
    (tmp_path / "edges.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        graphs(tmp_path / "edges.txt", 4)


@pytest.mark.parametrize(
    ("name", "clients", "degree", "message"),
    [
        ("regular", 7, 3, "No 3-regular graph on 7 clients"),
        ("regular", 4, 4, "needs more than 4 clients"),
        ("complete", 100_000, 5, "exceed the limit"),
    ],
)
def test_impossible_graphs(name, clients, degree, message):
    with pytest.raises(InputError, match=message):
        graphs(name, clients, degree=degree)


@pytest.mark.end_to_end
@pytest.mark.parametrize("method", ["dfedavg", "lightyear", "ntk_dfl"])
def test_nobody_is_influenced_by_a_non_neighbour(tmp_path, method):
    # Client 1 hears 0, but 0 hears nobody. 2 and 3 are a pair apart, and 4 is isolated.
    (tmp_path / "edges.txt").write_text("0 1\n2 3\n3 2\n")
    (tmp_path / "parts.json").write_text(str(np.arange(300).reshape(5, 60).tolist()))
    settings = {
        "method.name": method,
        "topology": {"name": tmp_path / "edges.txt", "directed": True},
        "data": {"partition": tmp_path / "parts.json", "mean": 0.3, "std": 0.3},
        "compute.devices": 2,
    }

    def models(inverted):
        x = small_images()["x"].copy()
        x[60 * inverted : 60 * (inverted + 1)] ^= 8
        return rows(run_tiny(settings, data={**small_images(), "x": x}).models)

    unchanged = models(inverted=9)
    for client, reached in {0: [0, 1], 1: [1], 4: [4]}.items():
        assert np.flatnonzero((models(client) != unchanged).any(1)).tolist() == reached
