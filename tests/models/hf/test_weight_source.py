"""Loading and saving a layer at a time, against `from_pretrained`."""

import json
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support import runs, tiny
from trainers.config.errors import ConfigError
from trainers.config.schema import ModelConfig
from trainers.data.cache import Cache
from trainers.models.causal_lm import PackedLM
from trainers.models.hf import saving, weight_files
from trainers.models.source import ModelSource


def source(folder):
    return ModelSource(ModelConfig(str(folder)), 0, runs.CPU, Cache())


def assert_loads_as_stock(model, folder):
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), atol=0, rtol=0)


@pytest.mark.parametrize("case", [*tiny.FAST, *tiny.PLAIN])
def test_each_family_loads_takes_its_path_and_is_saved_in_shards(case, tmp_path, monkeypatch):
    opened = source(tiny.save(tmp_path / "source", case))
    model = opened.policy(1.0, 64).load()
    assert isinstance(model, PackedLM) == (case in tiny.FAST)
    assert_loads_as_stock(model.hf_model, tmp_path / "source")
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 1)
    (tmp_path / "saved").mkdir()
    saving.save_language_model(opened, model.hf_model, model.named_weights(), tmp_path / "saved")
    assert_loads_as_stock(model.hf_model, tmp_path / "saved")
    saved = json.loads((tmp_path / "saved/model.safetensors.index.json").read_text())["weight_map"]
    assert saved.keys() == load_file(tmp_path / "source/model.safetensors").keys() and len(set(saved.values())) > 2


def test_shards_in_bf16_and_the_older_format(tmp_path):
    for name in ("shards", "pickled"):
        tiny.tokenizer().save_pretrained(tmp_path / name)
    stock = tiny.model("qwen3_moe").bfloat16()
    stock.save_pretrained(tmp_path / "shards", max_shard_size="5KB")
    stock.config.save_pretrained(tmp_path / "pickled")
    torch.save(stock.state_dict(), tmp_path / "pickled/pytorch_model.bin")
    for name in ("shards", "pickled"):
        assert_loads_as_stock(source(tmp_path / name).policy(1.0, 64).load().hf_model, tmp_path / "shards")


def test_a_built_model_holds_one_matrix_and_reads_only_the_layers_that_are_wanted(tmp_path):
    opened = source(tiny.save(tmp_path, num_hidden_layers=16, hidden_size=128, intermediate_size=512))
    model = opened.policy(1.0, 64)
    held = {(storage := parameter.untyped_storage()).data_ptr(): storage.nbytes() for parameter in model.parameters()}
    assert sum(held.values()) < 4 * model.hf_model.num_parameters() / 30
    assert {name[:15] for name, _ in opened.loader.weight_source.read({"model.layers.3.mlp.up_proj.weight"})} == {
        "model.layers.3."
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("model.norm.weight"), "its files lack model.norm.weight"),
        (
            lambda t: t.update({"model.norm.weight": torch.ones(3)}),
            r"model.norm.weight is \[3\], and its config says \[32\]",
        ),
        (lambda t: t.update({"lm_head.weight": torch.ones(24, 32)}), "tie_word_embeddings=false"),
    ],
    ids=["missing", "shape", "untied"],
)
def test_files_that_do_not_fit_are_refused(change, message, tmp_path):
    tensors = load_file(tiny.save(tmp_path) / "model.safetensors")
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "changed")
    (tmp_path / "changed").replace(tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=message):
        source(tmp_path).policy(1.0, 64).load()


def test_overrides_that_would_do_nothing_are_refused(model_folder):
    def opened(**overrides):
        return ModelSource(ModelConfig(str(model_folder), config=overrides), 0, runs.CPU, Cache())

    assert opened(attention_dropout=0.0).config.attention_dropout == 0
    with pytest.raises(ConfigError, match=r"model.config.attention_dropout=0.5 would have no effect"):
        opened(attention_dropout=0.5)
    with pytest.raises(ConfigError, match=r"Write model.config.rope_parameters.rope_theta\."):
        opened(rope_theta=500000)


def test_a_pickle_that_holds_more_than_tensors_is_refused(tmp_path):
    (tiny.save(tmp_path) / "model.safetensors").unlink()
    torch.save(tiny.model().state_dict() | {"extra": Fraction(1, 3)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ConfigError, match=r"Cannot load model.path=.*Weights only load failed"):
        source(tmp_path).policy(1.0, 64)


@pytest.mark.parametrize("index", ["{", "[]", '{"metadata": {}}'])
def test_a_damaged_index_gets_one_message(index, tmp_path):
    (tiny.save(tmp_path) / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(index)
    with pytest.raises(ConfigError, match=r"model.safetensors.index.json is damaged"):
        source(tmp_path).fetch()
