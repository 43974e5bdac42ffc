"""A model that can also see, trained on text."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Gemma3Config

from tests.support import runs, tiny
from tests.support.adapters import assert_exported_as_trained
from trainers.config.errors import ConfigError

PROCESSOR = {"preprocessor_config.json": '{"size": 8}', "processor_config.json": '{"image_seq_length": 4}'}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny.model("gemma3_windows").config.to_dict()
    config = Gemma3Config(text_config=text, vision_config=vision | {"image_size": 8, "patch_size": 4})
    config.mm_tokens_per_image = 4
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny.tokenizer(tiny.TEMPLATE.replace("<eos>", "<stop>")).save_pretrained(folder)
    for name, content in PROCESSOR.items():
        (folder / name).write_text(content)
    return folder


@pytest.mark.parametrize("words", [[], ["model.lora.rank=2", "model.lora.merge=true"]], ids=str)
def test_the_tower_is_left_alone_and_the_processor_is_exported(words, seeing, sft, tmp_path):
    run = runs.here(tmp_path, *sft, f"model.path={seeing}", "optim.weight_decay=0.5", runs.HELD_OUT, *words)
    whole = run / ("final/merged" if words else "final")
    before, after = (load_file(folder / "model.safetensors") for folder in (seeing, whole))
    assert before.keys() == after.keys()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and all("language_model" in name for name in changed)
    assert not words or all("language_model" in name for name in runs.weights(run))
    for folder in (run / "final", whole):
        assert {name: (folder / name).read_text() for name in PROCESSOR} == PROCESSOR
        assert_exported_as_trained(run, AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("model.config.rope_theta=5", "model.config.text_config.rope_parameters.full_attention.rope_theta"),
        ("model.config.text_config.hiden_size=5", "model.config.text_config.hiden_size is not in"),
        ("model.config.text_config.attention_dropout=0.5", "attention_dropout=0.5 would have no effect"),
    ],
)
def test_overrides_of_an_inner_config_are_checked(word, message, seeing, sft, tmp_path):
    with pytest.raises(ConfigError, match=message):
        runs.here(tmp_path, *sft, f"model.path={seeing}", word)
