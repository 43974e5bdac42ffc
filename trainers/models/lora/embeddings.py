"""The embedding and the head beside LoRA: trained whole, or only in the rows of some tokens.

PEFT's own wrappers would make a copy and a gradient of the whole table in each pass, and hide the head from our kernel.
So the rows are a parameter of the stock module, and only the export takes PEFT's form.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainers import kernels
from trainers.config.errors import ConfigError
from trainers.models.head import Head
from trainers.models.lora.adapter import Adapter
from trainers.models.patching import replace_forward

ROWS = "token_rows"


def names_of(hf_model: Any) -> tuple[str, str]:
    """Return the names of the embedding and of the head."""
    names = {module: name for name, module in hf_model.named_modules()}
    return names[hf_model.get_input_embeddings()], names[hf_model.get_output_embeddings()]


def is_tied(hf_model: Any) -> bool:
    return hf_model.get_input_embeddings().weight is hf_model.get_output_embeddings().weight


def parameters_of(hf_model: Any) -> dict[str, Tensor]:
    """Return the parameters of both. A tied weight comes under each of its names."""
    found: dict[str, Tensor] = {}
    for name in names_of(hf_model):
        found |= dict(hf_model.get_submodule(name).named_parameters(name))
    return found


def starting_values(hf_model: Any, base: Mapping[str, Tensor], start: Adapter | None) -> dict[str, Tensor]:
    """Return the values of `parameters_of`: the base's, with the tables and rows that an adapter brings."""
    embedding, head = (f"{name}.weight" for name in names_of(hf_model))
    values = {name: base[name if name in base else embedding].float() for name in parameters_of(hf_model)}
    if start is None:
        return values
    for name, table in start.tables.items():
        _check_fit(start, name, values, table.shape)
        values[name] = table.float()
    for name, (token_ids, rows) in start.rows.items():
        _check_fit(start, name, values, (max(token_ids) + 1, rows.shape[1]), may_be_longer=True)
        values[name] = values[name].index_copy(0, torch.tensor(token_ids), rows.float())
        if is_tied(hf_model) and name == embedding and head not in start.rows:
            values[head] = values[embedding]
    if is_tied(hf_model) and not torch.equal(values[embedding], values[head]):
        raise ConfigError(f"{start.label} has trained apart a head and an embedding that are tied. Merge it with PEFT.")
    return values


def attach_whole(hf_model: Any, values: Mapping[str, Tensor], trainable: bool) -> None:
    """Give the model tables of its own, in place of those that it shares with the other roles."""
    own: dict[Tensor, torch.nn.Parameter] = {}
    for name, shared in parameters_of(hf_model).items():
        if shared not in own:
            own[shared] = torch.nn.Parameter(values[name].to(shared.device, copy=True), trainable)
        module, _, attribute = name.rpartition(".")
        setattr(hf_model.get_submodule(module), attribute, own[shared])


def attach_rows(hf_model: Any, values: Mapping[str, Tensor], token_ids: list[int], trainable: bool) -> None:
    """The rows take the place of the frozen ones. `token_ids` are in ascending order."""
    embedding, head = hf_model.get_input_embeddings(), hf_model.get_output_embeddings()
    if not isinstance(embedding, torch.nn.Embedding) or type(head) not in (torch.nn.Linear, Head):
        raise ConfigError(
            f"Token {token_ids[0]} is new to this model, and its row cannot train beside LoRA: the head is a "
            f"{type(head).__name__}, and the embedding a {type(embedding).__name__}. Train without model.lora."
        )
    device = embedding.weight.device
    for name, module in zip(names_of(hf_model), (embedding, head), strict=True):
        module.token_ids = token_ids
        module.register_buffer("token_index", torch.tensor(token_ids, device=device), persistent=False)
        module.token_rows = torch.nn.Parameter(values[f"{name}.weight"][token_ids].to(device), trainable)
    # For each token of the vocabulary: which of the rows is its own, or -1.
    row_of_token = torch.full([embedding.num_embeddings], -1, device=device)
    row_of_token[token_ids] = torch.arange(len(token_ids), device=device)
    embedding.register_buffer("row_of_token", row_of_token, persistent=False)
    if is_tied(hf_model):
        head.token_rows = embedding.token_rows
    replace_forward(embedding, functools.partial(_embed, embedding))
    replace_forward(head, functools.partial(_project, head))


def with_rows(module: Any, weight: Tensor, rows: Tensor) -> Tensor:
    """Return a copy of the module's table that has the rows in their places."""
    return weight.index_copy(0, module.token_index.to(weight.device), rows.to(weight))


def _embed(embedding: Any, tokens: Tensor) -> Tensor:
    frozen = type(embedding).forward(embedding, tokens)
    rows = embedding.row_of_token[tokens]
    own = F.embedding(rows.clamp(min=0), embedding.token_rows)
    if hasattr(embedding, "embed_scale"):  # as Gemma's has
        own = own * embedding.embed_scale
    return torch.where(rows[..., None] >= 0, own.to(frozen.dtype), frozen)


def _project(head: Any, hidden: Tensor, scoring: tuple[kernels.LogitRule, kernels.Targets] | None = None) -> Any:
    """As `Head.forward`."""
    if scoring:
        replacement = kernels.Replacement(head.token_ids, head.token_index, head.token_rows)
        return kernels.log_probs(hidden, head.weight, head.bias, *scoring, replacement)
    own = F.linear(hidden, head.token_rows, None if head.bias is None else head.bias[head.token_index])
    return F.linear(hidden, head.weight, head.bias).index_copy(-1, head.token_index, own)


def _check_fit(
    start: Adapter, name: str, values: Mapping[str, Tensor], shape: Any, may_be_longer: bool = False
) -> None:
    if name not in values:
        raise ConfigError(f"{start.label} holds {name}, which is not of the head or the embedding. Merge it with PEFT.")
    own = values[name].shape
    if shape[1:] == own[1:] and shape[0] > own[0]:
        raise ConfigError(
            f"{start.label} has {shape[0]} tokens, and the model has {own[0]}. "
            "Add model.resize_embeddings=true, with the adapter's tokenizer."
        )
    if shape[1:] != own[1:] or (shape[0] < own[0] and not may_be_longer):
        raise start.misfit(f"{name} is {list(shape)}, where this model needs {list(own)}")
