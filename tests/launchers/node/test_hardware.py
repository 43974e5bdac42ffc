"""Profiles. No accelerator is at hand, so what torch says of its devices is given."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from launchers.node import environment, hardware
from tests.support import hccl, runs
from trainers.config.errors import ConfigError
from trainers.config.stored import to_dict
from trainers.devices import get_device
from trainers.engines import zero
from trainers.run import versions


def settled(monkeypatch, found, *words):
    monkeypatch.setattr(hardware, "query_devices", lambda: found)
    job = runs.job(*words)
    hardware.detect(job.config)
    return job


def variables(*words, present=None, nodes=1, first_device=0):
    return environment.additions(runs.job(*words), present or {}, nodes, first_device)


@pytest.mark.parametrize("profile", ["cuda8", "rocm8", "dtk8", "ascend8", "cpu"])
def test_auto_becomes_the_profile_of_what_it_finds(profile, monkeypatch):
    found = ("cuda", 0) if profile == "cpu" else (profile[:-1], 8)
    auto, named = (to_dict(settled(monkeypatch, found, f"hw={hw}", "output_dir=x").config) for hw in ("auto", profile))
    del auto["hw"]["setup_scripts"], named["hw"]["setup_scripts"]
    assert auto == named


@pytest.mark.parametrize(
    ("build", "env", "expected"),
    [
        ("hip = None", {}, ("cuda", 4)),
        ("hip = '6.3'", {}, ("rocm", 4)),
        ("hip = '6.3'", {"DTKROOT": "/opt/dtk"}, ("dtk", 4)),
        ("npu", {}, ("ascend", 16)),
    ],
)
def test_the_probe_tells_the_builds_of_torch_apart(build, env, expected, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(
        f"print('[a banner]', end='')\nclass version: {build if 'hip' in build else 'hip = None'}\n"
        "class cuda: device_count = lambda: 4\nclass npu: device_count = lambda: 16\n"
    )
    if build == "npu":
        (tmp_path / "torch_npu.py").touch()
    for name, value in {"PYTHONPATH": str(tmp_path), **env}.items():
        monkeypatch.setenv(name, value)
    assert hardware.query_devices() == expected


@pytest.mark.parametrize(
    ("version", "has_driver", "count"),
    [("2.9.0+cpu", True, 0), ("2.9.0+cu128", False, 0), ("2.9.0+cu128", True, 4), ("2.9.0+metax3", False, 4)],
)
def test_torch_is_imported_only_if_it_may_see_a_device(version, has_driver, count, tmp_path, monkeypatch):
    if not has_driver and (Path("/dev/nvidiactl").exists() or environment.locate("libcuda.so.1")):
        pytest.skip("This machine has a driver.")
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text(f"__version__ = {version!r}\nhip = None\n")
    (tmp_path / "torch/__init__.py").write_text("from . import version\nclass cuda: device_count = lambda: 4\n")
    if has_driver:
        (tmp_path / "libcuda.so.1").symlink_to(environment.locate("libutil.so.1"))  # Any library will load.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    assert hardware.query_devices() == ("cuda", count)


@pytest.mark.parametrize(
    ("found", "words", "message"),
    [
        (("cuda", 4), ["hw=cuda8"], "torch sees 4 .*. Use hw.devices=4"),
        (("rocm", 8), ["hw=cuda8"], "Use hw=rocm8"),
        (("ascend", 8), ["hw=auto", "optim=adamw_8bit"], "no kernels for Ascend"),
        (("ascend", 8), ["hw=ascend8", "model.quantize=nf4", "model.lora.rank=2"], "no kernels for Ascend"),
    ],
)
def test_a_profile_that_does_not_fit_is_refused(found, words, message, monkeypatch):
    with pytest.raises(ConfigError, match=message):
        settled(monkeypatch, found, *words)


def test_a_torch_that_is_too_old_is_named_and_a_vendors_early_build_is_not(monkeypatch):
    monkeypatch.setattr(versions, "installed", lambda: {"torch": "2.9.0a0+145a3a7.nv25.10"})
    with pytest.raises(ConfigError, match=r"sees 0 \(.* has torch 2.9.0a0.*that there is torch_npu"):
        settled(monkeypatch, ("cuda", 0), "hw=ascend8")
    monkeypatch.setattr(versions, "installed", lambda: {"torch": "2.5.1+das.opt1.dtk25041"})
    with pytest.raises(ConfigError, match=r"has torch 2.5.1\+das.*, and 2.9 or later is needed"):
        settled(monkeypatch, ("dtk", 8), "hw=dtk8")


def test_a_variable_that_is_set_beats_the_profile_but_not_the_command_line():
    present = {"NCCL_DEBUG": "INFO", "PYTORCH_ALLOC_CONF": "x"}
    assert variables("hw=cuda8").keys() >= {"NCCL_DEBUG", "PYTORCH_CUDA_ALLOC_CONF"}
    assert not variables("hw=cuda8", present=present).keys() & {"NCCL_DEBUG", "PYTORCH_CUDA_ALLOC_CONF"}
    assert variables("hw=cuda8", "hw.env.NCCL_DEBUG=TRACE", present=present)["NCCL_DEBUG"] == "TRACE"
    assert "PYTORCH_NPU_ALLOC_CONF" not in variables("hw=ascend8", "hw.env.PYTORCH_ALLOC_CONF=x")
    assert not any("ALLOC" in name for name in variables("hw=rocm8") | variables("hw=dtk8"))


def test_the_network_is_set_up_only_across_nodes():
    alone = variables("hw=cuda8", "hw.interface=ib0", present={"NCCL_SOCKET_IFNAME": "ib0"})
    assert "NCCL_IB_TIMEOUT" not in alone and alone["NCCL_SOCKET_IFNAME"] == alone["GLOO_SOCKET_IFNAME"] == "lo"
    assert variables("hw=cuda8", "hw.env.NCCL_SOCKET_IFNAME=ib0")["NCCL_SOCKET_IFNAME"] == "ib0"
    assert variables("hw=cuda8", nodes=2)["NCCL_SOCKET_IFNAME"] == "^docker0,lo"
    assert variables("hw=cuda8", "hw.interface=ib0", nodes=2)["NCCL_SOCKET_IFNAME"] == "ib0"


def test_one_hosts_address_is_refused_as_a_variable_for_all():
    with pytest.raises(ConfigError, match=r"HCCL_IF_IP=192.0.2.1 is another host's address.*hw.interface"):
        environment.forget_other_hosts(runs.job("hw=ascend8", "hw.env.HCCL_IF_IP=192.0.2.1").config.hw)


def test_path_lists_are_prepended_to():
    words = ["hw=dtk8", "hw.env.LD_LIBRARY_PATH=/blas"]
    assert variables(*words)["LD_LIBRARY_PATH"] == "/blas"
    assert variables(*words, present={"LD_LIBRARY_PATH": "/lib"})["LD_LIBRARY_PATH"] == "/blas:/lib"


def test_two_jobs_on_an_ascend_node_get_their_own_devices_and_ports(monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,5,6,7")
    hw = runs.job("hw=ascend8").config.hw
    environment.confine(hw, [2, 3])
    assert os.environ["ASCEND_RT_VISIBLE_DEVICES"] == "6,7"
    ports = [variables("hw=ascend8", first_device=first) for first in (0, environment.first_device(hw))]
    assert [one["HCCL_IF_BASE_PORT"] for one in ports] == ["24703", "24895"]
    assert [one["LCAL_COMM_ID"] for one in ports] == ["127.0.0.1:27001", "127.0.0.1:27193"]


def test_a_library_is_looked_up():
    assert Path(environment.locate("libutil.so.1")).is_file() and environment.locate("libabsent.so.2") is None


def test_the_group_outlasts_hccls_own_timeout(monkeypatch):
    npu = get_device(type("Place", (), {"type": "npu"})())
    assert npu.group_timeout(1200) > 1836 and runs.CPU.group_timeout(1200) == 1200


@pytest.mark.parametrize(
    ("words", "queue", "seconds"),
    [
        ("", "2", "1200"),
        ("rollout=vllm hw.timeout_minutes=0.5", "1", "120"),
        ("rollout=vllm rollout.options.enforce_eager=true hw.timeout_minutes=600", "2", "7200"),
        ("rollout=vllm hw.env.TASK_QUEUE_ENABLE=2 hw.env.HCCL_CONNECT_TIMEOUT=300", "2", "300"),
        ("rollout=vllm hw=auto", "1", "1200"),
    ],
)
def test_ascends_variables_follow_the_sampler_and_the_timeout(words, queue, seconds, monkeypatch):
    job = settled(monkeypatch, ("ascend", 8), "hw=ascend8", *words.split())
    added = environment.additions(job, {}, nodes=1)
    assert (added["TASK_QUEUE_ENABLE"], added["HCCL_CONNECT_TIMEOUT"]) == (queue, seconds)


def test_auto_precision_goes_by_a_hip_devices_architecture(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    device = get_device(torch.device("cuda", 0))
    emulating = ["gfx803", "gfx900", "gfx906:sramecc+:xnack-", "gfx90c", "gfx1030"]
    native = ["gfx908", "gfx90a:sramecc+:xnack-", "gfx928", "gfx936", "gfx942", "gfx950", "gfx1100", "gfx1201"]
    for name in emulating + native:
        monkeypatch.setattr(torch.cuda, "get_device_properties", mock.Mock(return_value=mock.Mock(gcnArchName=name)))
        assert device.resolve_precision("auto") == ("bf16" if name in native else "fp32"), name


@pytest.mark.parametrize(("version", "count"), [("5.17.0", 0), ("5.27.1+vendor", 0), ("5.100.0", 1), ("6.0.dev0", 1)])
def test_a_newer_transformers_gets_a_notice(version, count, monkeypatch):
    monkeypatch.setattr(versions, "installed", lambda: {"transformers": version, "deepspeed": "9.0"})
    notices = hardware.detect(runs.job().config)
    assert [notice.partition(",")[0] for notice in notices] == [f"transformers {version} is newer than 5.27.1"] * count


def test_a_newer_deepspeed_gets_a_notice_from_its_engine(monkeypatch, caplog):
    monkeypatch.setitem(
        sys.modules, "deepspeed", mock.MagicMock(__version__="0.21.0", ops=mock.Mock(__compatible_ops__={}))
    )
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setattr(dist, "get_backend", lambda: "gloo")
    zero._import_deepspeed.__wrapped__("cpu")
    assert "deepspeed 0.21.0 is newer than 0.20.3" in caplog.text


def test_the_newest_tested_versions_are_the_pinned_ones():
    pins = (runs.ROOT / "constraints.txt").read_text().split()
    assert {f"{library}=={version}" for library, version in versions.NEWEST_TESTED.items()} <= set(pins)


def test_a_site_beats_recipes_and_yields_to_the_command_line(tmp_path, monkeypatch):
    (tmp_path / "site.yaml").write_text(
        "use: {launcher: slurm}\nslurm: {partition: gpu, time: 72:00:00, account: 007}\noptim: {lr: 1e-4}\n"
        "launcher: {hosts: [a]}\nhw: {interface: ib0, env: {NCCL_IB_HCA: mlx5, A: off, B: 1.10}}\n"
    )
    monkeypatch.setenv("TRAINERS_SITE", str(tmp_path / "site.yaml"))
    job = runs.job("experiment=dapo_lora_qwen3_8b", "slurm.partition=debug")
    config = job.config
    assert (config.launcher.name, config.optim.lr, config.hw.env["NCCL_IB_HCA"]) == ("slurm", 1e-4, "mlx5")
    assert (config.slurm.partition, config.slurm.time, config.slurm.account) == ("debug", "72:00:00", "007")
    assert (
        job.notes["site"] == str(tmp_path / "site.yaml") and runs.job("launcher=local").config.launcher.name == "local"
    )
    assert (config.hw.env["A"], config.hw.env["B"]) == ("off", "1.10")
    mistakes = {
        "slurm: {partiton: a}": "Did you mean slurm.partition",
        "hw: dtk8": "use: {hw: dtk8}",
        "slurm.qos: a": "slurm: {qos: ",
    }
    for text, message in mistakes.items():
        (tmp_path / "site.yaml").write_text(text)
        with pytest.raises(ConfigError, match=message):
            runs.job()
    (tmp_path / "site.yaml").unlink()
    with pytest.raises(ConfigError, match="Cannot read the site's file"):
        runs.job()


def test_the_guard_on_collectives_refuses_what_hccl_lacks(monkeypatch):
    hccl.refuse_what_it_lacks(monkeypatch.setattr)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_reduce(torch.ones(1))
        for call in (
            lambda: dist.all_reduce(torch.ones(1, dtype=torch.float64)),
            lambda: dist.all_reduce(torch.ones(1, dtype=torch.int64), dist.ReduceOp.BOR),
            lambda: dist.gather(torch.ones(1), [torch.ones(1)]),
        ):
            with pytest.raises(AssertionError, match="HCCL has no"):
                call()
    finally:
        dist.destroy_process_group()
