"""A missing path is refused before any worker starts, exactly where the workers would refuse it."""

import importlib
import os
import subprocess
import sys

import pytest

from launchers.control.supervisor import Supervisor
from launchers.control.transport import NodeCommand
from launchers.dispatch import open_launcher
from tests.support import runs, warm
from trainers.config.errors import ConfigError
from trainers.run.paths import check_paths

ABSENT_CODE = "absent.py:name"
HEAVY = ("datasets", "huggingface_hub", "jinja2", "numpy", "pyarrow", "rich", "torch", "transformers", "wandb")
# It runs commands one after another, and then names the libraries that any of them has imported.
COMMANDS = """
import sys
from trainers import cli
from trainers.config.errors import ConfigError

sys.addaudithook(lambda event, _: event == "subprocess.Popen" and sys.exit("A process is started."))
for words in sys.argv[1:]:
    try:
        cli.run(words.split())
    except ConfigError as error:
        print(error)
print(*sys.modules)
"""


def message_of(function, *arguments):
    try:
        function(*arguments)
    except ConfigError as error:
        return str(error)
    return None


def in_worker(command, folder, words):
    runs.call(importlib.import_module(f"trainers.commands.{command}"), folder, *words)


@pytest.fixture
def trained(small, tmp_path, monkeypatch):
    """The overrides of a run that has held-out rows. Its reward needs no process."""
    monkeypatch.chdir(tmp_path)
    return [word for word in small if not word.startswith("reward")] + [runs.HELD_OUT, "algo=grpo", "train.steps=1"]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("train", "data.train=data/absent.jsonl"),
        ("train", "data.train=absent"),
        ("train", "data.train=data/*"),
        ("train", "data.eval=./absent"),
        ("train", "eval.sets.more=absent.csv.gz"),
        ("train", "model.path=outputs/absent/final"),
        ("train", "model.tokenizer=./absent"),
        ("train", "model.lora.init=/absent"),
        ("train", "data.chat_template=absent.jinja"),
        ("train", f"reward=python reward.function={ABSENT_CODE}"),
        ("train", "reward=mix reward.parts.judge.path=./absent"),
        ("train", "algo=ppo algo.critic_path=./absent"),
        ("train", f"algo._target_={ABSENT_CODE}"),
        ("train", f"callbacks={ABSENT_CODE}"),
        ("train", f"optim._target_={ABSENT_CODE}"),
        ("preview", "data.eval=absent.jsonl"),
        ("preview", f"algo.advantage={ABSENT_CODE}"),
        ("preview", f"rollout._target_={ABSENT_CODE}"),
        ("prepare", "eval.reward.path=./absent"),
        ("evaluate", "data.train=absent.jsonl"),
        ("evaluate", f"algo.policy_loss={ABSENT_CODE}"),
        ("evaluate", "eval.checkpoint=absent"),
    ],
)
def test_a_missing_path_gets_the_workers_message(command, words, trained, tmp_path):
    words = [*trained, *words.split()]
    early = message_of(check_paths, runs.job(command, *words).config)
    assert early and early == message_of(in_worker, command, tmp_path / "run", words)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("train", "data=megatron data.train=absent"),
        ("train", "train.stage_from=absent"),
        ("tokenize", "data.train=absent.txt"),
    ],
)
def test_so_does_one_of_pretraining(command, words, common, tmp_path):
    words = [*common, "algo=pretrain", "data.max_length=8", *words.split()]
    early = message_of(check_paths, runs.job(command, *words).config)
    assert early and early == message_of(in_worker, command, tmp_path / "run", words)


@pytest.mark.parametrize(
    "words",
    [
        "doctor model.path=./absent",
        f"preview optim._target_={ABSENT_CODE}",
        f"evaluate reward=python reward.function={ABSENT_CODE} eval.reward.name=math",
        "model.path=owner/model data.train=owner/rows:train[:10%] data.eval=split data.split=9,1",
        "data.chat_template=chatml_tools",
        f"algo._target_=tests.support.inline:Pretend data.train=absent.jsonl algo.options.function={ABSENT_CODE}",
    ],
)
def test_a_path_that_may_not_be_opened_or_be_on_the_hub_passes(words, trained):
    check_paths(runs.job(*trained, *words.split()).config)


@pytest.mark.parametrize("key", ["output_dir", "model.path", "data.train", "callbacks"])
def test_a_tilde_without_its_slash_is_explained(key, sft):
    with pytest.raises(ConfigError, match=r"~no-such-user/a.py.* begin with ~/"):
        check_paths(runs.job(*sft, f"{key}=~no-such-user/a.py{':name' if key == 'callbacks' else ''}").config)


def test_a_key_that_the_algorithm_does_not_read_passes(sft):
    config = runs.job(*sft).config
    config.reward.name, config.reward.function = "python", ABSENT_CODE  # A site's file may say so.
    check_paths(config)


@pytest.mark.launch
def test_a_mistake_starts_no_process_and_imports_no_heavy_library(sft, tmp_path):
    runs.here(tmp_path / "run", *sft, "train.steps=1")
    mistakes = {
        "train.stpes=3": "Did you mean train.steps?",
        "-m seed=1,2 algo=orpo": "algo=orpo does not exist",
        "hw=cpu data=file data.train=absent.jsonl": "Cannot read data.train=absent.jsonl",
        "hw=cpu preview model.path=./absent": "model.path=./absent is not a folder",
        "resume run data.eval=absent.jsonl": "Cannot read data.eval=absent.jsonl",
        "export absent to=model": "absent is not a run's folder",
    }
    argv = [sys.executable, "-c", COMMANDS, *mistakes]
    result = subprocess.run(argv, cwd=tmp_path, env=os.environ | warm.environment(runs.ROOT), capture_output=True)
    assert result.returncode == 0, result.stderr
    *messages, modules = result.stdout.decode().splitlines()
    assert all(expected in message for expected, message in zip(mistakes.values(), messages, strict=True)), messages
    assert not set(HEAVY) & set(modules.split())


@pytest.mark.launch
def test_a_set_up_script_may_put_a_file_in_place(sft, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stage.sh").write_text("touch staged.jsonl\n")
    words = [*sft, "data.train=staged.jsonl", "data.eval=absent.jsonl", "hw.setup_scripts=stage.sh", "output_dir=run"]
    with pytest.raises(ConfigError, match=r"Cannot read data.eval=absent.jsonl"):  # A worker would find no rows first.
        open_launcher(runs.job(*words)).run()
    assert not (tmp_path / "run").exists()


@pytest.mark.launch
def test_a_node_looks_for_a_remote_jobs_paths_before_its_workers_start(sft, tmp_path):
    job = runs.job(*sft, "data.eval=absent.jsonl", f"output_dir={tmp_path}")
    with pytest.raises(ConfigError, match=r": Cannot read data.eval=absent.jsonl"):
        Supervisor(job, [NodeCommand.local(job)], print, is_remote=True).run()
    assert not (tmp_path / "logs/rank-0.log").exists()
