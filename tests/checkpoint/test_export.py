"""`export RUN`: equal to final/, loaded by stock transformers, and uploaded."""

import json
import shutil
import threading
import weakref

import pytest
import torch
from huggingface_hub import constants
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.support import chat_base, reopened, runs, tiny
from tests.support.hub import MockHub
from trainers.checkpoint import rounding
from trainers.checkpoint.tensor_files import TensorReader
from trainers.commands import export as command
from trainers.config.errors import ConfigError, RunError
from trainers.distributed.peers import Peers
from trainers.models.hf import weight_files

IDS = torch.tensor([[5, 6, 7, 8]])


def export(run, folder, *words):
    reopened.here("export", run, f"to={folder}", *words)
    return folder


def dtypes(folder):
    return {tensor.dtype for path in folder.glob("*.safetensors") for tensor in load_file(path).values()}


@pytest.fixture(scope="module")
def whole(sft, tmp_path_factory):
    return runs.here(tmp_path_factory.mktemp("whole"), *sft, "checkpoint.every=2")


@pytest.mark.parametrize("case", ["critic", "new_token", "nf4", "own_class", "from_scratch", "own_module"])
def test_the_last_step_is_final(case, common, small, sft, tmp_path):
    network = runs.ROOT / "tests/compatibility/user/network.py"
    (tmp_path / "mine.py").write_text("from trainers.algorithms.supervised import *\nclass Mine(Supervised): pass")
    words = {
        "critic": [*small, "algo=ppo"],
        "new_token": [*sft, *chat_base.with_new_token(tmp_path / "new"), "model.lora.rank=2", "model.lora.merge=true"],
        "nf4": [*sft, "model.lora.rank=2", "model.quantize=nf4", "model.lora.merge=true"],
        "own_class": [
            *sft,
            f"algo._target_={tmp_path}/mine.py:Mine",
            f"model.path={chat_base.save(tmp_path / 'base')}",
        ],
        "from_scratch": ["algo=pretrain", f"model.tokenizer={tmp_path}/new", "model.shape.num_hidden_layers=1"],
        "own_module": ["algo=custom", f"model.module._target_={network}:Network"],
    }[case]
    if case == "own_module":
        words.append(f"data.dataset._target_={network}:Points")
    if case == "from_scratch":
        words += ["model.shape.hidden_size=16", "model.shape.intermediate_size=16", "hw.peak_tflops=1"]
    run = runs.here(tmp_path / "run", *words, "train.steps=2", "logger=[]")
    reopened.assert_same_model(export(run, tmp_path / "model"), run / "final")
    assert dtypes(export(run, tmp_path / "half", "dtype=fp16")) - {torch.int64} == {torch.float16}


@pytest.mark.parametrize("more", [[], ["model.lora.rank=2"]], ids=["whole", "LoRA"])
def test_a_reward_model(more, on_preferences, tmp_path):
    run = runs.here(tmp_path / "run", *on_preferences["reward_model"], *more)
    reopened.assert_same_model(export(run, tmp_path / "model"), run / "final")
    rounded = AutoModelForSequenceClassification.from_pretrained(export(run, tmp_path / "half", "dtype=bf16"))
    wanted = AutoModelForSequenceClassification.from_pretrained(run / "final", dtype=torch.bfloat16)
    assert torch.equal(rounded(IDS).logits, wanted(IDS).logits)


def test_an_earlier_step_is_the_final_of_a_shorter_run(whole, sft, tmp_path):
    shorter = runs.here(tmp_path / "shorter", *sft, "train.steps=2")
    reopened.assert_same_model(export(whole, tmp_path / "model", "step=2"), shorter / "final")


def test_an_empty_folder_is_filled_and_not_replaced(whole, tmp_path):
    folder = tmp_path / "private"
    folder.mkdir(mode=0o700)
    (folder / ".partial").mkdir()  # A kill has left it.
    (folder / ".partial/shard-0").touch()
    before = folder.stat()
    reopened.assert_same_model(export(whole, folder), whole / "final")
    assert (folder.stat().st_ino, folder.stat().st_mode) == (before.st_ino, before.st_mode)


def test_a_file_that_appears_during_the_export_is_kept(whole, tmp_path, monkeypatch):
    monkeypatch.setattr(rounding, "round_model", lambda *_: (tmp_path / "config.json").write_text("mine"))
    with pytest.raises(ConfigError, match="is not empty"):
        export(whole, tmp_path, "dtype=bf16")
    assert reopened.contents(tmp_path) == {"config.json": b"mine"}


def test_the_keys_serve_without_a_stored_config(adapter, sft, tmp_path):
    words = [f"export.checkpoint={adapter.parent}/checkpoints/step-5", f"export.to={tmp_path}/model"]
    words += ["command=export", "model.lora.rank=4", "export.dtype=bf16", "export.merge=true"]
    command.run(runs.prepare(tmp_path, [*sft, *words]).config, runs.CPU, Peers(), {})
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").dtype == torch.bfloat16


