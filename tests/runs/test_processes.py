"""Checks that need processes of their own."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
import tomllib
import zipfile
from functools import partial
from itertools import chain

import pytest

from lightyear_jax import load
from lightyear_jax.runs.storing.folder import RunFolder
from tests.helpers import (
    ROOT,
    assert_close,
    finish,
    flat,
    read_lines,
    run_tiny,
    start,
    start_python,
    without_seconds,
)


@pytest.mark.slow
def test_two_fresh_processes_agree_exactly(tiny_file, tmp_path):
    words = [
        "attack.name=dynamic",
        "attack.clients=2",
        "topology.name=ring",
        "topology.dynamic=true",
    ]
    for name in "12":
        fresh = {
            "PYTHONHASHSEED": name,
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path / f"cache{name}"),
        }
        finish(start("run", tiny_file, *words, "--out", tmp_path / name, environment=fresh))
    one, two = load(tmp_path / "1"), load(tmp_path / "2")
    assert without_seconds(one.metrics) == without_seconds(two.metrics)
    assert (flat(one.models) == flat(two.models)).all()


@contextlib.contextmanager
def two_hosts(*words, caches=None, start=start):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = [f"compute.coordinator={address}", "compute.processes=2", "compute.devices=2"]
    cluster.append("compute.local_devices=0")
    direct = {"no_proxy": "127.0.0.1", "JAX_COMPILATION_CACHE_DIR": ""}
    own = [direct | ({"LIGHTYEAR_CACHE": caches / str(n)} if caches else {}) for n in (0, 1)]
    hosts = [start(*words, *cluster, f"compute.process={n}", environment=own[n]) for n in (0, 1)]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()


STOPS_ON_ONE_HOST = """
import sys, tomllib, os, jax
from lightyear_jax import run
from lightyear_jax.config.dotted import parse_overrides

os.chdir(sys.argv[1])
config = tomllib.load(open("tiny.toml", "rb")) | parse_overrides(sys.argv[2:])
try:
    run(config, "run", callback=lambda line: 1 / (1 - jax.process_index()))
except (ZeroDivisionError, RuntimeError) as error:
    print(repr(error))
print(run(config, "run", callback=lambda line: jax.process_index() == 1).summary["status"])
"""


@pytest.mark.slow
def test_a_callback_on_one_host_stops_both(tiny_file, tmp_path):
    with two_hosts(tmp_path, start=partial(start_python, STOPS_ON_ONE_HOST)) as hosts:
        first, second = map(finish, hosts)
    assert "raised on another host" in first
    assert "ZeroDivisionError" in second
    assert all("stopped" in output for output in (first, second))
    assert load(tmp_path / "run").summary["round"] == 2


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    "method",
    [
        "lightyear",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("scaffold", "ntk_dfl")),
    ],
)
def test_two_hosts_on_loopback_equal_one(lightyear, tiny_file, tmp_path, method):
    words = [
        "run",
        tiny_file,
        f"method.name={method}",
        "eval.details=true",
        "--out",
        tmp_path / "run",
    ]
    lightyear(*words, "rounds=1")
    with two_hosts(*words, caches=tmp_path / "caches") as hosts:
        leader, follower = map(finish, hosts)
    assert not list(tmp_path.glob("caches/*/compiled")), "a host would start without the others"
    assert "Done at round 3" in leader
    assert "Done" not in follower
    assert len(list((tmp_path / "run" / "checkpoints" / "3").rglob("ocdbt.process_*"))) == 2
    found, wanted = load(tmp_path / "run"), run_tiny({"method.name": method})
    assert len(found.metrics) == 3
    *_, overall = (row for row in RunFolder(tmp_path / "run").details["scores"] if not row["class"])
    assert overall["accuracy"] == pytest.approx(found.summary["global"])
    assert_close(found.models, wanted.models, 1e-3 if method == "ntk_dfl" else 1e-4)


LATE = """
import sys, time
from lightyear_jax import cli
from lightyear_jax.data import splits

assign = splits.assign
splits.assign = lambda *given: time.sleep(40 * ("compute.process=1" in sys.argv)) or assign(*given)
sys.exit(cli.main())
"""


@pytest.mark.slow
def test_a_host_may_be_late_with_its_data(tiny_file, tmp_path):
    words = ["run", tiny_file, "--out", tmp_path / "run"]
    with two_hosts(*words, start=partial(start_python, LATE)) as hosts:
        leader, _ = map(finish, hosts)
    assert "Done at round 3" in leader


@pytest.mark.end_to_end
def test_sigterm_to_one_host_saves_and_stops_both(tiny_file, tmp_path):
    log = tmp_path / "run" / "metrics.jsonl"
    words = ["rounds=1000000", "eval.every=1000", "method.name=local", "--out", log.parent]
    with two_hosts("run", tiny_file, *words) as hosts:
        while hosts[0].poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.1)
        hosts[1].terminate()
        for host in hosts:
            finish(host, 143)
    assert (log.parent / "checkpoints" / str(len(read_lines(log))) / "index.json").exists()


@pytest.mark.slow
def test_the_check_of_a_device_runs_on_a_cpu(tmp_path):
    table = tmp_path / "table.md"
    clean = {key: value for key, value in os.environ.items() if not key.startswith("JAX_NUM")}
    subprocess.run(["make", "check-device", f"ARGS=--out {table}"], cwd=ROOT, env=clean, check=True)
    assert re.search(r"^\| NTK-DFL, MLP( \| [^|]+){6} \|$", table.read_text(), re.MULTILINE)


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "lightyear_jax", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "sweep" in done.stdout
    assert not re.search(r"\| +(jax|numpy)$", done.stderr, re.MULTILINE)


@pytest.mark.slow
def test_the_oldest_dependencies_that_we_allow_work(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        project["optional-dependencies"][name] for name in ("medical", "parquet", "tensorboard")
    ]
    floors = [
        re.sub(r">=([\d.]+).*", r"==\1", one) for one in chain(project["dependencies"], *extras)
    ]
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    install = [
        tmp_path / "bin" / "pip",
        "install",
        "--quiet",
        "--no-compile",
        "pytest",
        "hypothesis",
    ]
    subprocess.run([*install, *floors], check=True)
    tests = ["data", "report", "network", "runs/test_resume.py", "stages/test_privacy.py"]
    command = [tmp_path / "bin" / "python", "-m", "pytest", "-m", "not slow", "-k", "not tfds"]
    subprocess.run([*command, *(f"tests/{name}" for name in tests)], cwd=ROOT, check=True)
    fetching = ["check", "model.name=resnet18", "model.pretrained=timm/resnet18.a1_in1k"]
    fresh = os.environ | {"HF_HOME": str(tmp_path / "hub")}
    subprocess.run([*command[:2], "lightyear_jax", *fetching], cwd=ROOT, env=fresh, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp_path, route):
    def call(*words):
        clean = {key: value for key, value in os.environ.items() if not key.startswith("JAX")}
        subprocess.run(words, cwd=tmp_path, env=clean, check=True)

    source = f"git+{ROOT.as_uri()}"
    if route == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--outdir", ".", ROOT)
        (source,) = tmp_path.glob("*.whl")
        assert any("bundled/LICENSE" in name for name in zipfile.ZipFile(source).namelist())
    call(sys.executable, "-m", "venv", "env")
    call("env/bin/pip", "install", "--quiet", "--no-compile", source)
    call("env/bin/lightyear", "run", "--out", "run")
    assert load(tmp_path / "run").summary["honest_mean"] > 0.75
