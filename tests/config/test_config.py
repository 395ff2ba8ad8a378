import tomllib

import jax
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from lightyear_jax import InputError, build
from lightyear_jax.config import dotted, parsing
from lightyear_jax.methods.catalogue import METHODS
from lightyear_jax.runs.placing import compiled
from lightyear_jax.stages.attacks.catalogue import ATTACKS
from tests.helpers import TINY, flat, small_images


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.lrr=0.1", "Unknown key train.lrr. Did you mean train.lr?"),
        ("lr=0.1", "Did you mean train.lr?"),
        ("trian.lr=0.1", "Did you mean train?"),
        ("method.taus=0.1", "Did you mean method.tau?"),
        ("method.name=fedavgg", "Did you mean fedavg?"),
        ("method.name=fedavg method.tau=0.5", "Unknown key method.tau for fedavg"),
        ("model.name=resnet", "Did you mean resnet"),
        ("data.source=fashion_minst", "Did you mean fashion_mnist?"),
        ("data.partition=dirichlett", "Did you mean dirichlet?"),
        ("topology.name=rign", "Did you mean ring?"),
        ("rounds=many", "rounds = 'many' is not valid. Give a whole number"),
        ("rounds=2.5", "Give a whole number"),
        ("rounds=true", "Give a whole number"),
        ("rounds=-1", "at least 0"),
        ("train.lr=-1", "train.lr = -1 is not valid. Give a number, at least 0"),
        ("train.lr=nan", "train.lr"),
        ("train.optimizer=adamm", "Did you mean adam?"),
        ("train=1", "train is a table"),
        ("data.split=[0.5,0.2,0.2]", "sum to 1"),
        ("data.split=[1,0,0]", "No client has the 3 validation samples"),
        ("data.clients=10000001", "at most 10,000,000"),
        ("data.clients=5000", "need 50,000, and the data has 8,000"),
        ("data.size=20000", "at most 16,384"),
        ("attack.name=noise", "has no attackers. Set attack.clients"),
        ("attack.clients=2", "but no attack"),
        ("attack.name=noise attack.clients=8", "8 of 8 clients attack"),
        ("attack.name=noise attack.clients=[1,8]", "distinct ids from 0 to 7"),
        ("topology.name=regular data.clients=7", "No 5-regular graph on 7 clients"),
        ("method.name=scaffold train.optimizer=adam", "plain SGD"),
        ("method.name=fedavg method.clients_per_round=9", "sample 9 clients, and there are 8"),
        ("method.name=fedvg data.split=[1,0,0]", "needs shared validation data"),
        ("method.layer=haed", "Did you mean head?"),
        ("model.name=unet", "Choose a model for this task"),
        ("eval.metric=dice", "dice does not apply"),
        ("compute.devices=64", "compute.devices = 64, and JAX has 8"),
        ("compute.memory=0.001", "The run needs about"),
        ("compute.processes=2", "To join a cluster"),
        ("absent.toml", "Cannot read absent.toml"),
        ("rounds=2 oops", "Write key=value"),
    ],
)
def test_bad_input_gets_one_message_before_anything_compiles(
    lightyear, tmp_path, monkeypatch, words, message
):
    monkeypatch.delattr(compiled, "_compile")
    status, output, errors = lightyear("run", *words.split(), "--out", tmp_path / "run")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors
    assert not (tmp_path / "run").exists()


def test_a_config_as_people_type_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "configs").mkdir()
    (tmp_path / "edges.txt").touch()
    lines = [
        *("\ufeff[train]", "lr = 1", "weight_decay = 1e-3", "optimizer = 'SGD'"),
        *("[method]", "name = 'FedAvg'", "[data]", "source = '~/scans'"),
        *("[topology]", r"name = '..\edges.txt'"),
    ]
    (tmp_path / "configs" / "a.toml").write_bytes("\r\n".join(lines).encode())
    found = parsing.load("~/configs/a.toml")
    assert (found.train.lr, found.train.weight_decay, found.train.optimizer) == (1, 0.001, "sgd")
    assert (found.method.name, found.data.source) == ("fedavg", str(tmp_path / "scans"))
    assert found.topology.name == str(tmp_path / "edges.txt")


