"""model.quantize=nf4: frozen linear layers in four bits, through bitsandbytes."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import BitsAndBytesConfig


def load(from_pretrained: Callable[..., Any], device: torch.device) -> Any:
    """Load a model, and quantize each layer as it is read, so that it is never held whole in full precision."""
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    hf_model = from_pretrained(quantization_config=settings, device_map={"": device})
    for layer in filter(is_quantized, hf_model.modules()):
        # In eval mode it would repack its weight for a CPU kernel that has no backward pass.
        layer.support_avx512bf16_for_cpu = False
    return hf_model


def is_quantized(layer: torch.nn.Module) -> bool:
    return type(layer).__name__ == "Linear4bit"  # by name, since bitsandbytes is imported only when chosen


def dequantize(layer: Any) -> torch.Tensor:
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(layer.weight.data, layer.weight.quant_state)


def set_compute_dtype(hf_model: Any, dtype: torch.dtype) -> None:
    """Set the dtype that the quantized layers multiply in."""
    for layer in filter(is_quantized, hf_model.modules()):
        layer.compute_dtype = dtype
