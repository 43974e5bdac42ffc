"""A run survives signals, kills, a full disk, a lack of memory and bad gradients, or says why it cannot."""

import multiprocessing
import os
import random
import signal
import subprocess
import time

import psutil
import pytest
import torch

from tests.support import cluster, faults, runs
from trainers.algorithms.rl.online import OnlineAlgorithm
from trainers.algorithms.supervised import Supervised
from trainers.commands import train
from trainers.config.errors import RunError
from trainers.distributed.peers import Peers
from trainers.run.run_files import saved_steps

launch = pytest.mark.launch


def test_kills_at_random_moments_lose_nothing(small, tmp_path):
    words = [*small, "algo=ppo", "train.steps=12", "checkpoint.every=1", "checkpoint.keep=1", "optim.schedule=cosine"]
    words += [f"data.eval={runs.ROOT}/tests/support/held_out.jsonl", "eval.every=3", "eval.max_rows=2"]
    whole, folder = runs.here(tmp_path / "whole", *words), tmp_path / "killed"
    config, rng, cut_saves = runs.prepare(folder, words).config, random.Random(0), 0
    step_seconds = runs.metrics(whole)[-1]["timing/all"]
    for attempt in range(8):
        before = saved_steps(folder)
        child = multiprocessing.get_context("fork").Process(target=train.run, args=(config, runs.CPU, Peers(), {}))
        child.start()
        while child.is_alive() and saved_steps(folder)[-1:] == before[-1:]:  # so that each attempt gets somewhere
            time.sleep(0.001)
        if attempt % 2:
            time.sleep(rng.uniform(0, step_seconds))
        while attempt % 2 == 0 and child.is_alive() and not list(folder.glob("checkpoints/.*.partial")):
            pass
        time.sleep(rng.uniform(0, 0.004))
        child.kill()
        child.join()
        cut_saves += bool(list(folder.glob("checkpoints/.*.partial")))
    assert cut_saves and runs.summary(folder)["status"] == "running"
    runs.assert_same(runs.here(folder, *words), whole, tolerance=0)
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step-12"]


def test_a_signal_during_an_evaluation_loses_neither_the_step_nor_the_evaluation(sft, tmp_path, monkeypatch):
    words = [*sft, f"data.eval={runs.ROOT}/tests/support/held_out.jsonl", "eval.every=1", "checkpoint.every=0"]
    real, calls = Supervised.evaluate, []

    def evaluate(*arguments):
        calls.append(1)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(*arguments)

    monkeypatch.setattr(Supervised, "evaluate", evaluate)
    folder = runs.here(tmp_path / "stopped", *words)
    assert runs.summary(folder)["status"] == "interrupted" and saved_steps(folder) == [2]
    runs.assert_same(runs.here(folder, *words), runs.here(tmp_path / "whole", *words), tolerance=0)


def test_a_signal_between_a_rollout_and_its_updates_loses_no_prompt(small, tmp_path, monkeypatch):
    words, real, calls = [*small, "algo=grpo", "checkpoint.every=0"], OnlineAlgorithm.store_reference_log_probs, []

    def store_reference_log_probs(*arguments):
        calls.append(1)
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        real(*arguments)

    monkeypatch.setattr(OnlineAlgorithm, "store_reference_log_probs", store_reference_log_probs)
    folder = runs.here(tmp_path / "stopped", *words)
    assert saved_steps(folder) == [1]
    runs.assert_same(runs.here(folder, *words), runs.here(tmp_path / "whole", *words), tolerance=0)


