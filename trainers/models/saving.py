"""A trained language model in the forms that other tools load."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from trainers.models import lora
from trainers.models.source import ModelSource


def save_language_model(source: ModelSource, stock: Any, weights: Mapping[str, torch.Tensor], folder: Path) -> None:
    """Always in fp32: rounding to bf16 would undo much of what a low learning rate has done."""
    if not source.settings.lora.is_on:
        _save_whole(source, stock, weights, folder)
        return
    source.tokenizer.save_pretrained(folder)
    local = Path(source.settings.path).expanduser()
    base = str(local.absolute()) if local.is_dir() else source.settings.path
    lora.save(stock, weights, folder, base, source.files.fingerprint())
    if source.settings.lora.merge:
        import peft

        # Onto the source's own weights: those in memory may be rounded or quantized.
        config = source.files.config(source.settings.config)
        fresh = source.files.weights(AutoModelForCausalLM, "a causal LM", config=config, dtype=torch.float32)
        whole = peft.PeftModel.from_pretrained(fresh, folder, torch_device="cpu").merge_and_unload()
        _save_whole(source, whole, dict(whole.named_parameters()), folder / "merged")


def _save_whole(source: ModelSource, stock: Any, weights: Mapping[str, torch.Tensor], folder: Path) -> None:
    source.tokenizer.save_pretrained(folder)
    parameters = dict(stock.named_parameters(remove_duplicate=False))
    buffers = {name: tensor for name, tensor in stock.state_dict().items() if name not in parameters}
    # Published models carry generation settings that transformers loads, but refuses to save.
    generation, stock.generation_config = stock.generation_config, type(stock.generation_config)()
    try:
        stock.save_pretrained(folder, state_dict={**weights, **buffers})
    finally:
        stock.generation_config = generation
    if len(source.stop_ids) > 1:  # it has learned to end with any of them
        generation.eos_token_id = sorted(source.stop_ids)
    generation.to_json_file(folder / "generation_config.json")
    config = copy.deepcopy(stock.config)
    config.dtype = torch.float32  # the model says bf16 where it computes in that
    config.save_pretrained(folder)
