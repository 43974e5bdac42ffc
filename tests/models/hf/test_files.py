"""Models from a hub, which these tests serve themselves."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM

from tests.support import runs, tiny
from tests.support.adapters import edit_config, foreign_adapter
from tests.support.hub import MockHub
from trainers.config.errors import ConfigError
from trainers.config.schema import LoraConfig, ModelConfig
from trainers.data.cache import Cache
from trainers.models.hf.hub import run_here
from trainers.models.source import ModelSource


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("TRAINERS_CACHE", str(tmp_path / "cache"))
        yield server
        server.shutdown()


def opened(cache=None, run_on_main_process=run_here, resumed=None, **settings):
    return ModelSource(
        ModelConfig(**{"path": "a/b"} | settings), 0, runs.CPU, cache or Cache(), run_on_main_process, resumed
    )


def assert_has_weights_of(source, seed):
    loaded = source.policy(1.0, 64).load().hf_model
    torch.testing.assert_close(loaded.state_dict(), tiny.model(seed=seed).state_dict(), atol=0, rtol=0)


def sharded(folder):
    """With names that only the index tells, and with files that transformers has no use for."""
    tiny.model().save_pretrained(folder, max_shard_size="20KB")
    tiny.tokenizer({"default": tiny.TEMPLATE, "tool_use": "tools"}).save_pretrained(folder)
    for path in folder.glob("model-*"):
        path.rename(folder / path.name.replace("model-", "layers-"))
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"layers-'))
    (folder / "LICENSE.txt").write_text("Free.")
    (folder / "onnx").mkdir()
    (folder / "onnx/config.json").write_text("{}")
    return folder


def test_what_from_pretrained_loads_loads(hub, tmp_path):
    hub.push("a/b", sharded(tmp_path / "repository"))
    source = opened()
    assert source.tokenizer.chat_template == {"default": tiny.TEMPLATE, "tool_use": "tools"}
    assert_has_weights_of(source, seed=0)
    assert not any("onnx" in request for request in hub.requests)


def test_what_from_pretrained_has_cached_loads_offline(hub, model_folder, tmp_path, monkeypatch):
    hub.push("a/b", sharded(tmp_path / "repository"))
    AutoModelForCausalLM.from_pretrained("a/b")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert not any(tmp_path.glob("hub/**/LICENSE.txt"))
    assert_has_weights_of(opened(tokenizer=str(model_folder)), seed=0)
    next(tmp_path.glob("hub/*/snapshots/*/layers-00002*")).unlink()
    with pytest.raises(ConfigError, match="layers-00002"):
        opened(tokenizer=str(model_folder)).policy(1.0, 64)


@pytest.mark.parametrize("lost", ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_cache_without_a_file_that_changes_the_result_will_not_do(lost, hub, model_folder, monkeypatch):
    hub.push("a/b", model_folder)
    (opened().files.folder / lost).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=lost):
        opened()


def test_a_cached_model_loads_while_the_hub_is_down(hub, model_folder):
    hub.push("a/b", model_folder)
    opened().fetch()
    hub.requests.clear()
    hub.is_down = True
    assert_has_weights_of(opened(), seed=0)
    assert len(hub.requests) == 1
    with pytest.raises(ConfigError, match="503"):
        opened(path="a/uncached")


def test_a_run_reads_one_commit_on_all_ranks_whatever_is_pushed(hub, model_folder, tmp_path):
    answers = []

    def as_first_rank(question):
        answers.append(question())
        return answers[-1]

    first = hub.push("a/b", model_folder)
    source = opened(run_on_main_process=as_first_rank)
    hub.push("a/b", tiny.save(tmp_path / "newer", seed=1))
    assert_has_weights_of(source, seed=0)
    assert_has_weights_of(opened(run_on_main_process=lambda _: answers.pop(0)), seed=0)
    assert_has_weights_of(opened(revision=first), seed=0)
    assert_has_weights_of(opened(), seed=1)
    assert f"commit {first[:10]}" in source.describe()
    with pytest.raises(ConfigError, match="does not serve it at revision v9"):
        opened(revision="v9")
    with pytest.raises(ConfigError, match=r"model.revision has no effect on a folder"):
        opened(path=str(model_folder), revision="v1")


def test_a_resume_and_an_adapter_keep_their_commit(hub, sft, model_folder, tmp_path):
    first = hub.push("a/b", model_folder, ref="v1")
    words = [*sft, "model.path=a/b", "model.lora.rank=2"]
    whole = runs.here(tmp_path / "whole", *words, "model.revision=v1")
    hub.refs["a/b", "main"] = first
    resumed = runs.here(tmp_path / "resumed", *words, "train.steps=1")
    hub.push("a/b", tiny.save(tmp_path / "newer", seed=1))
    runs.assert_same(runs.here(resumed, *words), whole, tolerance=0)
    assert json.loads((resumed / "final/adapter_config.json").read_text())["revision"] == first
    assert json.loads((resumed / "commits.json").read_text()) == {"a/b": first}
    assert opened(lora=LoraConfig(init=str(resumed / "final"))).files.folder.name == first
    # Stock transformers would take the newest commit of the base, unless the weights are beside the adapter.
    second = runs.here(tmp_path / "second", *sft, "model.path=a/b", f"model.lora.init={whole / 'final'}")
    loaded = AutoModelForCausalLM.from_pretrained(second / "final")
    assert torch.equal(loaded.get_input_embeddings().weight, tiny.model(seed=0).get_input_embeddings().weight)


def test_pins_of_the_first_release_spare_a_run_the_hub(hub, model_folder, tmp_path):
    snapshot = shutil.copytree(model_folder, tmp_path / "snapshots" / ("a" * 40))
    for patterns in (["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py"], ["model*.safetensors"]):
        Cache(is_preparing=True).fetch(["model", "a/b", patterns], lambda: snapshot)
    assert_has_weights_of(opened(), seed=0)
    assert not hub.requests


def test_a_base_on_the_hub_is_known_by_its_weights(hub, sft, model_folder, tmp_path):
    hub.push("a/b", sharded(tmp_path / "repository"))
    hub.push("other/b", tiny.save(tmp_path / "other", seed=1))
    foreign_adapter(model_folder, tmp_path / "peft")
    edit_config(tmp_path / "peft", base_model_name_or_path="a/b")
    hub.push("a/adapter", tmp_path / "peft")
    assert runs.job(*sft[1:], "model.lora.init=a/adapter").config.model.path == "a/b"
    opened(path=str(model_folder), lora=LoraConfig(init="a/adapter")).policy(1.0, 64)
    with pytest.raises(ConfigError, match="same shape, but other weights"):
        opened(path="other/b", lora=LoraConfig(init="a/adapter")).policy(1.0, 64)

    # The other ranks take the first one's word, and fetch nothing of that base.
    shutil.rmtree(tmp_path / "hub/models--a--b")
    hub.requests.clear()
    opened(
        path=str(model_folder), lora=LoraConfig(init=str(tmp_path / "peft")), run_on_main_process=lambda _: None
    ).policy(1, 64)
    assert not hub.requests


def test_one_rank_downloads_while_the_others_wait(hub, model_folder):
    commit = hub.push("a/b", model_folder)
    with ThreadPoolExecutor(3) as ranks:
        list(ranks.map(lambda _: opened().fetch(), range(3)))
    assert hub.requests.count(f"/a/b/resolve/{commit}/model.safetensors") == 2  # its size, and then its content
