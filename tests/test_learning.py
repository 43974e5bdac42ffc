"""What runs learn. Tiny models prove it on every change, and the real one before a release."""

import shutil

import pytest

from tests.support import runs


@pytest.mark.parametrize("words", [["algo=dapo"], ["algo=ppo", "algo.critic_lr=1e-2"]], ids=["dapo", "ppo"])
def test_a_tiny_model_learns_to_write_digits(words, small, tmp_path):
    scale = ["train.steps=20", "train.batch_size=4", "rollout.samples=8"]
    first, *_, last = runs.metrics(runs.here(tmp_path, *small, *words, *scale, runs.HELD_OUT, "eval.temperature=1"))
    assert last["eval/reward"] >= first["eval/reward"] + 0.25


def test_a_tiny_model_learns_its_demonstrations(sft, rows_file, tmp_path):
    first, *_, last = runs.metrics(runs.here(tmp_path, *sft, "train.steps=40", f"data.eval={rows_file}"))
    assert last["eval/loss"] < first["eval/loss"] / 2


def test_a_tiny_model_learns_a_corpus_from_scratch(model_folder, tmp_path):
    words = ["algo=pretrain", f"model.tokenizer={model_folder}", "train.steps=30", "train.batch_size=4", "logger=[]"]
    first, *_, last = runs.metrics(runs.here(tmp_path, *words, "eval.max_rows=8"))
    assert last["eval/loss"] < first["eval/loss"] / 2 and 0 < last["mfu"] < 1


@pytest.mark.launch
def test_the_flow_matching_example_learns_with_its_groups_swapped(tmp_path):
    words = ["--config-dir", "examples/flow_matching/conf", "experiment=flow_matching", "hw=cpu2"]
    first, last = first_and_last(
        tmp_path, *words, "data/dataset=endless", "model.module.network.width=64", cwd=runs.ROOT
    )
    assert last["eval/loss"] < first["eval/loss"] / 4 and last["eval/absolute_error"] < first["eval/absolute_error"]


@pytest.mark.launch
def test_the_default_command_takes_a_step_on_the_real_model(tmp_path):
    first, last = first_and_last(tmp_path, "train.steps=1", "train.batch_size=2", "eval.max_rows=8")
    assert "eval/accuracy" in first and last["grad_norm"] > 0 and last["updates"] == 1


@pytest.mark.slow
@pytest.mark.launch
@pytest.mark.parametrize(("words", "gain"), [([], 0.25), (["algo=ppo"], 0.1)], ids=["no arguments", "ppo"])
def test_the_real_model_learns_arithmetic(words, gain, tmp_path):
    first, last = first_and_last(tmp_path, *words)
    assert last["eval/accuracy"] >= first["eval/accuracy"] + gain


@pytest.mark.slow
@pytest.mark.launch
def test_sft_needs_no_other_argument(tmp_path):
    first, last = first_and_last(tmp_path, "algo=sft")
    assert last["eval/loss"] < first["eval/loss"] / 2


@pytest.mark.slow
@pytest.mark.launch
def test_pretraining_needs_no_other_argument(tmp_path):
    first, last = first_and_last(tmp_path, "algo=pretrain")
    assert first["eval/loss"] > 10 and last["eval/loss"] < 1.5 and 0 < last["mfu"] < 1


def first_and_last(folder, *words, cwd=None):
    result = runs.command(*words, cwd=cwd or folder, env={"OUTPUT_DIR": str(folder / "run")})
    assert result.returncode == 0, result.stderr
    first, *_, last = runs.metrics(folder / "run")
    shutil.rmtree(folder / "run")  # A real model's checkpoints take gigabytes.
    return first, last
