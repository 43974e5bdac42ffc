"""The entropy and its gradient against stock transformers and PEFT, on both paths, with and without LoRA."""

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import runs, tiny
from trainers.config.schema import LoraConfig, ModelConfig
from trainers.data.cache import Cache
from trainers.data.sample import Sample
from trainers.models.causal_lm import PackedLM
from trainers.models.source import ModelSource

TEMPERATURE = 0.7
PROMPT = np.arange(5, 12)
RESPONSES = [np.array([12, 13, 6, 14]), np.array([12, 13, 20])]  # They share states, whose gradients must add up.


def with_random_adapter(stock, folder, **settings):
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["q_proj", "v_proj"], **settings)
    adapted = peft.get_peft_model(stock, config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.2)
    adapted.save_pretrained(folder)
    return adapted.eval()


def gradients(model):
    """By our names of the parameters."""
    found = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            name = name.removeprefix("base_model.model.")
            found[name.replace("token_adapter.trainable_tokens_delta.default", "token_rows")] = parameter.grad
    return found


@pytest.mark.parametrize("lora", [None, {}, {"trainable_token_indices": [6, 13]}], ids=["whole", "lora", "token rows"])
@pytest.mark.parametrize("case", ["llama", "lfm2"])
def test_the_entropy_and_its_gradient_are_the_stock_models(case, lora, tmp_path):
    settings = ModelConfig(str(tiny.save(tmp_path / "base", case)))
    stock = AutoModelForCausalLM.from_pretrained(settings.path)
    if lora is not None:
        stock = with_random_adapter(stock, tmp_path / "adapter", **lora)
        settings.lora = LoraConfig(init=str(tmp_path / "adapter"))
    model = ModelSource(settings, 0, runs.CPU, Cache()).policy(TEMPERATURE, 64).load()
    assert isinstance(model, PackedLM) == (case in tiny.FAST)

    samples = [Sample(PROMPT, response, np.ones(len(response), dtype=bool)) for response in RESPONSES]
    ours = []
    theirs = []
    for pack in model.split(samples, 64):
        ours.append(model(pack).entropy)
        for sample in pack.samples:
            logits = stock(input_ids=torch.from_numpy(sample.inputs).long()[None]).logits[0, len(PROMPT) - 1 :]
            theirs.append(torch.distributions.Categorical(logits=logits / TEMPERATURE).entropy())
    torch.testing.assert_close(torch.cat(ours), torch.cat(theirs))

    weights = torch.linspace(-1, 2, sum(map(len, RESPONSES)))
    (torch.cat(ours) @ weights).backward()
    (torch.cat(theirs) @ weights).backward()
    expected = gradients(stock)
    scale = max(gradient.abs().max().item() for gradient in expected.values())
    assert scale > 0.01
    torch.testing.assert_close(gradients(model.hf_model), expected, atol=2e-5 * scale, rtol=0)
