"""The commands that take a run's folder, in this process."""

import contextlib
import importlib
import json
from unittest import mock

import torch
from safetensors.torch import load_file

from launchers.dispatch import open_launcher
from launchers.node import hardware
from launchers.node.folder import note_command
from tests.support import composition, forked_reward, runs
from trainers import launch, reopen
from trainers.distributed.peers import Peers


@contextlib.contextmanager
def opened(*words):
    typed = launch.parse([str(word) for word in words])
    from_cache = mock.patch.object(launch, "compose_files", lambda options, _: composition.from_cache(options))
    with launch.explaining_errors(typed), from_cache, reopen.job_of(typed) as job:
        yield job


def job(*words):
    with opened(*words, "dry_run=true") as made:
        open_launcher(made)
        return made


def here(*words):
    """Run the command, and return the folder that it has worked in."""
    with opened(*words) as made:
        made = open_launcher(made).job
        if made.config.command != "export":
            note_command(made)
        hardware.detect(made.config)
        module = importlib.import_module(f"trainers.commands.{made.config.command}")
        with forked_reward.where_plain(made.config):
            module.run(made.config, runs.CPU, Peers(), made.notes)
    return made.folder


def contents(folder):
    """Return the bytes of all files in a folder."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_model(actual, expected, but=()):
    """The same files, bit for bit. PEFT alone writes a set, in any order."""
    files, wanted = contents(actual), contents(expected)
    names = {name for name in files.keys() | wanted.keys() if not name.endswith(tuple(but))}
    assert names <= files.keys() and names <= wanted.keys()
    for name in names:
        if name.endswith(".safetensors"):
            torch.testing.assert_close(load_file(actual / name), load_file(expected / name), atol=0, rtol=0)
        elif name == "adapter_config.json":
            one, other = json.loads(files[name]), json.loads(wanted[name])
            assert sorted(one.pop("target_modules")) == sorted(other.pop("target_modules")) and one == other
        else:
            assert files[name] == wanted[name], name
