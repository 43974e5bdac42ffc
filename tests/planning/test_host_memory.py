"""Limits of cgroups, read from files that are laid out as Slurm and containers lay them out."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from trainers.devices.cpu import Cpu
from trainers.planning import host_memory

GIB = 2**30
V1_UNLIMITED = 9223372036854771712


def v1(limit, usage=0, cache=0):
    return {
        "memory.limit_in_bytes": limit,
        "memory.usage_in_bytes": usage,
        "memory.stat": f"inactive_file 7\ntotal_inactive_file {cache // 2}\ntotal_active_file {cache // 2}",
    }


def v2(limit, usage=0, cache=0):
    return {
        "memory.max": limit,
        "memory.current": usage,
        "memory.stat": f"anon 7\ninactive_file {cache // 2}\nactive_file {cache // 2}",
    }


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A host with 512 GiB, of which 400 are available. The result gives it cgroups."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=512 * GIB, available=400 * GIB))
    monkeypatch.setattr(host_memory, "PROC", tmp_path)

    def lay_out(membership, mounted_root, file_system, folders):
        (tmp_path / "cgroup").write_text(f"3:cpu,cpuacct:/elsewhere\n{membership}\n")
        (tmp_path / "mountinfo").write_text(
            "22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
            f"40 36 0:36 {mounted_root} {tmp_path}/mount rw,relatime shared:9 - {file_system}\n"
        )
        for folder, files in folders.items():
            (tmp_path / "mount" / folder).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (tmp_path / "mount" / folder / name).write_text(f"{content}\n")

    return lay_out


V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw,nsdelegate"
CASES = {
    "slurm_v2": (
        ("0::/slurm/job_7/step_0", "/", V2),
        {"slurm/job_7": v2(64 * GIB, 30 * GIB, cache=20 * GIB), "slurm/job_7/step_0": v2("max", 25 * GIB)},
        (64, 54),
    ),
    "slurm_v1": (
        ("4:memory:/slurm/job_7/step_0", "/", V1),
        {
            "": v1(V1_UNLIMITED, 100 * GIB),
            "slurm/job_7": v1(64 * GIB, 62 * GIB, cache=2 * GIB),
            "slurm/job_7/step_0": v1(32 * GIB, 8 * GIB),
        },
        (32, 4),
    ),
    "container_v2": (("0::/", "/", V2), {"": v2(16 * GIB, GIB)}, (16, 15)),
    "container_v1": (("4:memory:/docker/abc", "/docker/abc", V1), {"": v1(16 * GIB, GIB)}, (16, 15)),
    "over_its_limit": (("0::/", "/", V2), {"": v2(16 * GIB, 17 * GIB)}, (16, 0)),
    "only_a_limit": (("0::/", "/", V2), {"": {"memory.max": 16 * GIB}}, (16, 16)),
    "no_limit": (("0::/user", "/", V2), {"user": v2("max", GIB)}, (512, 400)),
    "anothers_mount": (("4:memory:/user", "/docker/abc", V1), {"": v1(16 * GIB)}, (512, 400)),
    "outside_the_namespace": (("0::/../user", "/", V2), {"": v2(16 * GIB)}, (512, 400)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_cgroup_counts(case, host):
    mount, folders, (total, available) = CASES[case]
    host(*mount, folders)
    assert (host_memory.total_bytes(), host_memory.available_bytes()) == (total * GIB, available * GIB)


def test_a_kernel_without_cgroups_has_the_hosts_memory(host):
    assert (host_memory.total_bytes(), host_memory.available_bytes()) == (512 * GIB, 400 * GIB)


def test_a_nodes_ranks_share_its_limit(host):
    host("0::/", "/", V2, {"": v2(16 * GIB, 4 * GIB)})
    device = Cpu(torch.device("cpu"), local_world_size=4)
    assert (device.host_bytes(), device.total_bytes(), device.free_bytes()) == (4 * GIB, 4 * GIB, 3 * GIB)
