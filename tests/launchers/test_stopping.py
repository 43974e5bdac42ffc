"""The grace of a stop, and what is said and kept when a run cannot end by itself."""

import errno
import json
import os
import signal
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

from launchers import allocation, slurm_controller
from launchers.control import grace
from launchers.node import status, torchrun
from tests.support import faults, runs
from trainers.distributed.coordinator import StoreCoordinator
from trainers.distributed.watchdog import start_progress_relay
from trainers.run.disk import write_failure
from trainers.run.handoff import Mailbox


def wait_until(has_happened):
    deadline = time.monotonic() + 60
    while not has_happened():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("words", [["algo=grpo", "algo.kl_coef=0"], ["algo=ppo"], ["algo=grpo", "model.lora.rank=8"]])
def test_a_checkpoints_size_is_known_before_the_run(words, small, tmp_path):
    words = [*small, *words, "train.steps=1"]
    job = runs.job(*words, f"output_dir={tmp_path}")
    assert grace.saved_bytes(job) == 0
    runs.here(tmp_path, *words)
    # The files' headers count for something at this size.
    assert 0.7 < grace.estimated_bytes(job) / grace.saved_bytes(job) <= 1


def test_the_grace_and_slurms_warning_follow_the_checkpoints_size(tmp_path):
    def warning(*words):
        script = next(iter(runs.previewed("launcher=slurm", "algo=sft", "hw=cuda8", *words).values()))
        return int(script.partition("--signal=B:USR1@")[2].split()[0])

    # 8.19 billion parameters of 12 bytes take 983 s at 100 MB/s. A step has 60 s, and the requeue 30 s.
    assert warning("model=qwen3_8b") == 1073
    assert warning("model=qwen3_8b", "slurm.time=20") == 300
    assert warning("model=qwen3_8b", "model.lora.rank=8") == warning() == 150
    assert warning("model=qwen3_8b", "launcher.grace_seconds=120") == 150

    (tmp_path / "checkpoints/step-5/actor").mkdir(parents=True)
    with (tmp_path / "checkpoints/step-5/actor/weight-0.safetensors").open("wb") as sparse:
        sparse.truncate(20 * 10**9)
    assert grace.seconds(runs.job(f"output_dir={tmp_path}")) == 260


@pytest.mark.parametrize(("limit", "seconds"), [("20:00", 900), ("1-00:00:00", None), ("UNLIMITED", None)])
def test_a_warning_that_would_leave_no_time_to_train_is_put_off(limit, seconds, monkeypatch):
    monkeypatch.setattr(slurm_controller, "time_limit", lambda _: limit)
    with mock.patch("threading.Timer") as timer, mock.patch.object(signal, "signal") as handle:
        allocation._delay_early_warning(runs.job("launcher=slurm", "algo=sft", "model=qwen3_8b"), "1")
    assert (timer.call_args and timer.call_args.args[0]) == seconds and handle.called == bool(seconds)


@pytest.mark.parametrize(("is_renewed", "killed_at"), [(True, 400), (False, 150)])
def test_progress_renews_the_default_grace_and_not_a_typed_one(is_renewed, killed_at, tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(torchrun, "time", clock)
    mailbox, now = Mailbox(tmp_path), 0
    script = 'trap "" TERM; touch $0/worker-0-$$; exec sleep 600'
    workers = torchrun.Workers(["bash", "-c", script], os.environ, mailbox, tmp_path / "log")
    wait_until(mailbox.registered_workers)
    workers.stop(120, is_renewed)
    with mock.patch.object(workers._process, "kill") as kill:
        while not kill.called:
            now += 50
            if now <= 250:
                mailbox.note_progress()
                os.utime(tmp_path / "progress", (now, now))
            workers.poll()
    wait_until(lambda: workers.poll() or workers.have_ended)
    assert now == killed_at and workers.were_killed


def test_a_node_hears_of_the_progress_of_a_rank_on_another(tmp_path):
    store, mailbox = dist.HashStore(), Mailbox(tmp_path)
    saving, waiting = StoreCoordinator(0, 2, store, timeout=60), StoreCoordinator(1, 2, store, timeout=60)
    waiting.mark_progress()
    assert waiting.heartbeat_count() == 0
    start_progress_relay(waiting, mailbox)
    with saving.busy():
        wait_until(mailbox.last_progress)


@pytest.mark.launch
def test_a_second_ctrl_c_says_that_nothing_was_saved(sft, tmp_path):
    with runs.start(*sft, "hw=cpu", faults.target("algo", "Stuck"), cwd=tmp_path) as process:
        try:
            for moment in ("stuck", "Saving and stopping"):
                assert any(line.startswith(moment) for line in process.stdout)
                process.send_signal(signal.SIGINT)
            _, stderr = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 130
    assert "No new checkpoint could be saved: the run was stopped at once. It has no checkpoint." in stderr


def test_a_killed_run_gets_its_report(sft, tmp_path):
    runs.here(tmp_path, *sft)
    report = tmp_path / "report.html"
    drawn = report.stat().st_mtime_ns
    assert status.close(tmp_path, "failed")["status"] == "finished" and report.stat().st_mtime_ns == drawn
    report.unlink()
    (tmp_path / "summary.json").write_text(json.dumps(runs.summary(tmp_path) | {"status": "running"}))
    status.close(tmp_path, "failed")
    assert "failed" in report.read_text() and "<svg" in report.read_text()


@pytest.mark.parametrize(("before", "after"), [("finished", "finished"), ("interrupted", "failed")])
def test_a_queued_job_that_never_begins_leaves_a_finished_run_finished(before, after, tmp_path):
    rest = {"steps": 1, "metrics": {}, "versions": {}}
    (tmp_path / "summary.json").write_text(json.dumps({"status": before} | rest))
    for _ in range(2):
        status.write(tmp_path, "queued")
    assert status.close(tmp_path, "failed") == {"status": after} | rest


@pytest.mark.launch
@pytest.mark.parametrize("launcher", ["local", "slurm"])
def test_a_file_that_cannot_be_written_is_named_with_the_cause(launcher, sft, tmp_path):
    limited = ["bash", "-c", 'ulimit -f 2; exec "$@"', "limited"]
    env = {"TMPDIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    result = runs.command(*sft, "hw=cpu", f"launcher={launcher}", cwd=tmp_path, env=env, under=limited)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith(f"error: Cannot write {tmp_path}/")
    assert "job.json: File too large. Raise `ulimit -f`" in line


def test_a_write_to_a_full_disk_names_its_file():
    with pytest.raises(OSError) as raised, open(os.devnull) as _, open("/dev/full", "a") as file:  # noqa: PTH123
        file.write("a row")
    assert str(write_failure(raised.value)).startswith("Cannot write /dev/full: No space left on device. Make room")
    assert write_failure(OSError(errno.ENOENT, "No such file", "absent")) is None
