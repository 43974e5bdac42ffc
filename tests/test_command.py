"""The real command, with torchrun and its workers."""

import os
import signal
import time

import huggingface_hub.constants
import psutil
import pytest
import torch

from tests.support import inline, runs, tiny, warm
from trainers.config.errors import ConfigError

pytestmark = pytest.mark.launch


def test_help_shows_groups_and_examples_without_heavy_imports(tmp_path):
    result = runs.command("--help", cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0 and "dapo, cispo, custom" in result.stdout and "hw=cuda8" in result.stdout
    assert "trainers.config" in result.stderr and not {"torch", "hydra"} & set(result.stderr.split())


def test_a_run_shows_its_plan_progress_and_result_and_resumes(small, tmp_path):
    words = [*small, "hw=cpu", runs.HELD_OUT]
    result = runs.command(*words, cwd=tmp_path, env={"NPROC": "2"})
    assert (result.returncode, result.stderr) == (0, "")
    (folder,) = (tmp_path / "outputs").iterdir()
    shown = ["2 x CPU", "3 prompts x 4 responses", "NPROC=2", "Before training", "step 3/3", "After training"]
    for text in [*shown, "Held-out reward:", str(folder / "final")]:
        assert result.stdout.count(text) == 1, text
    assert (folder / "logs" / "rank-1.log").exists()

    result = runs.command(*words, "train.steps=4", f"output_dir={folder}", cwd=tmp_path)
    assert "resuming after step 3" in result.stdout and "step 3/4" not in result.stdout
    unbroken = runs.here(tmp_path / "unbroken", *words, "train.steps=4")
    torch.testing.assert_close(runs.weights(folder), runs.weights(unbroken), atol=5e-5, rtol=0)


def test_the_default_config_prints(tmp_path):
    assert "overlong_buffer: 4" in runs.command("--cfg", "job", "--resolve", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (["train.stpes=3"], "Did you mean train.steps?"),
        (["-m", "rollout.samples=4,1"], "rollout.samples=1 is not valid"),
        (["hw=cuda8"], "hw.devices=8 needs as many devices, and torch sees 0"),
        (["model.path=./absent"], "model.path=./absent is not a folder"),
        (["model.lora.rank=2", "model.lora.targets=[qkv]"], "`qkv` matches no linear layer. Choose from q_proj"),
        (["data.prompt_key=absent"], "line 1 has no `absent`"),
    ],
    ids=["composing", "a sweep", "the node", "a path", "building the model", "reading the data"],
)
def test_a_mistake_at_any_stage_gets_one_message_and_leaves_nothing(mistake, message, small, tmp_path):
    result = runs.command(*small, "hw=cpu2", *mistake, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    line = runs.mistake(result)
    assert line.startswith("error: ") and message in line
    assert not list(tmp_path.glob("outputs/*"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (["+train.stpes=3"], "Did you mean train.steps?"),
        (["--max_steps=3"], "max_steps is train.steps"),
        (["train.steps=many"], "train.steps is not valid"),
        (["algo=orpo"], "Choose from cispo, custom, dapo"),
        (["data=openai/gsm8k"], "data=openai/gsm8k does not exist"),
        (["hydra/sweeper=ax"], "hydra/sweeper=ax does not exist"),
        (["algo=grpo", "rollout.samples=1"], "rollout.samples=1 is not valid: it must be 2 or more"),
        (["algo.critic_warmup=3"], "no effect under algo=dapo"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_mistake_in_the_config_is_named(mistake, message, small, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (line,) = inline.command(monkeypatch, capsys, *small, "hw=cpu2", *mistake).splitlines()
    assert line.startswith("error: ") and message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("model.path=nobody/nothing", "the hub does not serve it"),
        ("rollout.max_new_tokens=2040", "10 of 10 prompts do not fit the model's context of 2048"),
    ],
)
def test_a_mistake_that_a_worker_finds_is_named_in_one_line(mistake, message, small, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=message) as raised:
        runs.here(tmp_path, *small, mistake)
    assert "\n" not in str(raised.value)


def test_a_crash_gets_one_message_that_points_to_its_traceback(small, tmp_path):
    source = tiny.save(tmp_path / "model")
    (tmp_path / "run" / "metrics.jsonl").mkdir(parents=True)
    result = runs.command(*small, "hw=cpu2", f"model.path={source}", "output_dir=run", cwd=tmp_path)
    assert result.returncode == 1 and result.stderr.startswith("error: Rank 0 failed with IsADirectoryError")
    assert "Traceback" not in result.stderr and "Traceback" in (tmp_path / "run/logs/rank-0.log").read_text()


@pytest.mark.parametrize(
    ("sign", "status", "moment"),
    [(signal.SIGINT, 130, "step 1/"), (signal.SIGINT, 130, "Loading"), (signal.SIGKILL, -9, "step 1/")],
    ids=["Ctrl-C", "Ctrl-C while loading", "SIGKILL"],
)
def test_no_process_outlives_the_command(sign, status, moment, small, tmp_path):
    words = [*small, "hw=cpu2", "algo=grpo", "train.steps=100000", "output_dir=run"]
    words.append("optim.lr=1e-9")  # A model that learns soon gives equal answers, and its run then stops by itself.
    with runs.start(*words, cwd=tmp_path, env=warm.COLD if sign == signal.SIGKILL else {}) as process:
        try:
            assert any(line.startswith(moment) for line in process.stdout)
            if sign == signal.SIGKILL:
                assert "Another run is using" in runs.command(*words, cwd=tmp_path).stderr
            family = runs.started_by(process)
            os.killpg(process.pid, sign)
            _, stderr = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == status and "Traceback" not in stderr
    assert len(family) >= (3 if moment == "Loading" else 5)  # torchrun, two workers, and their rewards
    deadline = time.monotonic() + 10
    while (left := [one for one in family if is_alive(one)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not left
    if moment != "Loading":
        assert runs.summary(tmp_path / "run")["status"] == "interrupted"


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
