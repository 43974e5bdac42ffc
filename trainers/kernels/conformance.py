"""Every native operation against the portable one, at the shapes of given models and at odd ones."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from trainers.config.errors import brief
from trainers.kernels import dispatch, probes
from trainers.kernels.arguments import AttentionWindow
from trainers.kernels.dispatch import KernelRequest
from trainers.kernels.probes import AttentionShape
from trainers.planning.shape import Shape

# Sizes that fill no tile evenly, and the options that only some families use.
ODD = (
    KernelRequest(probes.rms_norm, (1001,)),
    KernelRequest(probes.rotate, (9, 80)),
    KernelRequest(probes.linear, (1003, 1001, True)),
    KernelRequest(probes.softmax, (50257, 30.0)),
    *(
        KernelRequest(probe, (shape,))
        for probe in (probes.pack_attention, probes.decode_attention)
        for shape in (
            AttentionShape(9, 3, 80, 80, AttentionWindow(sliding=37), softcap=5.0, has_sinks=False),
            AttentionShape(7, 1, 96, 64, AttentionWindow(chunk=40), softcap=None, has_sinks=True),
        )
    ),
    KernelRequest(probes.draw, (50257, True, False)),
    KernelRequest(probes.draw, (50257, False, True)),
)


class ConformanceReport(NamedTuple):
    comparisons: int
    failures: list[str]  # each names the operation, its shape and dtype, and what went wrong


def check_native_kernels(
    models: Sequence[Shape], dtypes: Sequence[torch.dtype], device: torch.device
) -> ConformanceReport | None:
    """Run all trials, also after one has failed. Returns None if the device's kind has no native form."""
    demands = dict.fromkeys([*(demand for model in models for demand in _demands_of(model)), *ODD])
    count, failures = 0, []
    for dtype in dtypes:
        for demand in demands:
            if demand.probe is probes.draw and dtype != torch.float32:
                continue  # Tokens are always drawn from fp32 logits.
            try:
                backend = dispatch.native_backend(device, dtype)
                if backend is None:
                    return None
                obstacle = dispatch.compare(backend, demand, dtype, device)
            except Exception as error:  # A run would fall back here, whatever the compiler or the driver raised.
                obstacle = brief(error)
            count += 1
            if obstacle:
                failures.append(f"{demand.probe.__name__}{demand.shape} in {dtype}: {obstacle}")
    return ConformanceReport(count, failures)


def _demands_of(model: Shape) -> Iterator[KernelRequest]:
    """Yield what a model that is built like Qwen3 asks of the operations."""
    head = model.head_width
    attention = AttentionShape(
        model.heads, model.kv_heads, head, head, AttentionWindow(), softcap=None, has_sinks=False
    )
    yield KernelRequest(probes.rms_norm, (model.width,))
    yield KernelRequest(probes.rms_norm, (head,))
    yield KernelRequest(probes.gated_silu, ())
    yield KernelRequest(probes.rotate, (model.heads, head))
    yield KernelRequest(probes.rotate, (model.kv_heads, head))
    yield KernelRequest(probes.pack_attention, (attention,))
    yield KernelRequest(probes.decode_attention, (attention,))
    for outputs in (model.heads * head, model.kv_heads * head, model.active_ffn, model.vocabulary):
        yield KernelRequest(probes.linear, (outputs, model.width, False))
    for inputs in (model.heads * head, model.active_ffn):
        yield KernelRequest(probes.linear, (model.width, inputs, False))
    yield KernelRequest(probes.softmax, (model.vocabulary, None))
    yield KernelRequest(probes.draw, (model.vocabulary, False, False))
    yield KernelRequest(probes.adamw, ())
