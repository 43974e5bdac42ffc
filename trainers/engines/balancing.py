"""The load of a mixture's experts, and the loss that balances it, both over the global batch.

The loss is `experts * sum(f * p)` over all layers, where f is how often a token chooses an expert and p is that
expert's mean probability. It is not linear in the batch, so a pass without a gradient first counts f on all ranks.
With f fixed, each token's part is known where its router runs. Its gradient is added to that of the router's logits,
which serves every engine, and each stage of a pipeline.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trainers.engines.base import DoesNotFit
from trainers.engines.parallel_model import ParallelModel
from trainers.models.routers import find_routers


class ExpertBalance:
    """Watches the routers of one model. Every rank makes each call."""

    def __init__(self, model: ParallelModel, routers: dict[str, int]) -> None:
        self._model = model
        self._routers = routers
        structure: Any = model.model
        config = structure.hf_model.config.get_text_config()
        self._top_k = getattr(config, "num_experts_per_tok", None) or 1
        self._token_counts: Tensor | None = None  # of the pack whose forward pass is running
        self._sums: dict[int, Tensor] = {}  # By layer, [2, experts]: the choices and the probabilities so far.
        self._slopes: Tensor | None = None  # [experts]: the loss's derivative by one token's probabilities

    @classmethod
    def of(cls, model: ParallelModel) -> "ExpertBalance | None":
        """Return None for a model that has no routers."""
        routers = find_routers(model.model) if hasattr(model.model, "token_counts") else {}
        return cls(model, routers) if routers else None

    @contextlib.contextmanager
    def during_update(self, samples: Sequence[Any]) -> Iterator[None]:
        """Within it, the model's passes are counted, and their gradient has that of the balancing loss."""
        with self._hooks():
            self._slopes = None
            if self._model.model.router_loss:
                self._sums = {}
                with torch.no_grad(), contextlib.suppress(DoesNotFit):  # The update will find that too.
                    for _ in self._model.infer(samples):
                        pass
                choices, probabilities = self._totals().sum(0)
                rows = probabilities.sum().clamp(min=1)
                self._slopes = self._model.model.router_loss * len(choices) * choices / rows**2
            self._sums = {}
            yield

    def metrics(self) -> dict[str, float]:
        """Return the figures of the update that has just run, unless it had no token."""
        totals = self._totals().cpu().double()
        choices, probabilities = totals.unbind(1)  # Each is [layers, experts].
        if not choices.any():
            return {}
        experts = choices.shape[1]
        return {
            "experts/balancing_loss": float(experts * totals.sum(0).prod(0).sum() / probabilities.sum() ** 2),
            "experts/max_load": float((choices.amax(1) / choices.mean(1)).max()),
            "experts/idle": float((choices == 0).double().mean()),
        }

    @contextlib.contextmanager
    def _hooks(self) -> Iterator[None]:
        root = self._model.running
        modules = dict(root.named_modules())  # A stage of a pipeline has only some.
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(root.register_forward_pre_hook(self._begin_pack))
            hooks.enter_context(root.register_forward_hook(self._end_pack, always_call=True))
            for layer, (name, index) in enumerate(self._routers.items()):
                if name in modules:  # This hook comes first, since those of ZeRO-3 replace the outputs.
                    hook = functools.partial(self._on_routing, layer, index)
                    hooks.enter_context(modules[name].register_forward_hook(hook, prepend=True))
            yield

    def _begin_pack(self, root: Any, arguments: tuple[Any, ...]) -> None:
        counts = self._model.own_rows(root.token_counts(arguments[0]))
        self._token_counts = torch.from_numpy(counts).to(self._model.device)[:, None]

    def _end_pack(self, *_: Any) -> None:
        self._token_counts = None

    def _on_routing(self, layer: int, index: int, router: Any, arguments: Any, output: Any) -> None:
        counts = self._token_counts  # [tokens, 1]
        if counts is None:  # A checkpointed layer is being computed again.
            return
        outputs = output if isinstance(output, tuple) else (output,)
        logits = outputs[index]
        with torch.no_grad():
            scores = logits.reshape(len(counts), -1).float()
            is_normalized = _are_probabilities(scores, logits.dtype)
            probabilities = torch.where(is_normalized, scores, scores.softmax(-1))
            chosen = _find_choices(outputs, len(counts))
            if chosen is None:
                chosen = probabilities.topk(self._top_k).indices
            is_chosen = torch.zeros_like(probabilities).scatter_(1, chosen.reshape(len(counts), -1), 1.0)
            sums = torch.stack([(is_chosen * counts).sum(0), (probabilities * counts).sum(0)])
            self._sums[layer] = sums + self._sums.get(layer, 0)
            if self._slopes is None or not logits.requires_grad:
                return
            centred = self._slopes - (probabilities * self._slopes).sum(1, keepdim=True)
            gradient = torch.where(is_normalized, self._slopes, probabilities * centred)
            added = self._model.loss_scale.value * counts * gradient
        logits.register_hook(added.to(logits.dtype).view_as(logits).add)

    def _totals(self) -> Tensor:
        """Return the sums of all ranks as [layers, 2, experts]."""
        world = self._model.peers.world
        world.barrier()
        own_experts = max((sums.shape[1] for sums in self._sums.values()), default=1)
        experts = int(world.all_reduce_max({"": own_experts})[""])
        totals = torch.zeros(len(self._routers), 2, experts, device=self._model.device)
        for layer, sums in self._sums.items():
            totals[layer] = sums / self._model.row_copies
        world.all_reduce([totals])
        return totals


def _are_probabilities(scores: Tensor, dtype: torch.dtype) -> Tensor:
    """Return whether the router has taken the softmax itself, as Gemma 4's has. The answer stays on the device."""
    sum_to_one = (scores.sum(-1) - 1).abs() < 16 * torch.finfo(dtype).eps
    return sum_to_one.all() & (scores >= 0).all()


def _find_choices(outputs: Sequence[Any], tokens: int) -> Tensor | None:
    """Return the router's output that names each token's experts. JetMoE's has only an order to sort by."""
    for output in outputs:
        is_index = isinstance(output, Tensor) and not output.is_floating_point()
        if is_index and output.ndim > 1 and output.shape[:-1].numel() == tokens:
            return output
    return None
