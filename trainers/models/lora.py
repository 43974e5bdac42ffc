"""PEFT's LoRA layers on a stock model: put on, merged for sampling, and saved."""

import contextlib
import copy
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from trainers.config.errors import ConfigError, brief
from trainers.models import nf4
from trainers.models.adapter import CONFIG_FILE, PREFIX, WEIGHTS_FILE, Adapter, linear_layers

log = logging.getLogger(__name__)

NAME = "default"
MERGED_SHARE = 0.5  # of free memory; the KV cache needs the rest


def sharing_weights(stock: Any) -> Any:
    """Modules of its own over the same tensors. Each role has one adapter, and none is ever switched."""
    tensors = [*stock.parameters(), *stock.buffers()]
    shared = [*tensors, *(tensor.quant_state for tensor in tensors if hasattr(tensor, "quant_state"))]
    return copy.deepcopy(stock, {id(item): item for item in shared})


def attach(stock: Any, adapter: Adapter, trainable: bool) -> None:
    import peft  # takes seconds

    layers = linear_layers(stock)
    _check_shapes(adapter, layers)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=_shortest(adapter.layers, stock),
        fan_in_fan_out=isinstance(layers[adapter.layers[0]], Conv1D),
        **adapter.settings,
    )
    try:
        peft.inject_adapter_in_model(config, stock, NAME)
    except ValueError as error:
        raise ConfigError(
            f"PEFT refuses these layers. Choose others with model.lora.targets. ({brief(error)})"
        ) from None
    if odd := sorted(adapted_layers(stock).keys() ^ set(adapter.layers)):
        raise ConfigError(f"PEFT cannot adapt exactly the chosen layers, as at {odd[0]}. Change model.lora.targets.")
    for layer in adapted_layers(stock).values():
        layer.lora_A.float().requires_grad_(trainable)
        layer.lora_B.float().requires_grad_(trainable)
        if not nf4.is_quantized(layer.get_base_layer()):
            layer.forward = MethodType(_adapted, layer)
    for (name, side), tensor in adapter.weights.items():
        stock.get_parameter(f"{name}.{side}.{NAME}.weight").detach().copy_(tensor)


def _adapted(layer: Any, x: Tensor) -> Tensor:
    """PEFT's forward, but scaled where it is narrow."""
    down, up, base = layer.lora_A[NAME], layer.lora_B[NAME], layer.base_layer(x)
    return base + up(down(x.to(down.weight.dtype)) * layer.scaling[NAME]).to(base.dtype)


def adapted_layers(stock: Any) -> dict[str, Any]:
    return {name: module for name, module in stock.named_modules() if hasattr(module, "lora_A")}


@contextlib.contextmanager
def merged(stock: Any, free_bytes: int) -> Iterator[None]:
    """Plain layers stand in for the adapted ones. They are copies, since unmerging would round the base."""
    layers = adapted_layers(stock)
    needed = sum(m.in_features * m.out_features * m.lora_A[NAME].weight.element_size() for m in layers.values())
    if needed > MERGED_SHARE * free_bytes:
        log.warning(f"There is no room for {needed / 2**30:.1f} GiB of merged weights, so sampling is slower.")
        layers = {}
    largest = max((layer.in_features * layer.out_features for layer in layers.values()), default=0)
    dither = _dither(largest, stock.device)
    try:
        for name, layer in layers.items():
            stock.set_submodule(name, _merge(layer, dither))
        yield
    finally:
        for name, layer in layers.items():
            stock.set_submodule(name, layer)


def save(stock: Any, weights: Mapping[str, Tensor], folder: Path, base: str, base_fingerprint: str | None) -> None:
    config = copy.copy(stock.peft_config[NAME])
    config.base_model_name_or_path, config.inference_mode = base, True
    config.save_pretrained(folder)
    # The file describes itself, for those who pass it on without its folder.
    described = json.dumps(json.loads((folder / CONFIG_FILE).read_text()))
    metadata = {"format": "pt", CONFIG_FILE: described, "base_fingerprint": base_fingerprint or ""}
    tensors = {PREFIX + name.replace(f".{NAME}.weight", ".weight"): tensor for name, tensor in weights.items()}
    save_file(tensors, folder / WEIGHTS_FILE, metadata)


def merge_into(
    base: Iterable[tuple[str, Tensor]], stock: Any, adapter: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """The base's weights, with the product of the adapter's added where `stock` has one."""
    layers = adapted_layers(stock)
    for name, weight in base:
        if layer := layers.get(prefix := name.removesuffix(".weight")):
            change = (
                adapter[f"{prefix}.lora_B.{NAME}.weight"].float() @ adapter[f"{prefix}.lora_A.{NAME}.weight"].float()
            )
            change = change.T if isinstance(layer.get_base_layer(), Conv1D) else change
            weight = _rounded(
                weight.float() + layer.scaling[NAME] * change, weight.dtype, _dither(weight.numel(), weight.device)
            )
        yield name, weight


@torch.no_grad()
def _merge(layer: Any, dither: Tensor) -> torch.nn.Linear:
    base, down, up = layer.get_base_layer(), layer.lora_A[NAME].weight, layer.lora_B[NAME].weight
    weight = nf4.dequantize(base) if nf4.is_quantized(base) else base.weight
    weight = weight.T if isinstance(base, Conv1D) else weight
    total = torch.addmm(weight.to(down.dtype).float(), up.float(), down.float(), alpha=layer.scaling[NAME])
    plain = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
    plain.weight, plain.bias = torch.nn.Parameter(_rounded(total, down.dtype, dither), requires_grad=False), base.bias
    return plain


def _dither(count: int, device: torch.device) -> Tensor:
    return torch.randint(
        2**16, [count], generator=torch.Generator(device).manual_seed(0), dtype=torch.int32, device=device
    )


def _rounded(total: Tensor, dtype: torch.dtype, dither: Tensor) -> Tensor:
    if dtype == torch.bfloat16:
        # The base lies on bf16's grid, so rounding to the nearest would erase every change below half a step.
        # Random bits under the 16 that are cut off make the rounding right on average.
        total.view(torch.int32).add_(dither[: total.numel()].view(total.shape)).bitwise_and_(-(2**16))
    return total.to(dtype)


def _check_shapes(adapter: Adapter, layers: Mapping[str, Any]) -> None:
    for (name, side), tensor in adapter.weights.items():
        if name not in layers:
            problem = f"it adapts {name}, which is no linear layer of this model's body"
        else:
            layer = layers[name]
            inputs, outputs = (
                layer.weight.shape if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)
            )
            rank = len(adapter.weights[name, "lora_A"])
            wanted = [rank, inputs] if side == "lora_A" else [outputs, rank]
            if list(tensor.shape) == wanted:
                continue
            problem = f"{name}.{side} is {list(tensor.shape)}, where this model needs {wanted}"
        raise adapter.misfit(problem)


def _shortest(names: list[str], stock: Any) -> list[str]:
    """`q_proj` for all layers' q_proj where that means the same, as other tools expect to read it."""
    if any(parameter.ndim == 3 for parameter in stock.parameters()):
        return names  # PEFT would take `up_proj` to mean a mixture's fused experts too
    leaves = {name.rpartition(".")[2] for name in names}
    meant = {name for name, _ in stock.named_modules() if name.rpartition(".")[2] in leaves}
    return sorted(leaves) if meant == set(names) else names
