"""launcher=ssh, against real sshd on two hosts."""

import os
import shutil
import signal
import subprocess

import pytest

from launchers import ssh
from tests.support import faults, runs, warm
from trainers.config.errors import ConfigError
from trainers.run.run_files import saved_steps

on_cluster = pytest.mark.launch


@on_cluster
def test_two_hosts_train_what_one_process_does(cluster, small, witness, one_process):
    env = witness.env | {"HCCL_IF_IP": "10.99.0.1", "NCCL_HOSTID": "login"}
    result = cluster.command(*small, "hw=cpu", *cluster.ssh, *witness.words, cwd=witness.cwd, env=env)
    witness.check(result, ranks=2)
    assert not any(one["env"].keys() & {"HCCL_IF_IP", "NCCL_HOSTID"} for one in witness.seen())
    assert [(one["host"], one["env"]["RANK"]) for one in witness.seen()] == [("node1", "0"), ("node2", "1")]
    assert "node2: 1 x cpu, shares it" in result.stdout and "step 3/3" in result.stdout
    runs.assert_same(witness.folder, one_process)


@on_cluster
def test_hosts_with_their_own_disks_resume_from_the_first(cluster, small, one_process, tmp_path):
    shutil.copytree(runs.here(tmp_path / "begun", *small, "train.steps=1"), cluster.private_of("node2") / "run")
    (tmp_path / "hosts").write_text("\ufeff# first\r\nroot@node2:2222 slots=1\r\n\r\nnode1  # second\r\n")
    words = [*cluster.ssh[:-1], "launcher.hostfile=hosts", f"output_dir={cluster.private}/run"]
    result = cluster.command(*small, "hw=cpu", *words, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "node1: 1 x cpu, does not share it" in result.stdout and "resuming after step 1" in result.stdout
    runs.assert_same(cluster.private_of("node2") / "run", one_process)
    assert "Loading the data" in (cluster.private_of("login") / "run/logs/node1/rank-1.log").read_text()


@on_cluster
def test_resume_moves_a_run_to_the_hosts_and_a_fork_stays_on_them(cluster, small, one_process, tmp_path):
    runs.here(tmp_path / "run", *small, "train.steps=1")
    for step, words in ((1, cluster.ssh), (2, ["output_dir=fork"])):
        result = cluster.command("resume", "run", f"train.steps={step + 1}", *words, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        assert "node2: 1 x cpu, shares it" in result.stdout and f"resuming after step {step}" in result.stdout
    assert [row["world_size"] for row in runs.metrics(tmp_path / "fork")] == [1, 2, 2]
    runs.assert_same(tmp_path / "fork", one_process)


@on_cluster
def test_no_worker_outlives_a_killed_launcher(cluster, small, tmp_path):
    words = [*small, "hw=cpu", "algo=grpo", "train.steps=100000", *cluster.ssh]
    with cluster.start(*words, cwd=tmp_path, env=warm.COLD) as process:
        try:
            assert any(line.startswith("step 1/") for line in process.stdout)
            assert all(len(cluster.python_processes(node)) >= 4 for node in ("node1", "node2"))
            assert (cluster.listening("node1"), cluster.listening("node2")) == ({"10.99.0.2"}, {"10.99.0.3"})
        finally:
            os.kill(process.pid, signal.SIGKILL)
    assert cluster.is_idle()


@on_cluster
def test_workers_save_and_stop_when_the_launcher_falls_silent(cluster, sft, tmp_path):
    words = [*sft, "hw=cpu", "train.steps=100000", "checkpoint.every=0", "hw.timeout_minutes=0.1", "output_dir=run"]
    with cluster.start(*words, *cluster.ssh, cwd=tmp_path) as process:
        try:
            assert any(line.startswith("step 1/") for line in process.stdout)
            os.kill(process.pid, signal.SIGSTOP)
            assert cluster.is_idle(seconds=60) and saved_steps(tmp_path / "run")
        finally:
            process.kill()


@on_cluster
def test_a_worker_killed_on_one_host_restarts_the_job_from_its_checkpoint(cluster, small, one_process, tmp_path):
    words = [*cluster.ssh, faults.target("rollout", "Killed"), "launcher.max_restarts=1", "checkpoint.every=1"]
    result = cluster.command(*small, "hw=cpu", *words, "output_dir=run", cwd=tmp_path, env={"EVENTS": str(tmp_path)})
    assert result.returncode == 0 and "warning: node2: Rank 1 was killed" in result.stdout, result.stderr
    assert "Restart 1 of 1" in result.stdout and "resuming after step 2" in result.stdout
    runs.assert_same(tmp_path / "run", one_process)


@on_cluster
def test_a_failure_on_one_host_stops_the_other(cluster, small, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import socket\nassert socket.gethostname() != 'node2', 'no licence'\ndef score(**_): pass\n"
    )
    result = cluster.command(
        *small, "hw=cpu", *cluster.ssh, "reward.function=mine.py:score", "launcher.max_restarts=3", cwd=tmp_path
    )
    assert (
        runs.mistake(result).startswith("error: node2: ")
        and "no licence" in result.stderr
        and "Restart" not in result.stdout
    )
    assert cluster.is_idle(seconds=0) and not list(tmp_path.glob("outputs/*"))


@on_cluster
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["launcher.hosts=[node1,node2:23]"], "Cannot start on node2:23: ssh: connect to host node2 port 23"),
        (["launcher.hosts=[node1,10.99.0.9]"], "Cannot start on 10.99.0.9: ssh: connect to host"),
        (["launcher.hosts=[node1,10.99.0.3]"], "Host key verification failed. Log in there once"),
        (["hw=dtk8"], "The set-up script /opt/dtk/env.sh is missing"),
        (["launcher.port=2222"], "node1: Cannot use port 2222: Address already in use"),
        (["launcher.python=/absent/python"], "launcher.python=/absent/python is not a program here"),
        (["hw.interface=ib0"], "hw.interface=ib0 has no IPv4 address here. Choose from lo, eth0"),
    ],
    ids=["refused", "no route", "unknown key", "vendor script", "taken port", "interpreter", "interface"],
)
def test_a_fault_is_named_before_any_worker_starts(words, message, cluster, small, tmp_path):
    result = cluster.command(*small, "hw=cpu", *cluster.ssh, *words, cwd=tmp_path)
    assert message in runs.mistake(result) and "Loading" not in result.stdout
    assert cluster.is_idle(seconds=5) and not list(tmp_path.glob("outputs/*"))


