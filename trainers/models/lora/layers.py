"""PEFT's LoRA layers on a stock model."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from trainers.config.errors import ConfigError, brief
from trainers.models.lora import dropout, forward, nf4
from trainers.models.lora.adapter import Adapter, adaptable_layers
from trainers.models.patching import replace_forward
from trainers.models.vision.towers import tower_module_names

ADAPTER_NAME = "default"  # Each role has modules of its own, with one adapter.


def copy_sharing_weights(hf_model: Any) -> Any:
    """Return a model with modules of its own over the same tensors."""
    tensors = [*hf_model.parameters(), *hf_model.buffers()]
    quant_states = [tensor.quant_state for tensor in tensors if hasattr(tensor, "quant_state")]
    return copy.deepcopy(hf_model, memo={id(shared): shared for shared in tensors + quant_states})


def attach(hf_model: Any, adapter: Adapter, trainable: bool, seed: int) -> None:
    """Wrap the adapter's layers in place. They get its weights, or without any they start from `seed`."""
    import peft  # It takes seconds.

    linear_layers = adaptable_layers(hf_model)
    _check_shapes(adapter, hf_model, linear_layers)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=_shortest_targets(adapter.layers, hf_model),
        fan_in_fan_out=isinstance(linear_layers[adapter.layers[0]], Conv1D),
        **adapter.peft_settings,
    )
    try:
        with torch.random.fork_rng(devices=[]):  # Every rank must draw the same, whatever it has drawn before.
            torch.default_generator.manual_seed(seed)
            peft.inject_adapter_in_model(config, hf_model, ADAPTER_NAME)
    except ValueError as error:
        raise ConfigError(
            f"PEFT refuses these layers. Choose others with model.lora.targets. ({brief(error)})"
        ) from None

    adapted = adapted_layers(hf_model)
    mismatched = adapted.keys() ^ set(adapter.layers)
    if mismatched:
        raise ConfigError(
            f"PEFT cannot adapt exactly the chosen layers, as at {min(mismatched)}. Change model.lora.targets."
        )
    for layer in adapted.values():
        layer.lora_A.float().requires_grad_(trainable)
        layer.lora_B.float().requires_grad_(trainable)
        if not nf4.is_quantized(layer.get_base_layer()):
            replace_forward(layer, functools.partial(forward.adapted_linear, layer, ADAPTER_NAME))
    for (name, matrix), tensor in adapter.weights.items():
        hf_model.get_parameter(f"{name}.{matrix}.{ADAPTER_NAME}.weight").detach().copy_(tensor)


def add_dropout(hf_model: Any, rate: float) -> None:
    """Give the adapter dropout, but in towers and in experts, whose inputs are not a pass's tokens."""
    towers = tower_module_names(hf_model)
    layers = {name: layer for name, layer in adapted_layers(hf_model).items() if name not in towers}
    matrices = {name: layer.lora_A[ADAPTER_NAME] for name, layer in layers.items() if ".experts." not in name}
    dropout.attach(matrices, rate)
    hf_model.peft_config[ADAPTER_NAME].lora_dropout = rate  # for the export


def adapted_layers(hf_model: Any) -> dict[str, Any]:
    """Return PEFT's layers in the model, by name."""
    return {name: module for name, module in hf_model.named_modules() if hasattr(module, "lora_A")}


@contextlib.contextmanager
def adapter_off(model: torch.nn.Module) -> Iterator[None]:
    """Within it the model computes as its base. The adapter still runs, so that a sharded model's collectives stay."""
    scales = {layer: layer.scaling[ADAPTER_NAME] for layer in adapted_layers(model).values()}
    for layer in scales:
        layer.scaling[ADAPTER_NAME] = 0.0
    try:
        yield
    finally:
        for layer, scale in scales.items():
            layer.scaling[ADAPTER_NAME] = scale


def _check_shapes(adapter: Adapter, hf_model: Any, linear_layers: Mapping[str, Any]) -> None:
    for (name, matrix), tensor in adapter.weights.items():
        if name not in linear_layers:
            raise _not_adaptable_error(adapter, hf_model, name)
        layer = linear_layers[name]
        if isinstance(layer, Conv1D):
            in_features, out_features = layer.weight.shape
        else:
            in_features, out_features = layer.in_features, layer.out_features
        rank = len(adapter.weights[name, "lora_A"])
        expected = [rank, in_features] if matrix == "lora_A" else [out_features, rank]
        if list(tensor.shape) != expected:
            problem = f"{name}.{matrix} is {list(tensor.shape)}, where this model needs {expected}"
            raise adapter.wrong_base_error(problem)


def _not_adaptable_error(adapter: Adapter, hf_model: Any, name: str) -> ConfigError:
    """Tell a part of this model that LoRA cannot train from a part of another model."""
    modules = dict(hf_model.named_modules())
    is_fused_expert = False
    if ".experts" in name:
        mixture_name = name.partition(".experts")[0]
        experts = modules.get(f"{mixture_name}.experts")
        is_fused_expert = experts is not None and not isinstance(experts, torch.nn.ModuleList)
    if name in modules or is_fused_expert:
        return ConfigError(
            f"{adapter.label} adapts {name}. LoRA cannot train on a head, a router or a mixture's fused "
            "experts here. Merge it with PEFT, and give the result as model.path."
        )
    return adapter.wrong_base_error(f"it adapts {name}, which is no linear layer of this model's body")


def _shortest_targets(names: list[str], hf_model: Any) -> list[str]:
    """Write `q_proj` for the q_proj of all layers where that means the same, as other tools expect to read it."""
    has_fused_experts = any(parameter.ndim == 3 for parameter in hf_model.parameters())
    if has_fused_experts:  # PEFT would take `up_proj` to mean those too.
        return names
    last_parts = {name.rpartition(".")[2] for name in names}
    matched = {name for name, _ in hf_model.named_modules() if name.rpartition(".")[2] in last_parts}
    return sorted(last_parts) if matched == set(names) else names
