"""What the tests of LoRA and of exported models share."""

import json

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import runs, tiny
from trainers.algorithms.context import Context
from trainers.distributed.peers import Peers

PROMPT, RESPONSE = np.arange(5, 12), np.arange(12, 20)


def context(folder, *overrides):
    return Context(runs.prepare(folder, overrides).config, runs.CPU, Peers())


def foreign_adapter(base, folder, **settings):
    """Made and saved by PEFT itself, with random weights."""
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "up_proj"]} | settings)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "trainable_tokens_delta" in name:
            torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(folder)
    return model.eval()


def edit_config(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.no_grad()
def held_out_loss(stock, tokenizer):
    log_probs = []
    for row in runs.lines(runs.HELD_OUT_FILE):
        turns = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"]
        whole = tokenizer.apply_chat_template(turns)["input_ids"]
        log_probs.append(tiny.stock_log_probs(stock, prompt, whole[len(prompt) :]))
    return -torch.cat(log_probs).mean().item()


def assert_exported_as_trained(run, *models):
    tokenizer = AutoTokenizer.from_pretrained(run / "final")
    for stock in models:
        assert held_out_loss(stock, tokenizer) == pytest.approx(runs.metrics(run)[-1]["eval/loss"], abs=5e-5)