@on_cluster
def test_hosts_must_have_the_same_data_and_code(cluster, small, rows_file, tmp_path):
    words = [*small, "hw=cpu", *cluster.ssh, f"data.train={cluster.private}/rows.jsonl"]
    shutil.copy(rows_file, cluster.private_of("node1"))
    assert "rows.jsonl is missing on node2. Copy it from node1" in runs.mistake(cluster.command(*words, cwd=tmp_path))
    (cluster.private_of("node2") / "rows.jsonl").write_text(rows_file.read_text().replace("9", "8"))
    assert "rows.jsonl on node2 differs from that on node1" in runs.mistake(cluster.command(*words, cwd=tmp_path))

    for package in ("launchers", "trainers"):
        shutil.copytree(runs.ROOT / package, cluster.private_of("node2") / package)
    with (cluster.private_of("node2") / "trainers/loop.py").open("a") as file:
        file.write("# changed\n")
    result = cluster.command(*words, cwd=tmp_path, env={"PYTHONPATH": f"{cluster.private}:{runs.ROOT}"})
    assert "node2 has other code than this machine, in trainers/loop.py." in runs.mistake(result)


def test_a_host_that_is_this_machine_keeps_its_own_address():
    script = "\n".join([*ssh._exports({"HCCL_IF_IP": "10.0.0.1"}), "printenv HCCL_IF_IP"])
    assert subprocess.check_output(["bash", "-c", script], text=True) == "10.0.0.1\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hostfile_may_have_a_byte_order_mark(encoding, tmp_path):
    (tmp_path / "hosts").write_text("a\r\nb\r\n", encoding=encoding)
    first, second = runs.previewed("launcher=ssh", f"launcher.hostfile={tmp_path / 'hosts'}")[
        "Connections"
    ].splitlines()
    assert first.endswith("-- a bash -s") and second.endswith("-- b bash -s")


def test_ports_identity_and_options_are_keys_and_host_keys_are_left_alone():
    keys = ["launcher.ssh_port=22", "launcher.identity=/my key", "launcher.options=[ProxyJump=gate,BatchMode=no]"]
    first, second = runs.previewed("launcher=ssh", "launcher.hosts=a,me@b:2200", *keys)["Connections"].splitlines()
    assert first.startswith("ssh -i '/my key' -p 22 -o ProxyJump=gate -o BatchMode=no -o BatchMode=yes")
    assert "-p 2200" in second and second.endswith("-- me@b bash -s") and "HostKey" not in first


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs hosts"),
        (["launcher.hosts=[-oProxyCommand=x]"], "is not a host"),
        (["launcher.hosts=[a;b]"], "is not a host"),
        (["hw=cuda8", "launcher.hosts=[a,a]"], "listed twice"),
        (["launcher.hostfile=absent"], "Cannot read launcher.hostfile"),
        (["launcher.hostfile=hosts"], "line 1 has slots=8, and hw.devices is 1"),
        (["launcher.hostfile=hosts", "hw=cuda8"], "line 2 is not `host`"),
        (["launcher.hosts=[a]", "launcher.nodes=2"], "no effect without launcher=slurm"),
    ],
)
def test_mistakes_in_the_hosts(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hosts").write_text("a slots=8\nb c\n")
    with pytest.raises(ConfigError, match=message):
        runs.previewed("launcher=ssh", *words)