def test_an_adapter_alone_or_merged(adapter, model_folder, tmp_path):
    alone = export(adapter.parent, tmp_path / "alone", "merge=false", "dtype=bf16")
    assert dtypes(alone) == {torch.bfloat16} and not (alone / "merged").exists()
    by_peft = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_folder), adapter).merge_and_unload()
    merged = AutoModelForCausalLM.from_pretrained(export(adapter.parent, tmp_path / "merged", "merge=true"))
    assert not hasattr(merged, "peft_config")
    torch.testing.assert_close(merged.state_dict(), by_peft.state_dict())
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(alone)(IDS).logits, merged(IDS).logits, atol=0.05, rtol=0
    )


@pytest.mark.launch
def test_the_shards_of_two_ranks(sft, tmp_path, monkeypatch):
    experts = f"model.path={tiny.save(tmp_path / 'experts', 'qwen3_moe')}"
    layouts = {tmp_path / "zero3": ["engine=zero3", experts], tmp_path / "tp": ["engine=mesh", "engine.tp=2"]}
    runs.on_ranks(2, {run: [*sft, *layout] for run, layout in layouts.items()})
    for run in layouts:
        reopened.assert_same_model(export(run, run / "model"), run / "final")

    monkeypatch.setattr(weight_files, "SHARD_BYTES", 1)
    sharded = export(tmp_path / "zero3", tmp_path / "sharded", "dtype=bf16")
    index = json.loads((sharded / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(path.stat().st_size for path in sharded.glob("model-*"))
    wanted = AutoModelForCausalLM.from_pretrained(tmp_path / "zero3/final", dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(sharded).state_dict(), wanted, atol=0, rtol=0)


def test_only_a_few_layers_are_held_at_once(sft, tmp_path, monkeypatch):
    run = runs.here(tmp_path / "run", *sft, f"model.path={tiny.save(tmp_path / 'deep', num_hidden_layers=12)}")
    read, held, counts = TensorReader.__call__, weakref.WeakSet(), []

    def noting(*arguments):
        tensors = read(*arguments)
        held.add(tensors["weight"].untyped_storage())
        counts.append(len(held))
        return tensors

    monkeypatch.setattr(TensorReader, "__call__", noting)
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 1)
    export(run, tmp_path / "model")
    assert len(counts) > 100 and 9 <= max(counts) <= 20  # A layer has nine.


def test_rounding_spares_what_must_stay_exact(tmp_path):
    tensors = {"a.weight": torch.tensor([1e5]), "gate.bias": torch.tensor([1.001]), "count": torch.tensor([257])}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=r"a\.weight has values beyond the range of fp16"):
        rounding.round_model(tmp_path, torch.float16, kept=[])
    rounding.round_model(tmp_path, torch.bfloat16, kept=["gate"])
    wanted = tensors | {"a.weight": tensors["a.weight"].bfloat16()}
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), wanted, atol=0, rtol=0)


def test_another_base_or_a_damaged_checkpoint_is_refused(whole, other_model, tmp_path):
    with pytest.raises(ConfigError, match="is of another model"):
        export(whole, tmp_path / "model", f"model.path={other_model}")
    run = shutil.copytree(whole, tmp_path / "run")
    with (run / "checkpoints/step-3/actor/weight-0.safetensors").open("ab") as file:
        file.write(b"0")
    with pytest.raises(ConfigError, match="step-3 is damaged"):
        export(run, tmp_path / "model")
    assert list(tmp_path.iterdir()) == [run]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)  # The server speaks LFS.
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
        monkeypatch.setenv("HF_TOKEN", "writer")
        yield server
        server.shutdown()


def test_an_upload_is_private_unless_asked(whole, hub, tmp_path):
    folder = export(whole, tmp_path / "model", "hub=me/model", "dtype=bf16")
    assert hub.newest("me/model") == reopened.contents(folder) | {".gitattributes": b""}
    export(whole, tmp_path / "open", "export.hub=me/open", "export.private=false")
    assert hub.private == {"me/model": True, "me/open": False}

    hub.refuses_commits = True
    with pytest.raises(RunError, match=r"is whole, but its upload has failed .* hf upload me/late .*late --private"):
        export(whole, tmp_path / "late", "hub=me/late")
    reopened.assert_same_model(tmp_path / "late", whole / "final")


def test_an_upload_that_would_fail_or_harm_is_refused_before_the_export(whole, hub, tmp_path, monkeypatch):
    hub.commit("me/taken", {"config.json": b"{}"})
    hub.commit("me/public", {"README.md": b""})
    for token, name, message in [
        ("writer", "me/taken", "already has config.json"),
        ("writer", "me/public", "exists, and is public"),
        ("writer", "you/model", "cannot write to you"),
        ("reader", "me/model", "may only read"),
        ("stale", "me/model", "Check the token"),
        ("", "me/model", "hf auth login"),
    ]:
        monkeypatch.setenv("HF_TOKEN", token)
        with pytest.raises(ConfigError, match=message):
            export(whole, tmp_path / "model", f"hub={name}")
    assert not list(tmp_path.iterdir()) and len(hub.files) == 2
