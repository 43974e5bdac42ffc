import contextlib
import gc
import os
import signal
import sys
from pathlib import Path

import pytest
import torch

from tests.support import parsers, preferences, runs, tiny, warm
from trainers import kernels
from trainers.config.loading.arguments import VARIABLES

pytest.register_assert_rewrite("tests.support.adapters", "tests.support.witness")

# These start first, so that no worker is left with one of them at the end.
LONGEST_FILES = {
    "test_command.py",
    "test_engines.py",
    "test_faults.py",
    "test_figures.py",
    "test_keys.py",
    "test_layouts.py",
    "test_learning.py",
    "test_slurm.py",
    "test_ssh.py",
    "test_triton.py",
}


def pytest_configure(config):
    torch.set_num_threads(1)  # tiny tensors gain nothing from more
    parsers.remember_results()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its commands
    for name in VARIABLES:
        os.environ.pop(name, None)
    os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, and threads that share a core spin
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", TRAINERS_SITE=os.devnull)
    # Containers often set this, and then each of the tests' many processes compiles the package again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    if not hasattr(config, "workerinput"):  # xdist's workers share the servers of the process that starts them.
        servers = contextlib.ExitStack()
        servers.enter_context(warm.on_this_machine())
        config.add_cleanup(servers.close)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Run one more than there are cores, since many tests wait on a clock or on Slurm."""
    return len(os.sched_getaffinity(0)) + 1


def pytest_collection_finish():
    # As in a worker: the imports made a million objects, and each full collection would visit them all.
    gc.freeze()
    gc.set_threshold(20_000)  # By default it looks after every 700 new objects.


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


@pytest.fixture(scope="session", autouse=True)
def caches(tmp_path_factory):
    for name in ("TRAINERS_CACHE", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp("cache"))
    if "PYTEST_XDIST_WORKER" in os.environ:  # The workers compile the C kernels once among them.
        built = tmp_path_factory.getbasetemp().parent / "kernels"
        built.mkdir(exist_ok=True)
        Path(os.environ["TRAINERS_CACHE"], "kernels").symlink_to(built)


@pytest.fixture(autouse=True)
def native_kernels(caches):
    """Outside a run, a kernel that fails its trial fails the test, and no test inherits another's choice."""
    kernels.start("native", runs.CPU.torch_device)


@pytest.fixture(params=["native", "portable"])
def form(request):
    kernels.start(request.param, runs.CPU.torch_device)
    return request.param


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def rows_file(tmp_path_factory):
    """Ten prompts of different lengths, which begin alike."""
    rows = [{"question": f"add {'1' * n}+{n}?", "answer": str(n), "n": n} for n in range(10)]
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)


@pytest.fixture(scope="session")
def common(model_folder, rows_file):
    return [
        *(f"model.path={model_folder}", "data=file", f"data.train={rows_file}", "train.steps=3", "train.batch_size=3"),
        # With a large epsilon the update follows the gradient's size, and not the sign of its rounding errors.
        *("optim.lr=1e-2", "optim.eps=1e-3", "train.precision=fp32", "logger=[]"),
    ]


@pytest.fixture(scope="session")
def small(common):
    """The overrides of an RL run that takes a second."""
    sampling = ["rollout.samples=4", "rollout.max_new_tokens=12", "rollout.dump=true"]
    return [*common, "reward=python", runs.reward("digits"), *sampling]


@pytest.fixture(scope="session")
def sft(common):
    return [*common, "algo=sft"]


@pytest.fixture(scope="session")
def adapter(sft, tmp_path_factory):
    """The `final/` of an SFT run with LoRA."""
    return runs.here(tmp_path_factory.mktemp("adapter"), *sft, "model.lora.rank=4", "train.steps=5") / "final"


@pytest.fixture(scope="session")
def reward_model(tmp_path_factory):
    return tiny.save_classifier(tmp_path_factory.mktemp("reward_model"))


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    """A teacher or a reference: another family and size, with the same vocabulary."""
    return tiny.save(tmp_path_factory.mktemp("other_model"), "qwen3", seed=1, num_hidden_layers=3)


@pytest.fixture(scope="session")
def on_preferences(common, tmp_path_factory):
    """By algorithm, the overrides of a run whose every step takes the same five rows, and is evaluated on them."""
    rows = preferences.write(tmp_path_factory.mktemp("preferences"))
    return {algo: [*common, *words, "train.batch_size=5", "data.shuffle=false"] for algo, words in rows.items()}
