"""final/: the trained model, for `from_pretrained`."""

import copy
from pathlib import Path
from typing import Any

import torch

from trainers.checkpoint.files import replacing
from trainers.engines.base import ACTOR, Engine


def export(folder: Path, engine: Engine, tokenizer: Any) -> None:
    """Always in fp32: rounding to bf16 would undo much of what a low learning rate has done."""
    is_first = engine.peers.is_first
    weights = {name: tensor.cpu() for kind, name, tensor in engine.state(ACTOR) if kind == "weight" and is_first}
    with engine.whole_model(ACTOR) as model:
        if is_first:
            with replacing(folder) as partial:
                _save(model.stock, weights, partial)
                tokenizer.save_pretrained(partial)
    engine.peers.wait()


def _save(stock: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
    parameters = dict(stock.named_parameters(remove_duplicate=False))
    buffers = {name: tensor for name, tensor in stock.state_dict().items() if name not in parameters}
    # Published models carry generation settings that transformers loads, but refuses to save.
    generation, stock.generation_config = stock.generation_config, type(stock.generation_config)()
    try:
        stock.save_pretrained(folder, state_dict=weights | buffers)
    finally:
        stock.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")
    config = copy.deepcopy(stock.config)
    config.dtype = torch.float32  # the model says bf16 where it computes in that
    config.save_pretrained(folder)