def test_a_full_disk_leaves_the_checkpoint_before(sft, tmp_path, caplog):
    cluster.require()
    caplog.set_level("INFO", "trainers")
    words, disk = [*sft, "checkpoint.every=1", "checkpoint.keep=1"], tmp_path / "disk"
    whole = runs.here(tmp_path / "whole", *words)
    size = sum(path.stat().st_size for path in whole.glob("checkpoints/**/*.*"))
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={int(1.6 * size)}", "none", disk], check=True)
    try:
        with pytest.raises(RunError, match=r"Cannot write the checkpoint .*No space.* step 1 is whole"):
            runs.here(disk, *words)
        subprocess.run(["mount", "-o", f"remount,size={10 * size}", disk], check=True)
        runs.assert_same(runs.here(disk, *words), whole, tolerance=0)
        assert "Those after step 1 are taken again" in caplog.text
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@launch
def test_a_slow_rollout_outlasts_the_timeout_and_sigterm_saves_in_the_middle_of_it(small, tmp_path):
    words = [*small, "algo=grpo", "checkpoint.every=0", "output_dir=run"]
    slow = ["hw=cpu2", faults.target("rollout", "Endless"), "hw.timeout_minutes=0.05"]
    # With these, a plain torchrun would kill its workers at once after a signal, and unpickle from its store.
    env = {"EVENTS": str(tmp_path), "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "0", "PET_RDZV_BACKEND": "c10d"}
    with runs.start(*words, *slow, cwd=tmp_path, env=env) as process:
        try:
            faults.wait_for_event(tmp_path, process)
            time.sleep(11)  # longer than a rank waits for others that show no progress
            assert process.poll() is None
            family = runs.started_by(process)
            sockets = [one for member in family for one in member.net_connections("tcp")]
            listening = [one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN]
            assert listening == ["127.0.0.1"] * 5  # the store, and on each rank gloo for tensors and for hosts
            for member in [process, *family]:  # as Slurm does
                member.terminate()
            _, stderr = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 130 and "Interrupted. It is saved at step 2" in stderr
    assert runs.summary(tmp_path / "run")["status"] == "interrupted"
    words.append("rollout._target_=trainers.rollout.builtin.BuiltinSampler")
    runs.assert_same(runs.here(tmp_path / "run", *words), runs.here(tmp_path / "whole", *words))


@launch
def test_a_save_that_outlasts_the_grace_time_harms_nothing(sft, tmp_path):
    sft = [*sft, faults.target("algo", "OnAHangingDisk")]
    folder = runs.here(tmp_path / "run", *sft, "train.steps=1")
    words = [*sft, "hw=cpu", "train.steps=999999", "checkpoint.every=0", "output_dir=run"]
    with runs.start(*words, "launcher.grace_seconds=2", cwd=tmp_path, env={"DISK_HANGS": "1"}) as process:
        try:
            assert any(line.startswith("step 3/") for line in process.stdout)
            process.send_signal(signal.SIGINT)
            _, stderr = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 130 and "It is saved at step 1" in stderr and list(folder.glob("checkpoints/.*"))
    assert "No new checkpoint could be saved: a worker was killed, as after launcher.grace_seconds=2." in stderr
    runs.assert_same(runs.here(folder, *sft, "checkpoint.every=0"), runs.here(tmp_path / "whole", *sft), tolerance=0)


@launch
def test_a_signal_that_reaches_one_rank_late_does_not_disturb_the_stop(sft, tmp_path):
    words = [*sft, "hw=cpu2", faults.target("algo", "SignalledLate"), "output_dir=run"]
    result = runs.command(*words, cwd=tmp_path)
    assert result.returncode == 130 and "It is saved at step 2" in result.stderr, result.stderr


@launch
def test_a_hung_rank_is_named_with_its_stack(sft, tmp_path):
    words = [*sft, "hw=cpu2", "engine=mesh", faults.target("algo", "Hanging"), "hw.timeout_minutes=0.1"]
    result = runs.command(*words, "output_dir=run", cwd=tmp_path)
    assert result.returncode == 1 and result.stderr.startswith("error: Rank 1 has made no progress for ")
    assert "waiting for a lock" in result.stderr and runs.summary(tmp_path / "run")["status"] == "failed"
    assert "failed" in (tmp_path / "run/report.html").read_text()


@launch
def test_a_killed_worker_is_the_error_that_is_read_last(small, tmp_path):
    words = [*small, "hw=cpu2", "algo=grpo", faults.target("rollout", "Killed")]
    result = runs.command(*words, cwd=tmp_path, env={"EVENTS": str(tmp_path)})
    assert result.returncode == 1 and result.stderr.startswith("error: Rank 1 was killed")


@pytest.fixture(scope="module")
def on_two(small, sft, tmp_path_factory):
    root, grpo = tmp_path_factory.mktemp("faults"), [*small, "algo=grpo"]
    planned = {
        "tight": [*grpo, faults.target("algo", "Tight"), faults.target("rollout", "TightSampler")],
        "too tight to record": [*grpo, faults.target("algo", "TooTight")],
        "too tight to train": [*grpo, faults.target("algo", "TooTight"), "algo.kl_coef=0"],
        **{
            engine: [*sft, f"engine={engine}", faults.target("algo", "Poisoned")]
            for engine in ("ddp", "zero1", "zero2", "zero3", "mesh")
        },
    }
    runs.on_ranks(2, {root / name: words for name, words in planned.items()})
    return root


@launch
def test_out_of_memory_on_one_rank_changes_no_result(on_two, small, tmp_path):
    runs.assert_same(on_two / "tight", runs.here(tmp_path, *small, "algo=grpo"))
    log = (on_two / "tight/log-1.txt").read_text()
    assert "as if train.micro_tokens=" in log and "sequences at once" in log


@launch
@pytest.mark.parametrize("name", ["too tight to record", "too tight to train"])
def test_all_ranks_skip_an_update_that_one_has_no_memory_for(name, on_two):
    assert [(row["updates"], row["skipped_updates"]) for row in runs.metrics(on_two / name)] == [(1, 0), (0, 1), (1, 0)]
    assert "skipped on all ranks: one sequence does not fit" in (on_two / name / "log-0.txt").read_text()


@launch
@pytest.mark.parametrize("engine", ["ddp", "zero1", "zero2", "zero3", "mesh"])
def test_all_ranks_skip_a_gradient_that_is_not_finite_on_one(engine, on_two, sft, tmp_path):
    assert [row["skipped_updates"] for row in runs.metrics(on_two / engine)] == [0, 1, 0]
    expected = runs.here(tmp_path, *sft, faults.target("algo", "Omitting"))
    torch.testing.assert_close(runs.weights(on_two / engine), runs.weights(expected), atol=5e-5, rtol=0)


@launch
def test_out_of_memory_under_a_sharded_engine_fails_with_advice_and_is_not_retried(small, tmp_path):
    words = [*small, "hw=cpu2", "engine=mesh", "algo=grpo", faults.target("algo", "Tight"), "launcher.max_restarts=2"]
    result = runs.command(*words, cwd=tmp_path)
    assert result.returncode == 1 and "Restart" not in result.stdout
    assert result.stderr.startswith("error: Out of memory under engine=mesh") and "train.micro_tokens" in result.stderr
