import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import runs, tiny
from trainers.checkpoint import files
from trainers.config.errors import ConfigError


@pytest.mark.parametrize(
    "overrides",
    [
        [runs.reward("some_constant"), "data.eval=${data.train}"],
        ["algo=grpo", "train.batch_size=5"],  # stops at an epoch's end
        ["algo=grpo", "train.batch_size=4", "train.precision=bf16"],  # ten rows are no multiple of it
        ["algo=ppo", "algo.kl_coef=0.1", "algo.kl_target=0.01", "algo.kl_horizon=20", "algo.critic_warmup=1"],
        ["algo=ppo", "model.lora.rank=2"],
    ],
    ids=["dropped groups", "epoch end", "bf16", "PPO", "PPO with LoRA"],
)
def test_rl_resumes_exactly(overrides, small, tmp_path):
    runs.assert_resumes(tmp_path, *small, *overrides)


@pytest.mark.parametrize(
    "overrides",
    [["train.batch_size=4"], ["train.precision=fp16"], ["model.lora.rank=2", "model.quantize=nf4"]],
    ids=str,
)
def test_sft_resumes_exactly(overrides, sft, tmp_path):
    runs.assert_resumes(tmp_path, *sft, *overrides)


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
    runs.assert_same(runs.here(tmp_path / "a", *overrides), runs.here(tmp_path / "b", *overrides), tolerance=0)
    assert [path.name for path in (tmp_path / "a" / "checkpoints").iterdir()] == ["step-3"]


def test_a_checkpoint_is_json_and_safetensors_by_parameter_name(small, tmp_path):
    folder = runs.here(tmp_path, *small) / "checkpoints" / "step-3"
    assert {path.suffix for path in folder.rglob("*.*")} == {".json", ".safetensors"}
    assert json.loads((folder / "state.json").read_text())["format_version"] == 1
    read = files.TensorReader(folder / "actor")
    for name, _ in tiny.model().named_parameters():
        assert read(name).keys() == {"weight", "exp_avg", "exp_avg_sq", "step"}


def test_a_finished_run_is_left_as_it_is_and_a_continued_one_names_what_changed(small, model_folder, tmp_path, caplog):
    caplog.set_level("INFO", "trainers")
    before = runs.metrics(runs.here(tmp_path, *small)), (tmp_path / "config.yaml").read_text()
    runs.here(tmp_path, *small, "optim.lr=0.5", f"model.path={model_folder}/")
    assert (runs.metrics(tmp_path), (tmp_path / "config.yaml").read_text()) == before
    assert "nothing is trained" in caplog.text
    assert runs.metrics(runs.here(tmp_path, *small, "optim.lr=0.5", "train.steps=4"))[-1]["lr"] == 0.5
    assert "optim.lr 0.01 -> 0.5, train.steps 3 -> 4" in caplog.text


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
    model, read = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "final"),
        files.TensorReader(tmp_path / "checkpoints/step-3/actor"),
    )
    assert model.dtype == torch.float32 and model.generation_config.eos_token_id == [tiny.EOS, tiny.STOP]
    assert all(torch.equal(parameter, read(name)["weight"]) for name, parameter in model.named_parameters())
    assert AutoTokenizer.from_pretrained(tmp_path / "final").chat_template == tiny.TEMPLATE
    assert model(torch.tensor([[1, 2]])).logits.isfinite().all()
