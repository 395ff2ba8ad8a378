"""The environment, which must be set before JAX starts, and fixtures that many tests share."""

import atexit
import gc
import os
import re
import shutil
import tempfile
from importlib import metadata
from pathlib import Path

# The tests' time goes into compiling, which these flags make up to four times faster.
_QUICK_COMPILER = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_cpu_use_fusion_emitters=false" if metadata.version("jaxlib").startswith("0.10.") else "",
]
PLATFORM = os.environ.get("LIGHTYEAR_TEST_PLATFORM", "cpu")
if PLATFORM != "cpu":  # the workers share one card, and the oracles need its full float32
    _QUICK_COMPILER = ["--xla_gpu_autotune_level=0"]
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_DEFAULT_MATMUL_PRECISION="highest")
gc.set_threshold(100_000)  # tracing makes many small objects, and few cycles
os.environ.setdefault("XLA_FLAGS", " ".join(_QUICK_COMPILER))
if "PYTEST_XDIST_WORKER" not in os.environ:  # workers and subprocesses inherit all of this
    _scratch = Path(tempfile.mkdtemp(prefix="lightyear-tests-"))
    atexit.register(shutil.rmtree, _scratch, ignore_errors=True)
    os.environ.update(
        JAX_PLATFORMS=",".join(dict.fromkeys([PLATFORM, "cpu"])),
        JAX_NUM_CPU_DEVICES="8",
        JAX_NUMPY_RANK_PROMOTION="raise",
        JAX_COMPILATION_CACHE_DIR=str(_scratch / "compiled"),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.05",
        LIGHTYEAR_CACHE=str(_scratch / "cache"),
        LIGHTYEAR_FASHION_MNIST_URL=(_scratch / "no-downloads").as_uri(),
        LIGHTYEAR_FEMNIST_URL=str(_scratch / "no-downloads"),
        LIGHTYEAR_MEDMNIST_URL=str(_scratch / "no-downloads"),
        TFDS_DATA_DIR=str(_scratch / "tfds"),
        NO_GCE_CHECK="true",
    )

import jax
import numpy as np
import pytest
import tomli_w
from hypothesis import settings

from lightyear_jax import InputError, cli
from lightyear_jax.data.readers import ready_made
from tests.helpers import ROOT, TINY, small_images

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except InputError as error:
        if PLATFORM != "cpu" and re.match(r"compute.devices = \d+, and JAX has", str(error)):
            pytest.skip("it needs more devices")
        raise


@pytest.fixture
def users_precision():
    """JAX's own precision of products, which is TF32 on a GPU, in place of the oracles'."""
    with jax.default_matmul_precision(None):
        yield


@pytest.fixture
def ring(monkeypatch):
    """Peers' models go round the devices, as they do when they are large."""
    monkeypatch.setattr("lightyear_jax.runs.placing.placement._MOST_GATHERED_BYTES", 0)


@pytest.fixture
def tiny_file(tmp_path):
    """A config file of `TINY`, beside its images."""
    np.savez(tmp_path / "images.npz", **small_images())
    path = tmp_path / "tiny.toml"
    path.write_text(tomli_w.dumps(TINY | {"data.source": "images.npz"}))
    return path


@pytest.fixture
def lightyear(capsys):
    """Runs the command in this process, and returns its status, output and errors."""

    def command(*words):
        capsys.readouterr()
        status = cli.main(list(map(str, words)))
        return status, *capsys.readouterr()

    return command


@pytest.fixture
def real_data():
    if not os.environ.get("LIGHTYEAR_TEST_DATA"):
        pytest.skip("LIGHTYEAR_TEST_DATA is not set")
    return Path(os.environ["LIGHTYEAR_TEST_DATA"])


@pytest.fixture
def torch_python():
    if not (python := ROOT / ".venv-torch" / "bin" / "python").exists():
        pytest.skip("`make test-slow` installs PyTorch")
    return python


@pytest.fixture
def gpu_compiler():
    if not (ROOT / ".venv-compiler" / "installed").exists():
        pytest.skip("`make test-slow` installs XLA's GPU compiler")


@pytest.fixture
def full_fashion_mnist():
    if not ready_made.DEBIAN.is_dir():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")


@pytest.fixture
def figures(monkeypatch):
    """Each figure that is saved, by its file's stem."""
    from matplotlib.figure import Figure

    saved, save = {}, Figure.savefig

    def keep(figure, path, **options):
        saved[Path(path).stem] = figure
        save(figure, path, **options)

    monkeypatch.setattr(Figure, "savefig", keep)
    return saved


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("lightyear_jax.reporting.figures.Figures.write", lambda *_: [])
