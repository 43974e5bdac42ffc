"""The towers of a multimodal model: the parts that read images or sound, which no text passes through."""

from typing import Any

from transformers import PreTrainedModel


def tower_module_names(hf_model: Any) -> set[str]:
    """Return the names of the modules that are outside the language model and its head."""
    if hf_model.config.get_text_config() is hf_model.config:
        return set()
    embedding = hf_model.get_input_embeddings()
    models = [module for module in hf_model.modules() if isinstance(module, PreTrainedModel)]
    language_model = [model for model in models if embedding in model.modules()][-1]  # the innermost
    text_modules = {*language_model.modules(), *hf_model.get_output_embeddings().modules()}
    return {name for name, module in hf_model.named_modules() if text_modules.isdisjoint(module.modules())}


def freeze_towers(hf_model: Any) -> None:
    """Freeze the towers. They get no gradient, but weight decay would shrink them."""
    for name in tower_module_names(hf_model):
        hf_model.get_submodule(name).requires_grad_(False)
