"""Models whose chat template closes a turn with a token that they have never been taught."""

import torch

from tests.support import tiny


def save(folder, case="llama", **overrides):
    """As Qwen's base models are shipped: the template closes turns with <stop>, and the only EOS is <eos>."""
    stock = tiny.model(case, **overrides)
    with torch.no_grad():
        stock.get_output_embeddings().weight[tiny.STOP] = 0
    stock.save_pretrained(folder)
    tiny.tokenizer(tiny.TEMPLATE.replace("<eos>", "<stop>")).save_pretrained(folder)
    return folder


def with_new_token(folder):
    """Return the keys for a tokenizer whose template closes turns with a token that the tiny models lack."""
    tokenizer = tiny.tokenizer(tiny.TEMPLATE.replace("<eos>", "<end>"))
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return [f"model.tokenizer={folder}", "model.resize_embeddings=true"]
