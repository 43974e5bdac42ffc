"""The embedding and the head beside LoRA: trained whole, or only in the rows of some tokens.

PEFT's own wrappers would make a copy and a gradient of the whole matrix in each pass, and hide the head from our
kernel. So the rows are a parameter of the stock module, and only the export takes PEFT's form.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainers import kernels
from trainers.config.errors import ConfigError
from trainers.models.head import Head, Scoring
from trainers.models.lora.adapter import Adapter
from trainers.models.patching import replace_forward

TOKEN_ROWS = "token_rows"  # the name of that parameter


def module_names(hf_model: Any) -> tuple[str, str]:
    """Return the names of the embedding and of the head."""
    names = {module: name for name, module in hf_model.named_modules()}
    return names[hf_model.get_input_embeddings()], names[hf_model.get_output_embeddings()]


def named_parameters(hf_model: Any) -> dict[str, Tensor]:
    """Return the parameters of the embedding and of the head. A tied weight comes under each of its names."""
    parameters: dict[str, Tensor] = {}
    for name in module_names(hf_model):
        parameters.update(hf_model.get_submodule(name).named_parameters(name))
    return parameters


def is_tied(hf_model: Any) -> bool:
    return hf_model.get_input_embeddings().weight is hf_model.get_output_embeddings().weight


def starting_values(hf_model: Any, base_values: Mapping[str, Tensor], adapter: Adapter | None) -> dict[str, Tensor]:
    """Return the values of `named_parameters` in fp32: the base's, with the matrices and rows that `adapter` brings."""
    embedding, head = (f"{name}.weight" for name in module_names(hf_model))
    values = {}
    for name in named_parameters(hf_model):
        stored_name = name if name in base_values else embedding  # A tied head is read under the embedding's name.
        values[name] = base_values[stored_name].float()
    if adapter is None:
        return values

    for name, value in adapter.embeddings.items():
        _check_fit(adapter, name, values, value.shape)
        values[name] = value.float()
    for name, (token_ids, rows) in adapter.token_rows.items():
        _check_fit(adapter, name, values, (max(token_ids) + 1, rows.shape[1]), model_may_be_longer=True)
        values[name] = values[name].index_copy(0, torch.tensor(token_ids), rows.float())
        if is_tied(hf_model) and name == embedding and head not in adapter.token_rows:
            values[head] = values[embedding]
    if is_tied(hf_model) and not torch.equal(values[embedding], values[head]):
        raise ConfigError(
            f"{adapter.label} has trained apart a head and an embedding that are tied. Merge it with PEFT."
        )
    return values


def attach_whole(hf_model: Any, values: Mapping[str, Tensor], trainable: bool) -> None:
    """Give the model an embedding and a head of its own, in place of those that it shares with the other roles."""
    replacements: dict[Tensor, torch.nn.Parameter] = {}  # A tied pair gets one.
    for name, shared in named_parameters(hf_model).items():
        if shared not in replacements:
            replacements[shared] = torch.nn.Parameter(values[name].to(shared.device, copy=True), trainable)
        module_name, _, attribute = name.rpartition(".")
        setattr(hf_model.get_submodule(module_name), attribute, replacements[shared])


def attach_rows(hf_model: Any, values: Mapping[str, Tensor], token_ids: list[int], trainable: bool) -> None:
    """Give these tokens, in ascending order, rows of their own that take the place of the frozen ones."""
    embedding = hf_model.get_input_embeddings()
    head = hf_model.get_output_embeddings()
    if not isinstance(embedding, torch.nn.Embedding) or type(head) not in (torch.nn.Linear, Head):
        raise ConfigError(
            f"Token {token_ids[0]} is new to this model, and its row cannot train beside LoRA: the head is a "
            f"{type(head).__name__}, and the embedding a {type(embedding).__name__}. Train without model.lora."
        )
    device = embedding.weight.device
    for name, module in zip(module_names(hf_model), (embedding, head), strict=True):
        module.token_ids = token_ids
        module.register_buffer("token_index", torch.tensor(token_ids, device=device), persistent=False)
        module.token_rows = torch.nn.Parameter(values[f"{name}.weight"][token_ids].to(device), trainable)
    if is_tied(hf_model):
        head.token_rows = embedding.token_rows

    # For each token of the vocabulary: which of the rows is its own, or -1.
    row_of_token = torch.full([embedding.num_embeddings], -1, device=device)
    row_of_token[token_ids] = torch.arange(len(token_ids), device=device)
    embedding.register_buffer("row_of_token", row_of_token, persistent=False)
    replace_forward(embedding, functools.partial(_embedding_forward, embedding))
    replace_forward(head, functools.partial(_head_forward, head))


def with_rows(module: Any, weight: Tensor, rows: Tensor) -> Tensor:
    """Return a copy of the module's `weight` that has its tokens' `rows` in their places."""
    return weight.index_copy(0, module.token_index.to(weight.device), rows.to(weight))


def _embedding_forward(embedding: Any, tokens: Tensor) -> Tensor:
    frozen = type(embedding).forward(embedding, tokens)
    rows = embedding.row_of_token[tokens]
    trained = F.embedding(rows.clamp(min=0), embedding.token_rows)
    if hasattr(embedding, "embed_scale"):  # as Gemma's has
        trained = trained * embedding.embed_scale
    return torch.where(rows[..., None] >= 0, trained.to(frozen.dtype), frozen)


def _head_forward(head: Any, hidden: Tensor, scoring: Scoring | None = None) -> Any:
    """Do what `Head.forward` does, with the trained rows."""
    if scoring:
        transform, targets = scoring
        trained_rows = kernels.TrainedRows(head.token_ids, head.token_index, head.token_rows)
        return kernels.log_probs(hidden, head.weight, head.bias, transform, targets, trained_rows)
    trained_bias = None if head.bias is None else head.bias[head.token_index]
    trained_logits = F.linear(hidden, head.token_rows, trained_bias)
    logits = F.linear(hidden, head.weight, head.bias)
    return logits.index_copy(-1, head.token_index, trained_logits)


def _check_fit(
    adapter: Adapter, name: str, values: Mapping[str, Tensor], shape: Sequence[int], model_may_be_longer: bool = False
) -> None:
    """Check that the model's parameter `name` has the shape that the adapter needs, whose first size counts tokens."""
    if name not in values:
        raise ConfigError(
            f"{adapter.label} holds {name}, which is not of the head or the embedding. Merge it with PEFT."
        )
    model_shape = values[name].shape
    has_same_width = shape[1:] == model_shape[1:]
    if has_same_width and shape[0] > model_shape[0]:
        raise ConfigError(
            f"{adapter.label} has {shape[0]} tokens, and the model has {model_shape[0]}. "
            "Add model.resize_embeddings=true, with the adapter's tokenizer."
        )
    if not has_same_width or (shape[0] < model_shape[0] and not model_may_be_longer):
        raise adapter.wrong_base_error(f"{name} is {list(shape)}, where this model needs {list(model_shape)}")
