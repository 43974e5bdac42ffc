"""Compares every native operation with the portable one, at the shapes of given models and at odd ones."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from trainers.config.errors import brief
from trainers.kernels import dispatch, probes
from trainers.kernels.arguments import AttentionWindow
from trainers.kernels.dispatch import KernelRequest
from trainers.kernels.probes import AttentionShape, ConvolutionShape, ScanShape
from trainers.planning.shape import Shape

# Sizes that fill no tile evenly, and the options that only some families use.
_SLIDING = AttentionShape(9, 3, 80, 80, AttentionWindow(sliding=37), softcap=5.0, has_sinks=False)
_CHUNKED = AttentionShape(7, 1, 96, 64, AttentionWindow(chunk=40), softcap=None, has_sinks=True)
ODD_REQUESTS = (
    KernelRequest(probes.rms_norm, (1001,)),
    KernelRequest(probes.rotate, (9, 80)),
    KernelRequest(probes.linear, (1003, 1001, True)),
    KernelRequest(probes.softmax, (50257, 30.0)),
    KernelRequest(probes.pack_attention, (_SLIDING,)),
    KernelRequest(probes.pack_attention, (_CHUNKED,)),
    KernelRequest(probes.decode_attention, (_SLIDING,)),
    KernelRequest(probes.decode_attention, (_CHUNKED,)),
    KernelRequest(probes.draw, (50257, True, False)),
    KernelRequest(probes.draw, (50257, False, True)),
    KernelRequest(probes.convolve_step, (ConvolutionShape(1001, 4, has_bias=True, has_silu=True),)),
    KernelRequest(probes.scan_step, (ScanShape(6, 2, 128, 72, is_delta=True),)),
    KernelRequest(probes.scan_step, (ScanShape(5, 1, 24, 64, is_delta=False),)),
    KernelRequest(probes.grouped_product, (200, 136, False)),
)


class ConformanceReport(NamedTuple):
    """How many comparisons were made, and those that failed."""

    comparisons: int
    failures: list[str]  # Each names the operation, its shape and dtype, and what went wrong.


def check_native_kernels(
    models: Sequence[Shape], dtypes: Sequence[torch.dtype], device: torch.device
) -> ConformanceReport | None:
    """Make all comparisons, also after one has failed. Return None if the device's kind has no native backend."""
    requests = [request for model in models for request in _requests_of(model)]
    requests += ODD_REQUESTS
    comparisons = 0
    failures = []
    for dtype in dtypes:
        for request in dict.fromkeys(requests):
            if request.probe is probes.draw and dtype != torch.float32:
                continue  # Tokens are always drawn from fp32 logits.
            try:
                backend = dispatch.native_backend(device, dtype)
                if backend is None:
                    return None
                reason = dispatch.compare(backend, request, dtype, device)
            except Exception as error:  # A run would fall back here, whatever the compiler or the driver raised.
                reason = brief(error)
            comparisons += 1
            if reason:
                failures.append(f"{request.probe.__name__}{request.shape} in {dtype}: {reason}")
    return ConformanceReport(comparisons, failures)


def _requests_of(model: Shape) -> Iterator[KernelRequest]:
    """Yield what a model that is built like Qwen3 asks of the operations."""
    head_width = model.head_dim
    attention = AttentionShape(
        model.num_heads, model.num_kv_heads, head_width, head_width, AttentionWindow(), softcap=None, has_sinks=False
    )
    yield KernelRequest(probes.rms_norm, (model.hidden_size,))
    yield KernelRequest(probes.rms_norm, (head_width,))
    yield KernelRequest(probes.gated_silu, ())
    yield KernelRequest(probes.rotate, (model.num_heads, head_width))
    yield KernelRequest(probes.rotate, (model.num_kv_heads, head_width))
    yield KernelRequest(probes.pack_attention, (attention,))
    yield KernelRequest(probes.decode_attention, (attention,))
    for outputs in (
        model.num_heads * head_width,
        model.num_kv_heads * head_width,
        model.active_ffn_size,
        model.vocab_size,
    ):
        yield KernelRequest(probes.linear, (outputs, model.hidden_size, False))
    for inputs in (model.num_heads * head_width, model.active_ffn_size):
        yield KernelRequest(probes.linear, (model.hidden_size, inputs, False))
    yield KernelRequest(probes.softmax, (model.vocab_size, None))
    yield KernelRequest(probes.draw, (model.vocab_size, False, False))
    yield KernelRequest(probes.adamw, ())
