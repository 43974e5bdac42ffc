"""A warm start is taken where it should be, and behaves as a process of its own does."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from launchers.node import torchrun
from tests.support import runs, warm
from tests.support.warm import sitecustomize

pytestmark = pytest.mark.launch

# It stands in for `tests.support.ranks`, since the working folder comes first on the path.
MODULE = """
import json, os, signal, sys
signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
print(json.dumps({"is_warm": "torch" in sys.modules, "pid": os.getpid(), "hash": hash("a"), "argv": sys.argv[1:]}))
sys.stdin.read()
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "tests/support").mkdir(parents=True)
    (tmp_path / "tests/support/ranks.py").write_text(MODULE)
    processes = []

    def start(**env):
        argv = [sys.executable, "-u", "-m", "tests.support.ranks", "a word"]
        env = os.environ | warm.environment(runs.ROOT) | env
        processes.append(subprocess.Popen(argv, cwd=tmp_path, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        return processes[-1], json.loads(processes[-1].stdout.readline())

    yield start
    for process in processes:
        process.communicate()


def test_the_launchers_start_the_modules_that_are_served():
    argv = torchrun.command("python", 1, 0, 1, "127.0.0.1", 1)
    assert {argv[2], argv[-1]} <= set(sitecustomize.MODULES)


def test_neighbouring_ranks_are_warm_and_order_their_sets_differently(start):
    first, second = (start(LOCAL_RANK=rank)[1] for rank in "01")
    assert first["is_warm"] and second["is_warm"] and first["argv"] == ["a word"]
    assert first["hash"] != second["hash"] or "PYTHONHASHSEED" in os.environ


@pytest.mark.parametrize("env", [warm.COLD, {"HF_HOME": "elsewhere"}], ids=str)
def test_a_start_is_cold_if_it_is_asked_for_or_the_libraries_would_differ(env, start):
    process, seen = start(**env)
    assert not seen["is_warm"] and seen["pid"] == process.pid


def test_signals_and_statuses_pass_between_a_process_and_its_fork(start):
    process, _ = start()
    process.terminate()
    assert process.wait(60) == 7

    process, seen = start()
    os.kill(seen["pid"], signal.SIGKILL)
    assert process.wait(60) == -signal.SIGKILL

    process, seen = start()
    fork = psutil.Process(seen["pid"])
    process.kill()
    fork.wait(60)