def test_overrides_as_people_type_them():
    words = ["method.name=NTK-DFL", "train.lr=1e-3", "data.alpha=.5", "topology.dynamic=True"]
    words += ["train.augment=[flip,crop]", "attack.name=nan", "attack.clients=[0, 3]"]
    found = parsing.load(None, dotted.parse_overrides(words))
    assert (found.method.name, found.train.lr, found.data.alpha) == ("ntk_dfl", 0.001, 0.5)
    assert (found.topology.dynamic, found.train.augment) == (True, ("flip", "crop"))
    assert (found.attack.head.name, found.attack.head.clients) == ("nan", (0, 3))


@given(
    st.fixed_dictionaries(
        {
            "method.name": st.sampled_from(list(METHODS)),
            "attack.name": st.sampled_from(list(ATTACKS)[1:]),
            "attack.clients": st.integers(1, 7) | st.just([0, 2]),
        },
        optional={
            "seed": st.integers(0, 2**32 - 1),
            "train.lr": st.floats(0, 10),
            "train.optimizer": st.sampled_from(["sgd", "adamw"]),
            "train.class_weights": st.just("balanced") | st.lists(st.floats(0, 9), max_size=3),
            "data.size": st.integers(1, 99) | st.just([4, 6]),
            "data.partition": st.sampled_from(["iid", "shards", "dirichlet_overlap"]),
            "model.name": st.sampled_from(["cnn", "unet", "vit"]),
            "topology.name": st.sampled_from(["regular", "ring"]),
        },
    )
)
def test_a_resolved_config_round_trips(given_settings):
    resolved = parsing.parse(given_settings).dotted_keys()
    again = parsing.load(tomllib.loads(tomli_w.dumps(dotted.nest(resolved))))
    assert again.dotted_keys() == resolved
    assert not again.given & again.ignored


def test_an_ignored_train_key_gets_a_warning():
    with pytest.warns(UserWarning, match=r"without effect .* ntk_dfl: train\.epochs"):
        build(TINY | {"method.name": "ntk_dfl", "train.epochs": 5}, data=small_images())


def test_methods_share_their_split_graph_attackers_and_initial_weights():
    def drawn(name, seed=0):
        own = {"method.name": name, "seed": seed, "topology.name": "regular", "topology.degree": 2}
        own |= {"attack.name": "noise", "attack.clients": 2}
        method, federation = build(TINY | own, data=small_images())
        models = method.client_models(jax.jit(method.init)(jax.random.key(seed), federation))
        return [federation.train.x, federation.attackers, models, federation.graph]

    peers, kernels, other_seed = drawn("lightyear"), drawn("ntk_dfl"), drawn("lightyear", 1)
    with pytest.warns(UserWarning, match="topology"):
        assert (flat(drawn("fedavg")) == flat(peers[:3])).all()
    assert (flat(peers) == flat(kernels)).all()
    assert all((flat(a) != flat(b)).any() for a, b in zip(peers, other_seed, strict=True))


def test_invalid_toml_names_its_line(tmp_path):
    (tmp_path / "a.toml").write_text("[method]\nname = fedavg\n")
    with pytest.raises(InputError, match=r"line 2.* Text needs quotes"):
        parsing.load(tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("deep.toml", "nested too deeply"),
        ("data.partition=deep.json", "nested too deeply"),
        ("a." * 2000 + "a={b=1}", "nested too deeply"),
        ("data.split=[1e308,1e308,1]", "is not valid"),
        ("topology.name=regular topology.dynamic=true rounds=1000000", "over the limit"),
        ("model.name=vit model.depth=1000000", "at most 200"),
        ("model.name=cnn model.channels=[2,2,2,2,2,2]", "halves the images more often"),
        ("model.hidden=1000000000000", "needs about"),
        (
            "data.clients=9000000 data.partition=dirichlet_overlap data.samples_per_client=8000",
            "would take",
        ),
    ],
    ids=range(9),
)
def test_absurd_input_is_refused(lightyear, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "deep.toml").write_text("a = " + "[" * 5000 + "]" * 5000)
    (tmp_path / "deep.json").write_text("[" * 100_000 + "]" * 100_000)
    status, _, errors = lightyear("check", *words.split())
    assert status == 2
    assert message in errors
