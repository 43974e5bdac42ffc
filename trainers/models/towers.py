"""The parts of a model that read images or sound, which no text passes through."""

from typing import Any

from transformers import PreTrainedModel


def tower_modules(stock: Any) -> set[str]:
    """Return the names of the modules outside the language model and its head."""
    if stock.config.get_text_config() is stock.config:
        return set()
    embedding = stock.get_input_embeddings()
    models = [module for module in stock.modules() if isinstance(module, PreTrainedModel)]
    innermost = [model for model in models if embedding in model.modules()][-1]
    used = {*innermost.modules(), *stock.get_output_embeddings().modules()}
    return {name for name, module in stock.named_modules() if used.isdisjoint(module.modules())}


def freeze_towers(stock: Any) -> None:
    """They get no gradient, but weight decay would shrink them."""
    for name in tower_modules(stock):
        stock.get_submodule(name).requires_grad_(False)
