"""The parts of a model that read images or sound, which no text passes through."""

from typing import Any

from transformers import PreTrainedModel


def tower_modules(hf_model: Any) -> set[str]:
    """Return the names of the modules outside the language model and its head."""
    if hf_model.config.get_text_config() is hf_model.config:
        return set()
    embedding = hf_model.get_input_embeddings()
    models = [module for module in hf_model.modules() if isinstance(module, PreTrainedModel)]
    innermost = [model for model in models if embedding in model.modules()][-1]
    used = {*innermost.modules(), *hf_model.get_output_embeddings().modules()}
    return {name for name, module in hf_model.named_modules() if used.isdisjoint(module.modules())}


def freeze_towers(hf_model: Any) -> None:
    """They get no gradient, but weight decay would shrink them."""
    for name in tower_modules(hf_model):
        hf_model.get_submodule(name).requires_grad_(False)
