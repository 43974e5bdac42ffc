import json
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from launchers.dispatch import open_launcher
from tests.support import runs, tiny
from trainers.checkpoint import tensor_files
from trainers.config.errors import ConfigError, RunError
from trainers.run import checkpoint_record
from trainers.run.run_files import saved_steps


@pytest.mark.parametrize(
    "overrides",
    [
        [runs.reward("some_constant"), runs.HELD_OUT],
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
    overrides, save_file = [*small, "checkpoint.every=1", "checkpoint.keep=1"], tensor_files.save_file

    def fill_the_disk(tensors, path, metadata):
        if "step-2" in str(path) and "exp_avg" in path.name:
            raise OSError("No space left on device")
        save_file(tensors, path, metadata)

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"No space.*step 1 is whole"):
        patch.setattr(tensor_files, "save_file", fill_the_disk)
        runs.here(tmp_path / "a", *overrides)
    assert [path.name for path in (tmp_path / "a" / "checkpoints").iterdir()] == ["step-1"]
    assert runs.summary(tmp_path / "a")["status"] == "failed"
    runs.assert_same(runs.here(tmp_path / "a", *overrides), runs.here(tmp_path / "b", *overrides), tolerance=0)
    assert [path.name for path in (tmp_path / "a" / "checkpoints").iterdir()] == ["step-3"]


def test_a_checkpoint_is_json_and_safetensors_by_parameter_name(small, tmp_path):
    folder = runs.here(tmp_path, *small) / "checkpoints" / "step-3"
    assert {path.suffix for path in folder.rglob("*.*")} == {".json", ".safetensors"}
    assert json.loads((folder / "state.json").read_text())["format_version"] == 2
    read = tensor_files.TensorReader(folder / "actor")
    for name, _ in tiny.model().named_parameters():
        assert read(name).keys() == {"weight", "exp_avg", "exp_avg_sq", "step"}


def test_a_finished_run_is_left_as_it_is_and_a_continued_one_names_what_changed(small, model_folder, tmp_path, caplog):
    caplog.set_level("INFO", "trainers")
    before = runs.metrics(runs.here(tmp_path, *small)), (tmp_path / "config.yaml").read_text()
    runs.here(tmp_path, *small, f"model.path={model_folder}/")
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


@pytest.mark.parametrize("way", ["dry_run=true", "launcher=slurm"])
def test_another_run_is_refused_before_any_queue(way, sft, rows_file, tmp_path):
    def ask(*more):
        return open_launcher(runs.job(*sft, way, f"output_dir={run}", *more))

    run, moved = runs.here(tmp_path / "run", *sft), shutil.copy(rows_file, tmp_path / "moved.jsonl")
    ask("optim.lr=0.5", f"data.train={moved}")
    ask("data.train=/only/on/the/nodes.jsonl")
    moved.write_text(moved.read_text().replace("add", "sum"))
    for change, message in [("seed=1", "seed was 0, and is 1"), (f"data.train={moved}", "data.train was")]:
        with pytest.raises(ConfigError, match=f"holds a different run: {message}"):
            ask(change)
    (run / "checkpoints/step-3/state.json").write_text("[]")
    ask()  # an older one may be whole


def test_a_login_node_lets_a_run_resume_whose_files_it_sees_in_part(sft, rows_file, tmp_path):
    other = shutil.copy(rows_file, tmp_path / "other.jsonl")
    words = [*sft, f"data.train=[{rows_file},{other}]", "model.config.id2label={0:a,1:b}"]  # JSON has no such keys
    run = runs.here(tmp_path / "run", *words)
    moved = shutil.copy(other, tmp_path / "moved.jsonl")
    assert open_launcher(runs.job(*words, f"data.train=[{rows_file},{moved}]", "dry_run=true", f"output_dir={run}"))
    other.unlink()
    assert open_launcher(runs.job(*words, "launcher=slurm", f"output_dir={run}")).has_queue


@pytest.mark.parametrize("case", ["llama", "qwen3_moe", "gpt2"])
def test_final_loads_in_stock_transformers_with_the_master_weights(case, small, tmp_path):
    source = tiny.save(tmp_path / "source", case)
    runs.here(tmp_path, *small, f"model.path={source}", "train.precision=bf16")
    model, read = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "final"),
        tensor_files.TensorReader(tmp_path / "checkpoints/step-3/actor"),
    )
    assert model.dtype == torch.float32 and model.generation_config.eos_token_id == [tiny.EOS, tiny.STOP]
    assert all(torch.equal(parameter, read(name)["weight"]) for name, parameter in model.named_parameters())
    assert AutoTokenizer.from_pretrained(tmp_path / "final").chat_template == tiny.TEMPLATE
    assert model(torch.tensor([[1, 2]])).logits.isfinite().all()


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("actor/weight-0.safetensors", flip_a_bit),
        ("actor/exp_avg-0.safetensors", lambda path: path.write_bytes(b"cut")),
        ("actor/step-0.safetensors", lambda path: path.unlink()),
        ("state.json", lambda path: path.write_text('{"format_version": 1')),
    ],
    ids=["a bit", "cut", "missing", "the record"],
)
def test_the_one_before_a_damaged_checkpoint_resumes_with_a_notice(name, damage, sft, tmp_path, caplog):
    words = [*sft, "checkpoint.every=1", "logger=[tensorboard]"]
    broken = shutil.copytree(runs.here(tmp_path / "whole", *words), tmp_path / "broken")
    damage(broken / "checkpoints/step-3" / name)
    runs.assert_same(runs.here(broken, *words), tmp_path / "whole", tolerance=0)
    assert "step-3 is damaged" in caplog.text and "goes on from step-2" in caplog.text
    assert [event.step for event in EventAccumulator(str(broken / "tb")).Reload().Scalars("loss")] == [1, 2, 3]
    for step in (2, 3):
        damage(broken / f"checkpoints/step-{step}" / name)
    with pytest.raises(ConfigError, match=r"step-3 is damaged.*step-2 is damaged.*no whole one is older"):
        runs.here(broken, *words)


