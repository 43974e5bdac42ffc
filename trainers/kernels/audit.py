"""Every native operation against the portable one, at the shapes of given models and at odd ones."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from trainers.config.errors import brief
from trainers.kernels import choice, trials
from trainers.kernels.arguments import AttentionWindow
from trainers.kernels.choice import Demand
from trainers.kernels.trials import AttentionShape
from trainers.planning.shape import Shape

# Sizes that fill no tile evenly, and the options that only some families use.
ODD = (
    Demand(trials.rms_norm, (1001,)),
    Demand(trials.rotate, (9, 80)),
    Demand(trials.linear, (1003, 1001, True)),
    Demand(trials.softmax, (50257, 30.0)),
    *(
        Demand(trial, (shape,))
        for trial in (trials.pack_attention, trials.decode_attention)
        for shape in (
            AttentionShape(9, 3, 80, 80, AttentionWindow(window=37), softcap=5.0, has_sinks=False),
            AttentionShape(7, 1, 96, 64, AttentionWindow(chunk=40), softcap=None, has_sinks=True),
        )
    ),
    Demand(trials.draw, (50257, True, False)),
    Demand(trials.draw, (50257, False, True)),
)


class Audit(NamedTuple):
    trials: int
    failures: list[str]  # each names the operation, its shape and dtype, and what went wrong


def audit(models: Sequence[Shape], dtypes: Sequence[torch.dtype], device: torch.device) -> Audit | None:
    """Run all trials, also after one has failed. Returns None if the device's kind has no native form."""
    demands = dict.fromkeys([*(demand for model in models for demand in _demands_of(model)), *ODD])
    count, failures = 0, []
    for dtype in dtypes:
        for demand in demands:
            if demand.trial is trials.draw and dtype != torch.float32:
                continue  # Tokens are always drawn from fp32 logits.
            try:
                form = choice.native_form(device, dtype)
                if form is None:
                    return None
                obstacle = choice.compare(form, demand, dtype, device)
            except Exception as error:  # A run would fall back here, whatever the compiler or the driver raised.
                obstacle = brief(error)
            count += 1
            if obstacle:
                failures.append(f"{demand.trial.__name__}{demand.shape} in {dtype}: {obstacle}")
    return Audit(count, failures)


def _demands_of(model: Shape) -> Iterator[Demand]:
    """Yield what a model that is built like Qwen3 asks of the operations."""
    head = model.head_width
    attention = AttentionShape(
        model.heads, model.kv_heads, head, head, AttentionWindow(), softcap=None, has_sinks=False
    )
    yield Demand(trials.rms_norm, (model.width,))
    yield Demand(trials.rms_norm, (head,))
    yield Demand(trials.gated_silu, ())
    yield Demand(trials.rotate, (model.heads, head))
    yield Demand(trials.rotate, (model.kv_heads, head))
    yield Demand(trials.pack_attention, (attention,))
    yield Demand(trials.decode_attention, (attention,))
    for outputs in (model.heads * head, model.kv_heads * head, model.active_ffn, model.vocabulary):
        yield Demand(trials.linear, (outputs, model.width, False))
    for inputs in (model.heads * head, model.active_ffn):
        yield Demand(trials.linear, (model.width, inputs, False))
    yield Demand(trials.softmax, (model.vocabulary, None))
    yield Demand(trials.draw, (model.vocabulary, False, False))
    yield Demand(trials.adamw, ())
