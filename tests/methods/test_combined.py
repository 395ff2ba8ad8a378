"""All the parts of a real federation at once, and none of them."""

import jax
import pytest

from lightyear_jax import build
from lightyear_jax.config import loading, parsing
from tests import programs
from tests.helpers import (
    TINY,
    NormalisedCNN,
    assert_close,
    run_tiny,
    slow,
    small_images,
    traced_once,
    without_seconds,
)

COMMON = {
    "train": {"optimizer": "sgd", "lr": 0.05},
    "model": {"frozen": "Conv_0/kernel", "personal": "Batch*"},
    "network.dropout": 0.2,
    "network.link_loss": 0.2,
    "compression": {"name": "top_k", "share": 0.2},
}
SERVER = {
    "method": {"name": "fedyogi", "clients_per_round": 4},
    "privacy.clip": 0.1,
    "privacy.noise": 0.1,
}
PEERS = {"method.name": "lightyear_guarded", "topology": {"name": "ring", "dynamic": True}}


@pytest.mark.end_to_end
@pytest.mark.parametrize("path", ["cpu", *slow("accelerator")])
@pytest.mark.parametrize("own", [SERVER, PEERS], ids=["server", "peers"])
def test_they_resume_and_devices_change_only_rounding(tmp_path, own, path):
    def run(more=(), out=None):
        return run_tiny(COMMON | own | dict(more), out, model=NormalisedCNN)

    with traced_once():
        whole = run({"checkpoint.every": 2}, tmp_path)
        (tmp_path / "summary.json").unlink()
        (tmp_path / "checkpoints" / "3").rename(tmp_path / "checkpoints" / "partial")
        resumed = run({}, tmp_path)
        assert run({"seed": 1, "network.dropout": 0.3}).summary != whole.summary
    assert without_seconds(resumed.metrics) == without_seconds(whole.metrics)
    assert_close(resumed.models, whole.models, 0)
    other = run({"compute.devices": 2, "compute.path": path})
    assert_close(other.models, whole.models, 1e-5)
    assert other.metrics[-1]["bytes_sent"] == whole.metrics[-1]["bytes_sent"]


@pytest.mark.parametrize("name", ["fedavg", "dfedavg"])
def test_parts_that_are_off_leave_no_trace(name):
    off = {"network": {"dropout": 0, "link_loss": 0}, "compression.name": "none"}
    off |= {"model.frozen": [], "model.personal": [], "server": {"optimizer": "sgd", "lr": 1}}

    def described(settings):
        settings = TINY | {"method.name": name} | settings
        method, federation = build(settings, data=small_images())
        state = jax.eval_shape(method.init, programs.KEY, federation)
        digest = loading.load(parsing.load(settings, data=small_images())).digest
        return str(programs.traced(method, federation)), {*state.per_client, *state.shared}, digest

    assert described(off) == described({})
    assert described(off)[1] <= {"model", "memory", "optimizer"}