def test_files_count_by_their_content_and_not_by_their_place(sft, model_folder, rows_file, tmp_path):
    runs.here(tmp_path / "run", *sft)
    model, rows = shutil.copytree(model_folder, tmp_path / "model"), shutil.copy(rows_file, tmp_path / "rows.jsonl")
    moved = [*sft, f"model.path={model}", f"data.train={rows}"]
    assert runs.summary(runs.here(tmp_path / "run", *moved, "train.steps=4"))["steps"] == 4
    rows.write_text(rows.read_text().replace("9", "8"))
    flip_a_bit(model / "model.safetensors")
    with pytest.raises(ConfigError, match=r"content of model.path=.* has changed; the content of data.train="):
        runs.here(tmp_path / "run", *moved, "train.steps=5")


def test_the_reference_is_not_saved_and_one_that_format_1_holds_is_read_back(small, tmp_path):
    words = [*small, "algo=grpo", "train.steps=1"]
    path = runs.here(tmp_path, *words) / "checkpoints/step-1"
    assert not (path / "reference").exists()
    (path / "reference").mkdir()
    shutil.copy(path / "actor/weight-0.safetensors", path / "reference")
    record = checkpoint_record.read(path) | {"roles": ["actor", "reference"], "format_version": 1}
    record["files"]["reference/weight-0.safetensors"] = record["files"]["actor/weight-0.safetensors"]
    checkpoint_record.write(path, record)
    assert runs.metrics(runs.here(tmp_path, *words, "train.steps=2"))[-1]["actor/kl_loss"] == 0


def test_saving_by_the_clock(sft, tmp_path):
    for minutes, steps in ((1e-9, [1, 2, 3]), (60, [3])):
        runs.here(tmp_path / str(minutes), *sft, f"checkpoint.every_minutes={minutes}", "checkpoint.keep=9")
        assert saved_steps(tmp_path / str(minutes)) == steps
