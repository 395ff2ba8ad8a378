"""What a job may use of its machine, and who may read its cache."""

import os
import stat

import psutil
import pytest

from lightyear_jax.host import machine
from tests.data.files import grey, load

GB = 10**9
JOB = "system.slice/slurmstepd.scope/job_7"
LAYOUTS = {
    "a job's step, in version 2": (
        f"0::/{JOB}/step_0/user/task_0\n",
        {
            f"{JOB}/memory.max": GB,
            f"{JOB}/cpu.max": "50000 100000",
            f"{JOB}/step_0/memory.max": 2 * GB,
            f"{JOB}/step_0/user/task_0/memory.max": "max",
            f"{JOB}/step_0/user/task_0/cpu.max": "max 100000",
            "system.slice/other/memory.max": 1000,
        },
    ),
    "a job's step, in version 1": (
        "5:memory:/slurm/uid_1/job_7/step_0\n3:cpu,cpuacct:/slurm/job_7\n1:name=systemd:/\n0::/\n",
        {
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "memory/slurm/uid_1/job_7/memory.limit_in_bytes": GB,
            "cpu,cpuacct/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/slurm/job_7/cpu.cfs_quota_us": 100000,
            "cpu,cpuacct/slurm/job_7/cpu.cfs_period_us": 100000,
        },
    ),
    "a container": ("0::/docker/4f2a\n", {"memory.max": GB, "cpu.max": "100000 100000"}),
}


@pytest.fixture
def cgroups(monkeypatch, tmp_path):
    def lay_out(membership, files):
        for name, content in ({"membership": membership} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}".rstrip() + "\n")

    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    return lay_out


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_cgroup_around_the_process_limits_it(cgroups, layout):
    cgroups(*LAYOUTS[layout])
    assert (machine.ram_bytes(), machine.cores()) == (GB, 1)


@pytest.mark.usefixtures("cgroups")
def test_without_cgroups_it_has_the_whole_machine():
    assert machine.ram_bytes() == psutil.virtual_memory().total


@pytest.mark.parametrize("is_there", [False, True])
def test_copies_of_data_are_for_their_owner_alone(monkeypatch, tmp_path, is_there):
    monkeypatch.setenv("LIGHTYEAR_CACHE", str(tmp_path / "cache"))
    copies, before = tmp_path / "cache" / "decoded", os.umask(0)
    try:
        if is_there:
            copies.mkdir(parents=True)
        for name in "ab":
            grey(tmp_path / "scans" / name / "1.png", ord(name))
        load(tmp_path / "scans")
    finally:
        os.umask(before)
    assert {file.parent.parent for file in (tmp_path / "cache").rglob("*.npy")} == {copies}
    assert stat.S_IMODE(copies.stat().st_mode) == 0o700
