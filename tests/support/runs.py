"""Three ways to run: in this process, many configs in one launch of workers, and the real command."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

from launchers.dispatch import open_launcher
from launchers.job import make_job
from launchers.node import environment, hardware, torchrun
from launchers.node.folder import note_command
from tests.support import composition, forked_reward, warm
from trainers.commands import train
from trainers.config.groups import CONF_DIR
from trainers.config.loading import arguments
from trainers.config.relevance import refuse_ineffective
from trainers.devices import get_device
from trainers.distributed.peers import Peers
from trainers.run.handoff import Mailbox

ROOT = CONF_DIR.parent
CPU = get_device(torch.device("cpu"))
HELD_OUT_FILE = Path(__file__).with_name("held_out.jsonl")  # ten prompts like those of `rows_file`
HELD_OUT = f"data.eval={HELD_OUT_FILE}"


def reward(name):
    return f"reward.function={Path(__file__).with_name('rewards.py')}:{name}"


def module(name):
    return f"{Path(__file__).with_name('modules.py')}:{name}"


def composed(*overrides):
    return composition.from_cache(arguments.parse(overrides).overrides)


def job(*overrides):
    typed = arguments.parse(overrides)
    made = make_job(composition.from_cache(["hw=cpu", *typed.overrides]), typed.overrides, flags=typed.flags)
    refuse_ineffective([made.ineffective_keys])
    return made


def previewed(*overrides):
    """What dry_run shows, by title."""
    return open_launcher(job(*overrides, "dry_run=true")).preview()


def here(folder, *overrides):
    """Train in this process, and return the folder."""
    config = prepare(folder, overrides).config
    with forked_reward.where_plain(config):
        train.run(config, CPU, Peers(), {})
    return folder


def call(module, folder, *overrides):
    """Run another command's module in this process, and return its folder."""
    made = prepare(folder, [module.__name__.rpartition(".")[2], *overrides])
    module.run(made.config, CPU, Peers(), {})
    return made.folder


def on_ranks(ranks, runs):
    """Train each of `runs`, overrides by folder, in turn on real ranks that torchrun starts once.

    A folder that is used more than once comes in a tuple with a label.
    """
    with tempfile.TemporaryDirectory() as root:
        boxes = [Path(root) / str(number) for number in range(len(runs))]
        for box, (key, overrides) in zip(boxes, runs.items(), strict=True):
            made = prepare(key[0] if isinstance(key, tuple) else key, [*overrides, f"hw.devices={ranks}"])
            box.mkdir()
            Mailbox(box).write_job(made.config, {})
        argv = torchrun.command(sys.executable, 1, 0, ranks, "127.0.0.1", free_port())
        argv = [*argv[:-1], "tests.support.ranks", *map(str, boxes)]
        env = os.environ | environment.additions(made, os.environ, 1) | warm.environment(ROOT)
        result = subprocess.run(argv, env=env, cwd=ROOT, capture_output=True, text=True, timeout=900)
    if "Timeout (" in result.stderr:  # These are the stacks of a stall.
        pytest.fail(result.stdout[-500:] + result.stderr[result.stderr.index("Timeout (") :][:30_000], pytrace=False)
    if result.returncode:
        trace = [line for line in result.stderr.splitlines() if re.match(r"\[rank\d+\]: +[^ ^~]", line)] or [
            result.stderr[-6000:]
        ]
        pytest.fail("\n".join([result.stdout[-1500:], *trace[-120:]]), pytrace=False)


def prepare(folder, overrides):
    """Return the job of a run that is about to start, with the shortcut that tests of the config do not take."""
    with mock.patch("launchers.job.to_config", composition.to_config):
        made = job(*overrides, f"output_dir={folder}")
    note_command(made)
    hardware.detect(made.config)
    return made


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start(*words, cwd, env=None, under=()):
    """The command, in a session of its own as under a shell."""
    return subprocess.Popen(
        [*under, sys.executable, "-m", "trainers", *map(str, words)],
        cwd=cwd,
        env=os.environ | warm.environment(ROOT) | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def command(*words, cwd, env=None, under=()):
    with start(*words, cwd=cwd, env=env, under=under) as process:
        try:
            stdout, stderr = process.communicate(timeout=900)
        finally:
            process.kill()
    return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)


def started_by(process):
    """Return the processes that a command has started. Warm ones are known by their working folder."""
    own = psutil.Process(process.pid)
    beside = [one for one in psutil.process_iter(["cwd"]) if one.info["cwd"] == own.cwd()]
    return list({*own.children(recursive=True), *beside} - {own})


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def metrics(folder):
    return lines(folder / "metrics.jsonl")


def config(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def rollouts(folder):
    """Each step's samples, if the run has any."""
    if not (folder / "rollouts").exists():
        return []
    return [lines(folder / "rollouts" / f"step-{step}.jsonl") for step in range(1, summary(folder)["steps"] + 1)]


def weights(folder):
    (path,) = (folder / "final").glob("*.safetensors")
    return load_file(path)


def results(folder):
    """The metrics that must not depend on the layout."""
    varying = ("timing/", "memory/", "world_size", "mfu", "rollout/logprob_gap")
    return [
        {key: value for key, value in row.items() if not key.startswith(varying) and not key.endswith("_tps")}
        for row in metrics(folder)
    ]


def assert_same(actual, expected, tolerance=5e-5):
    """The same samples, metrics and weights: to rounding, or bit for bit at a tolerance of 0."""
    assert [[s["response_ids"] for s in step] for step in rollouts(actual)] == [
        [s["response_ids"] for s in step] for step in rollouts(expected)
    ]
    for row, wanted in zip(results(actual), results(expected), strict=True):
        assert row == pytest.approx(wanted, rel=20 * tolerance, abs=tolerance / 5)
    torch.testing.assert_close(weights(actual), weights(expected), atol=tolerance, rtol=0)


def assert_resumes(folder, *overrides):
    """A run that died after a checkpoint ends as an unbroken one."""
    overrides = [*overrides, "train.steps=5", "checkpoint.every=2", "checkpoint.keep=9", "optim.schedule=cosine"]
    whole, broken = here(folder / "whole", *overrides), folder / "broken"
    shutil.copytree(whole, broken, ignore=shutil.ignore_patterns("step-4", "step-5", "final"))
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    assert_same(here(broken, *overrides), whole, tolerance=0)
    assert metrics(broken)[:2] == metrics(whole)[:2]  # with their timings, so not computed again


def mistake(result):
    """The one message of a command that ended as a mistake does."""
    assert result.returncode == 2, result.stderr
    (line,) = result.stderr.splitlines()
    return line
