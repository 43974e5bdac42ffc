"""Whole commands on real models, and what they learn."""

import shutil

import pytest

from tests.support import runs

pytestmark = pytest.mark.launch


@pytest.mark.parametrize(
    ("words", "gain"),
    [([], 0.25), pytest.param(["algo=ppo"], 0.1, marks=pytest.mark.slow)],
    ids=["no arguments", "ppo"],
)
def test_the_real_model_learns_arithmetic(words, gain, tmp_path):
    first, last = first_and_last(tmp_path, *words)
    assert last["eval/accuracy"] >= first["eval/accuracy"] + gain


def test_sft_needs_no_other_argument(tmp_path):
    first, last = first_and_last(tmp_path, "algo=sft")
    assert last["eval/loss"] < first["eval/loss"] / 2


def test_pretraining_needs_no_other_argument(tmp_path):
    first, last = first_and_last(tmp_path, "algo=pretrain")
    assert first["eval/loss"] > 10 and last["eval/loss"] < 1.5 and 0 < last["mfu"] < 1


def test_the_flow_matching_example_learns_with_its_groups_swapped(tmp_path):
    words = ["--config-dir", "examples/flow_matching/conf", "experiment=flow_matching", "hw=cpu2"]
    first, last = first_and_last(
        tmp_path, *words, "data/dataset=endless", "model.module.network.width=64", cwd=runs.ROOT
    )
    assert last["eval/loss"] < first["eval/loss"] / 4 and last["eval/absolute_error"] < first["eval/absolute_error"]


def first_and_last(folder, *words, cwd=None):
    result = runs.command(*words, cwd=cwd or folder, env={"OUTPUT_DIR": str(folder / "run")})
    assert result.returncode == 0, result.stderr
    first, *_, last = runs.metrics(folder / "run")
    shutil.rmtree(folder / "run")  # a real model's checkpoints take gigabytes
    return first, last
