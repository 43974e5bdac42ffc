"""PEFT's LoRA layers on a stock model."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from trainers.config.errors import ConfigError, brief
from trainers.models.lora import nf4
from trainers.models.lora.adapter import Adapter, linear_layers
from trainers.models.patching import replace_forward

NAME = "default"


def sharing_weights(hf_model: Any) -> Any:
    """Modules of its own over the same tensors. Each role has one adapter, and none is ever switched."""
    tensors = [*hf_model.parameters(), *hf_model.buffers()]
    shared = [*tensors, *(tensor.quant_state for tensor in tensors if hasattr(tensor, "quant_state"))]
    return copy.deepcopy(hf_model, {id(item): item for item in shared})


def attach(hf_model: Any, adapter: Adapter, trainable: bool, seed: int) -> None:
    import peft  # takes seconds

    layers = linear_layers(hf_model)
    _check_shapes(adapter, hf_model, layers)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=_shortest(adapter.layers, hf_model),
        fan_in_fan_out=isinstance(layers[adapter.layers[0]], Conv1D),
        **adapter.settings,
    )
    try:
        with torch.random.fork_rng(devices=[]):  # every rank must draw the same, whatever it has drawn before
            torch.default_generator.manual_seed(seed)
            peft.inject_adapter_in_model(config, hf_model, NAME)
    except ValueError as error:
        raise ConfigError(
            f"PEFT refuses these layers. Choose others with model.lora.targets. ({brief(error)})"
        ) from None
    if odd := sorted(adapted_layers(hf_model).keys() ^ set(adapter.layers)):
        raise ConfigError(f"PEFT cannot adapt exactly the chosen layers, as at {odd[0]}. Change model.lora.targets.")
    for layer in adapted_layers(hf_model).values():
        layer.lora_A.float().requires_grad_(trainable)
        layer.lora_B.float().requires_grad_(trainable)
        if not nf4.is_quantized(layer.get_base_layer()):
            replace_forward(layer, functools.partial(_adapted, layer))
    for (name, side), tensor in adapter.weights.items():
        hf_model.get_parameter(f"{name}.{side}.{NAME}.weight").detach().copy_(tensor)


def _adapted(layer: Any, x: Tensor) -> Tensor:
    """PEFT's forward, but scaled where it is narrow."""
    down, up, base = layer.lora_A[NAME], layer.lora_B[NAME], layer.base_layer(x)
    return base + up(down(x.to(down.weight.dtype)) * layer.scaling[NAME]).to(base.dtype)


def adapted_layers(hf_model: Any) -> dict[str, Any]:
    return {name: module for name, module in hf_model.named_modules() if hasattr(module, "lora_A")}


def _check_shapes(adapter: Adapter, hf_model: Any, layers: Mapping[str, Any]) -> None:
    modules = dict(hf_model.named_modules())
    for (name, side), tensor in adapter.weights.items():
        if name not in layers:
            mixture, experts, _ = name.partition(".experts")
            is_fused = experts and not isinstance(modules.get(mixture + experts), torch.nn.ModuleList | None)
            if name in modules or is_fused:
                raise ConfigError(
                    f"{adapter.label} adapts {name}. LoRA cannot train on a head, a router or a mixture's fused "
                    "experts here. Merge it with PEFT, and give the result as model.path."
                )
            raise adapter.misfit(f"it adapts {name}, which is no linear layer of this model's body")
        layer = layers[name]
        inputs, outputs = layer.weight.shape if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)
        rank = len(adapter.weights[name, "lora_A"])
        wanted = [rank, inputs] if side == "lora_A" else [outputs, rank]
        if list(tensor.shape) != wanted:
            raise adapter.misfit(f"{name}.{side} is {list(tensor.shape)}, where this model needs {wanted}")


def _shortest(names: list[str], hf_model: Any) -> list[str]:
    """`q_proj` for all layers' q_proj where that means the same, as other tools expect to read it."""
    if any(parameter.ndim == 3 for parameter in hf_model.parameters()):
        return names  # PEFT would take `up_proj` to mean a mixture's fused experts too
    leaves = {name.rpartition(".")[2] for name in names}
    meant = {name for name, _ in hf_model.named_modules() if name.rpartition(".")[2] in leaves}
    return sorted(leaves) if meant == set(names) else names
