import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import runs, tiny
from trainers.checkpoint import files
from trainers.config.errors import ConfigError


def assert_identical(actual, expected):
    assert runs.rollouts(actual) == runs.rollouts(expected)
    assert runs.results(actual) == runs.results(expected)
    torch.testing.assert_close(runs.weights(actual), runs.weights(expected), atol=0, rtol=0)


@pytest.mark.parametrize(
    "overrides",
    [
        [runs.reward("some_constant")],
        ["algo=grpo", "train.batch_size=5"],  # stops at an epoch's end
        ["algo=grpo", "train.batch_size=4", "train.precision=bf16"],  # ten rows are no multiple of it
    ],
    ids=["dropped groups", "epoch end", "bf16"],
)
def test_a_run_that_died_after_a_checkpoint_ends_as_an_unbroken_one(overrides, small, rows_file, tmp_path):
    overrides = [*small, *overrides, "train.steps=5", "checkpoint.every=2", "checkpoint.keep=9"]
    overrides += ["optim.schedule=cosine", f"data.eval={rows_file}"]
    whole, broken = runs.here(tmp_path / "whole", *overrides), tmp_path / "broken"
    shutil.copytree(whole, broken, ignore=shutil.ignore_patterns("step-4", "step-5", "final"))
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    assert_identical(runs.here(broken, *overrides), whole)
    assert runs.metrics(broken)[:3] == runs.metrics(whole)[:3]  # with their timings, so not computed again


def test_a_failed_save_leaves_the_only_checkpoint_usable(small, tmp_path, monkeypatch):
    overrides, save_file = [*small, "checkpoint.every=1", "checkpoint.keep=1"], files.save_file

    def fill_the_disk(tensors, path):
        if "step-2" in str(path) and "exp_avg" in path.name:
            raise OSError("No space left on device")
        save_file(tensors, path)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(files, "save_file", fill_the_disk)
        runs.here(tmp_path / "a", *overrides)
    assert [path.name for path in (tmp_path / "a" / "checkpoints").iterdir()] == ["step-1"]
    assert runs.summary(tmp_path / "a")["status"] == "failed"
    assert_identical(runs.here(tmp_path / "a", *overrides), runs.here(tmp_path / "b", *overrides))
    assert [path.name for path in (tmp_path / "a" / "checkpoints").iterdir()] == ["step-3"]


def test_a_checkpoint_is_json_and_safetensors_by_parameter_name(small, tmp_path):
    folder = runs.here(tmp_path, *small) / "checkpoints" / "step-3"
    assert {path.suffix for path in folder.rglob("*.*")} == {".json", ".safetensors"}
    assert json.loads((folder / "state.json").read_text())["format_version"] == 1
    read = files.TensorReader(folder / "actor")
    for name, _ in tiny.model().named_parameters():
        assert read(name).keys() == {"weight", "exp_avg", "exp_avg_sq", "step"}


def test_a_finished_run_is_left_as_it_is(small, tmp_path):
    before = runs.metrics(runs.here(tmp_path, *small))
    assert runs.metrics(runs.here(tmp_path, *small)) == before


@pytest.mark.parametrize(
    ("override", "message"),
    [("algo=grpo", "algo.name was 'dapo'"), ("seed=1", "seed was 0"), ("train.steps=2", "Raise train.steps")],
)
def test_another_run_is_refused_and_nothing_is_lost(override, message, small, tmp_path):
    before = runs.metrics(runs.here(tmp_path, *small)), (tmp_path / "config.yaml").read_text()
    with pytest.raises(ConfigError, match=message):
        runs.here(tmp_path, *small, override)
    assert (runs.metrics(tmp_path), (tmp_path / "config.yaml").read_text()) == before


def test_a_damaged_checkpoint_is_named(small, tmp_path):
    (runs.here(tmp_path, *small) / "checkpoints/step-3/actor/weight-0.safetensors").write_bytes(b"cut")
    with pytest.raises(ConfigError, match="step-3 is damaged"):
        runs.here(tmp_path, *small)


@pytest.mark.parametrize("case", ["llama", "qwen3_moe", "gpt2"])
def test_final_loads_in_stock_transformers_with_the_master_weights(case, small, tmp_path):
    source = tiny.save(tmp_path / "source", case)
    runs.here(tmp_path, *small, f"model.path={source}", "train.precision=bf16")
    model, read = AutoModelForCausalLM.from_pretrained(tmp_path / "final"), files.TensorReader(tmp_path / "checkpoints/step-3/actor")
    assert model.dtype == torch.float32 and model.generation_config.eos_token_id == [tiny.EOS, tiny.STOP]
    assert all(torch.equal(parameter, read(name)["weight"]) for name, parameter in model.named_parameters())
    assert AutoTokenizer.from_pretrained(tmp_path / "final").chat_template == tiny.TEMPLATE
    assert model(torch.tensor([[1, 2]])).logits.isfinite().all()
