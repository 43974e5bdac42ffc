"""An export in the middle of a run must leave everything that training goes on with as it was."""

import copy
import random

import numpy as np
import pytest
import torch

from tests.support import chat_base, runs
from trainers.config.schema import LoraConfig, ModelConfig
from trainers.data.cache import Cache
from trainers.data.sample import Sample
from trainers.models.hf.saving import save_language_model
from trainers.models.source import ModelSource

SAMPLE = Sample(np.arange(5, 12), np.array([7, 4, 9]), np.ones(3, dtype=bool))


def snapshot(source, model):
    """Return the tensors, and then all else."""
    hf_model, tokenizer = model.hf_model, source.tokenizer
    (pack,) = model.split([SAMPLE], 64)
    live = dict(hf_model.named_parameters()) | dict(hf_model.named_buffers())
    tensors = {name: tensor.detach().clone() for name, tensor in live.items()}
    tensors |= {"log-probs": model(pack).log_probs.detach(), "random": torch.get_rng_state()}
    others = {
        "storage": {name: (id(tensor), tensor.data_ptr(), tensor.requires_grad) for name, tensor in live.items()},
        "modules": [(name, id(part), part.training, part.forward) for name, part in hf_model.named_modules()],
        "configs": [hf_model.config.to_dict(), source.generation_config.to_dict()],
        "attention": hf_model.config._attn_implementation,
        "peft": {name: config.to_dict() for name, config in getattr(hf_model, "peft_config", {}).items()},
        "tokenizer": [tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, tokenizer.chat_template],
        "source": copy.deepcopy([source.stop_ids, source.record(), source.overrides, source.describe()]),
        "random": random.getstate(),
    }
    return tensors, others


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("qwen3_moe", {}),
        ("gpt2", {"lora": LoraConfig(rank=2, merge=True)}),
        ("llama", {"lora": LoraConfig(rank=2, merge=True, train_embeddings=True)}),
        ("llama", {"lora": LoraConfig(rank=2, merge=True), "quantize": "nf4", "resize_embeddings": True}),
    ],
    ids=["whole", "token rows", "embeddings", "nf4 and resized"],
)
def test_saving_changes_nothing_and_can_be_repeated(case, settings, tmp_path):
    config = ModelConfig(str(chat_base.save(tmp_path / "base", case)), **settings)
    if config.resize_embeddings:
        config.tokenizer = str(tmp_path / "tokenizer")
        chat_base.with_new_token(config.tokenizer)
    source = ModelSource(config, 0, runs.CPU, Cache())
    source.end_with("<stop>")
    model = source.policy(1.0, 64).load()
    source.release()
    trained = [(name, parameter.detach()) for name, parameter in model.named_weights() if parameter.requires_grad]
    for _, weight in trained:
        weight.normal_(std=0.2)

    tensors_before, others_before = snapshot(source, model)
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        save_language_model(source, model.hf_model, trained, tmp_path / name)
    tensors_after, others_after = snapshot(source, model)

    torch.testing.assert_close(tensors_after, tensors_before, atol=0, rtol=0)
    assert others_after == others_before
    first, second = files_in(tmp_path / "first"), files_in(tmp_path / "second")
    assert first.keys() == second.keys()
    # safetensors writes an adapter's metadata in no fixed order.
    assert all(first[path] == second[path] for path in first if path.name != "adapter_model.safetensors")
