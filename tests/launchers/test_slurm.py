"""launcher=slurm, against a real controller and two nodes."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import time
from unittest import mock

import pytest

from launchers import allocation, sbatch
from launchers.node import folder, status
from tests.support import faults, runs, warm
from trainers.config.errors import ConfigError

on_cluster = pytest.mark.launch
TWO_NODES = ["hw=cpu", "launcher=slurm", "launcher.nodes=2"]


def script(*words):
    return next(iter(runs.previewed("launcher=slurm", *words).values()))


def queue(cluster):
    return cluster.call("squeue", "--noheader", "--format=%j").split()


def wait_for_an_empty_queue(cluster):
    deadline = time.monotonic() + 60
    while queue(cluster):
        assert time.monotonic() < deadline
        time.sleep(0.2)


@on_cluster
def test_two_nodes_train_what_one_process_does(cluster, small, witness, one_process):
    name = "my \"job\" --hold # $(touch ran) \\ 'x'"
    words = [*small, *TWO_NODES, *witness.words, "slurm.time=10", "slurm.partition=main", f"slurm.job_name={name}"]
    site = {"SBATCH_JOB_NAME": "the site's", "SBATCH_EXPORT": "NONE", "HCCL_IF_IP": "10.99.0.2"}
    site |= {"SQUEUE_PARTITION": "another", "SQUEUE_ACCOUNT": "another", "SQUEUE_NAMES": "another"}
    result = cluster.command(*words, cwd=witness.cwd, env=witness.env | site)
    witness.check(result, ranks=2)
    assert [(one["host"], one["env"]["SLURM_JOB_NAME"]) for one in witness.seen()] == [("node1", name), ("node2", name)]
    assert [one["env"].get("HCCL_IF_IP") for one in witness.seen()] == ["10.99.0.2", None]
    assert "step 3/3" in result.stdout and "srun --nodes=2" in (witness.folder / "job.sbatch").read_text()
    runs.assert_same(witness.folder, one_process)
    noted = (witness.folder / "logs/commands.log").read_text().splitlines()[1].removeprefix("python -m trainers")
    again = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {noted}"], text=True).split("\0")[:-1]
    with contextlib.chdir(witness.cwd), mock.patch.dict(os.environ, witness.env):
        assert runs.job(*again).config == runs.job(*words).config


@on_cluster
def test_the_warning_of_the_time_limit_saves_and_requeues(cluster, small, one_process, tmp_path):
    words = [*small, *TWO_NODES, faults.target("rollout", "Endless"), "checkpoint.every=0", "output_dir=run"]
    with cluster.start(*words, cwd=tmp_path, env={"EVENTS": str(tmp_path)}) as process:
        try:
            faults.wait_for_event(tmp_path, process)
            # As the directive has Slurm send it, which it would check for only twice a minute.
            assert "#SBATCH --signal=B:USR1@150" in (tmp_path / "run/job.sbatch").read_text()
            cluster.call("scancel", "--batch", "--signal=USR1", (tmp_path / "run/logs/slurm.id").read_text())
            stdout, stderr = process.communicate(timeout=300)
        finally:
            process.kill()
    assert (
        process.returncode == 0
        and "queued again. It is saved at step 2." in stdout
        and "resuming after step 2" in stdout
    ), stderr
    runs.assert_same(tmp_path / "run", one_process)


@on_cluster
def test_scancel_saves(cluster, sft, tmp_path):
    words = [*sft, "hw=cpu", "launcher=slurm", "train.steps=999999", "checkpoint.every=0", "output_dir=run"]
    words.append(faults.target("algo", "SlowToStop"))
    with cluster.start(*words, cwd=tmp_path, env={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "0"} | warm.COLD) as process:
        try:
            assert any(line.startswith("step 1/") for line in process.stdout)
            cluster.call("scancel", (tmp_path / "run/logs/slurm.id").read_text())
            process.communicate(timeout=120)
        finally:
            process.kill()
    wait_for_an_empty_queue(cluster)
    log = (tmp_path / "run/logs/slurm.log").read_text()
    assert f"It is saved at step {runs.summary(tmp_path / 'run')['steps']}." in log, log[-1000:]


@on_cluster
def test_resume_then_a_signal_that_saves_then_the_script_by_hand(cluster, small, one_process, tmp_path):
    run = runs.here(tmp_path / "run", *small, "train.steps=1")
    (tmp_path / "mine.py").write_text(
        "from tests.support.faults import Endless\nclass Resumed(Endless):\n    rollouts = 1  # before the resume\n"
    )
    words = ["resume", "run", *TWO_NODES, "train.steps=3", "checkpoint.every=0", "rollout._target_=mine.py:Resumed"]
    with cluster.start(*words, cwd=tmp_path, env={"EVENTS": str(tmp_path)}) as process:
        try:
            faults.wait_for_event(tmp_path, process)
            cluster.call("scancel", "--signal=TERM", (run / "logs/slurm.id").read_text())
            stdout, stderr = process.communicate(timeout=120)
        finally:
            process.kill()
    assert "resuming after step 1" in stdout and "It is saved at step 2." in stderr, stderr
    wait_for_an_empty_queue(cluster)

    env = os.environ | warm.environment(runs.ROOT) | {"EVENTS": str(tmp_path)}
    subprocess.run([*cluster.enter("login", run), "sbatch", "job.sbatch"], env=env, check=True)
    wait_for_an_empty_queue(cluster)
    assert "resuming after step 2" in (run / "logs/slurm.log").read_text()
    assert [row["world_size"] for row in runs.metrics(run)] == [1, 2, 2]
    runs.assert_same(run, one_process)


@on_cluster
def test_doctor_inside_an_allocation_uses_srun(cluster, tmp_path):
    result = cluster.command("doctor", "launcher=slurm", cwd=tmp_path, under=["salloc", "--quiet", "--nodes=2"])
    assert result.returncode == 0, result.stderr
    assert re.findall(r"^node +(\w+)", result.stdout, re.MULTILINE) == ["node1", "node2"]
    assert re.search(r"All-reduce over 2 ranks on gloo: 16 MiB in [\d.]+ ms", result.stdout)
    assert "torch 2." in result.stdout and "No problem found" in result.stdout
    assert not list(tmp_path.rglob("job.sbatch"))


@on_cluster
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["slurm.partition=gpu"], "sbatch refuses the job: invalid partition specified: gpu"),
        (["slurm.directives.no_such_option=1"], "unrecognized option '--no-such-option=1'"),
        (
            ["hw=dtk8", "slurm.gres=none", "slurm.cpus_per_task=1"],
            "node1: The set-up script /opt/dtk/env.sh is missing",
        ),
        (["launcher.port=2222"], "node1: Cannot use port 2222"),
    ],
    ids=["partition", "directive", "vendor script", "taken port"],
)
def test_a_fault_is_named(words, message, cluster, small, tmp_path):
    assert message in runs.mistake(cluster.command(*small, *TWO_NODES, *words, cwd=tmp_path))
    wait_for_an_empty_queue(cluster)


@on_cluster
def test_a_sweep_is_queued_at_once_and_ctrl_c_cancels_it(cluster, small, tmp_path):
    words = ["-m", *small, *TWO_NODES, "slurm.directives.hold=true", "seed=1,2,3", "output_dir=all"]
    earlier = runs.here(tmp_path / "all/0", *small, "seed=1", "train.steps=1")
    (tmp_path / "all/jobs.json").write_text('{"0": "seed=1"}')
    with cluster.start(*words, cwd=tmp_path, env={"SCANCEL_PARTITION": "another"}) as process:
        try:
            submitted = (line for line in process.stdout if "Submitted" in line)
            assert len(list(zip(range(3), submitted, strict=False))) == 3
            assert sorted(queue(cluster)) == ["dapo-0", "dapo-1", "dapo-2"]
            second = cluster.command(*small, *TWO_NODES, "output_dir=all/1", "launcher.detach=true", cwd=tmp_path)
            assert re.search(r"Slurm job \d+ is using", runs.mistake(second))
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
    wait_for_an_empty_queue(cluster)
    assert runs.summary(earlier)["status"] == "finished"  # Its job never began.


@on_cluster
def test_a_detached_job_its_folder_and_a_copy_of_that(cluster, small, tmp_path):
    def submit(name, *more):
        words = [*small, *TWO_NODES, "train.steps=4", "launcher.detach=true", f"output_dir={name}", *more]
        return cluster.command(*words, cwd=tmp_path)

    run, copy = runs.here(tmp_path / "run", *small), tmp_path / "copy"
    assert "It asks for nodes=2, cpus-per-task=1, partition=gpu" in runs.mistake(submit("run", "slurm.partition=gpu"))
    assert runs.summary(run)["status"] == "finished" and not (run / "job.sbatch").exists()
    job_id = re.search(r"scancel (\d+)", submit("run", "slurm.directives.hold=true").stdout)[1]
    assert queue(cluster) == ["dapo"] and runs.summary(run)["status"] == "queued"

    shutil.copytree(run, copy)
    by_hand = subprocess.check_output([*cluster.enter("login", copy), "sbatch", "--parsable", "job.sbatch"], text=True)
    assert submit("copy", "hw.setup_scripts=absent.sh").returncode == 0  # though the id in it is a live job's
    cluster.call("scontrol", "release", by_hand.strip())
    cluster.call("scancel", job_id)
    wait_for_an_empty_queue(cluster)
    assert "This script belongs to the run in" in (copy / "logs/slurm.log").read_text()
    assert runs.summary(run)["steps"] == 3 and runs.summary(copy)["status"] != "finished"


@on_cluster
def test_a_script_submitted_by_hand_spares_a_live_run_and_asks_for_its_secrets(cluster, small, tmp_path):
    def by_hand():
        # `sbatch --wait` would look after 2, 10 and 42 seconds.
        job_id = subprocess.check_output(
            [*cluster.enter("login", run), "sbatch", "--parsable", "job.sbatch"], text=True
        )
        deadline = time.monotonic() + 120
        while job_id.strip() in cluster.call("squeue", "--noheader", "--format=%i").split():
            assert time.monotonic() < deadline
            time.sleep(0.2)
        return (run / "logs/slurm.log").read_text().splitlines()[-1]

    def prepare(*more):
        job = runs.job(*small, *TWO_NODES, f"output_dir={run}", *more)
        (run / "logs/job.json").write_text(json.dumps(job.to_json()))
        (run / "job.sbatch").write_text(sbatch.script(job, allocation.srun(2)))

    run = runs.here(tmp_path / "run", *small)
    prepare()
    with folder.claim(run):
        status.write(run, "running")
        assert "Another run is using" in by_hand()
    assert runs.summary(run)["status"] == "running" and not (run / "logs/slurm.id").exists()
    prepare("hw.env.HF_TOKEN=hush")
    held = [*cluster.enter("login", run), "sbatch", "--parsable", "--hold", "job.sbatch"]
    (run / "logs/slurm.id").write_text(waiting := subprocess.check_output(held, text=True).strip())
    assert "hw.env.HF_TOKEN is <hidden>" in by_hand()
    assert runs.summary(run)["status"] == "running" and (run / "logs/slurm.id").read_text() == waiting
    cluster.call("scancel", waiting)
    assert "hw.env.HF_TOKEN is <hidden>" in by_hand() and runs.summary(run)["status"] == "failed"


def test_the_script_asks_for_what_the_keys_say():
    keys = ["slurm.time=72:00:00", "slurm.mem_per_cpu=8G", "slurm.account=007", "slurm.directives.exclusive=true"]
    lines = script("hw=cuda8", "launcher.nodes=4", *keys, "slurm.directives.constraint=a100|h100").splitlines()
    wanted = "nodes=4 gres=gpu:8 cpus-per-task=32 time=72:00:00 mem-per-cpu=8G account=007 exclusive"
    assert {f"#SBATCH --{option}" for option in [*wanted.split(), 'constraint="a100|h100"']} <= set(lines)
    assert "--gres=npu:16" in script("hw=ascend16") and "--gres" not in script("hw=cpu")
    for limit, warning in (("4", 60), ("2:40", 40), ("0:08:00", 120), ("1-0", 150)):
        assert f"--signal=B:USR1@{warning}\n" in script(f"slurm.time={limit}")
    assert "hunter22" not in script("slurm.directives.container_image=docker://me:hunter22@registry/image")
    assert "--cpus-per-task=32" in script("hw=auto", "slurm.gres=gpu:a100:8")
    assert "--gres" not in script("hw=cuda8", "slurm.directives.gpus_per_node=8")


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("slurm.account=a\n#SBATCH --hold", "has a line break"),
        ("slurm.directives.nodes=3", "the launcher's to set"),
        ("slurm.directives.out=x", "the launcher's to set"),
        ("slurm.directives.N=3", "not a long option"),
    ],
)
def test_mistakes_in_the_directives(word, message):
    with pytest.raises(ConfigError, match=message):
        script(word)
