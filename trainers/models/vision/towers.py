"""The towers of a multimodal model: the parts that read images or sound, which no text passes through."""

from typing import Any

from transformers import PreTrainedModel


def language_model_of(hf_model: Any) -> Any:
    """Return the innermost model that has the embedding, or None if the model reads only text."""
    if hf_model.config.get_text_config() is hf_model.config:
        return None
    embedding = hf_model.get_input_embeddings()
    models = [module for module in hf_model.modules() if isinstance(module, PreTrainedModel)]
    return [model for model in models if embedding in model.modules()][-1]


def media_token_ids(config: Any) -> list[int]:
    """Return the tokens that stand for a part of an image, a video or a sound. No model may draw them."""
    found = {getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")}
    return sorted(
        token_id for token_id in found if token_id is not None and token_id < config.get_text_config().vocab_size
    )


def tower_module_names(hf_model: Any) -> set[str]:
    """Return the names of the modules that are outside the language model and its head."""
    language_model = language_model_of(hf_model)
    if language_model is None:
        return set()
    text_modules = {*language_model.modules(), *hf_model.get_output_embeddings().modules()}
    return {name for name, module in hf_model.named_modules() if text_modules.isdisjoint(module.modules())}


def freeze_towers(hf_model: Any) -> None:
    """Freeze the towers. They get no gradient, but weight decay would shrink them."""
    for name in tower_module_names(hf_model):
        hf_model.get_submodule(name).requires_grad_(False)
