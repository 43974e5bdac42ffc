"""The user's own nn.Module, which computes its own loss."""

import copy
import dataclasses
import itertools
from collections import UserDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from trainers.config.errors import ConfigError
from trainers.data.user_dataset import Batch, seed_all
from trainers.models.base import Model
from trainers.models.hf import state_dict
from trainers.models.hf.state_dict import LazyStateDict

RESERVED = {
    "count", "epoch", "global_batch_size", "grad_norm", "loss", "lr", "skipped_updates", "step", "tokens", "updates",
    "world_size",
}  # fmt: skip


class ModuleOutput(NamedTuple):
    """Over a micro-batch. The loss and each metric are divided by the whole batch's count."""

    loss_sum: Tensor
    denominator: Tensor  # the count
    metric_sums: dict[str, Tensor]


class UserModule(Model):
    def __init__(
        self, module: Any, device: torch.device, stored: LazyStateDict | None = None, blocks: Collection[str] = ()
    ) -> None:
        """With `stored`, the module was built without values. `blocks` are names of classes."""
        super().__init__()
        if not isinstance(module, torch.nn.Module):
            raise ConfigError(f"model.module builds a {type(module).__name__}, and not a torch.nn.Module.")
        if any(map(torch.nn.parameter.is_lazy, module.parameters())):
            raise ConfigError("model.module has lazy parameters. Give their sizes, or run it once in its constructor.")
        if absent := set(blocks) - {type(part).__name__ for part in module.modules() if part is not module}:
            raise ConfigError(f"model.blocks names {min(absent)}, and model.module holds no module of that class.")
        if stored:
            stored.adopt(module, device)
        self._stored, self._blocks = stored, blocks
        self._call, self._device, self._dtype = _Call(module.to(device)), device, torch.float32
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()  # it is its own master
        self._forms = {key: (tensor.shape, tensor.dtype) for key, tensor in module.state_dict().items()}

    @property
    def module(self) -> torch.nn.Module:
        return self._call.module

    def initial_weights(self, wanted: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        return self._stored.read(wanted) if self._stored else super().initial_weights(wanted)

    def layers(self) -> list[torch.nn.Module]:
        found = [part for part in self.module.modules() if type(part).__name__ in self._blocks]
        inner = {part for block in found for part in block.modules() if part is not block}
        return [block for block in found if block not in inner and block is not self.module]

    def branching(self) -> list[torch.nn.Module]:
        return [] if self._blocks else [self._call]  # with no blocks, nothing is known of it

    def split(self, samples: Sequence[Batch], micro_tokens: int) -> Iterator[Batch]:
        return iter(samples)

    def forward(self, batch: Batch) -> ModuleOutput:
        self.module.train(torch.is_grad_enabled())
        torch.manual_seed(seed_all(batch.key))  # the device's generator too
        inputs = _moved(batch.content, self._device)
        with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
            return self._call(torch.zeros((), device=self._device), lambda: inputs)

    def named_weights(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        return self.module.named_parameters()

    def named_state(self) -> Iterator[tuple[str, Tensor]]:
        saved = self.module.state_dict().keys()
        return ((name, buffer) for name, buffer in self.module.named_buffers() if name in saved)

    def needs_fp32(self, name: str) -> bool:
        return True  # its inputs are of any type, so autocast sets the precision

    def compute_in(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def save(self, weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
        """`weights` are the values of its parameters. A tied one is written under each of its keys."""
        names = {id(parameter): name for name, parameter in self.named_weights()}
        state, keys = self.module.state_dict(keep_vars=True), defaultdict(list)
        for key, tensor in state.items():
            keys[names.get(id(tensor))].append(key)
        parameters = ((key, tensor) for name, tensor in weights for key in keys[name])
        buffers = [(key, state[key]) for key in keys[None]]
        state_dict.write(folder / "model.safetensors", self._forms, itertools.chain(parameters, buffers))


class _Call(torch.nn.Module):
    """In the form that `branching` asks for. The inputs come in a function, where no engine's hooks look."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, zero: Tensor, inputs: Callable[[], Any]) -> ModuleOutput:
        sums = _sums(self.module(inputs()))
        if torch.is_grad_enabled() and not sums.loss_sum.requires_grad and sums.loss_sum.item():
            raise ConfigError("There is nothing to train: model.module's loss has no gradient. Do not detach it.")
        return ModuleOutput(
            sums.loss_sum + zero,
            sums.denominator.detach(),
            {name: value.detach() for name, value in sums.metric_sums.items()},
        )


def _moved(content: Any, device: torch.device) -> Any:
    def move(leaf: Any) -> Any:
        if hasattr(leaf, "to"):
            return leaf.to(device)
        if dataclasses.is_dataclass(leaf) or isinstance(leaf, SimpleNamespace | UserDict):
            leaf = copy.copy(leaf)
            names = [field.name for field in dataclasses.fields(leaf)] if dataclasses.is_dataclass(leaf) else vars(leaf)
            for name in list(names):
                object.__setattr__(leaf, name, _moved(getattr(leaf, name), device))  # it may be frozen
        return leaf

    return tree_map(move, content)


def _sums(output: Any) -> ModuleOutput:
    match output:
        case (Tensor() as loss, Real() | Tensor() as count, *rest) if len(rest) < 2:
            metrics = rest[0] if rest else {}
            if isinstance(metrics, Mapping) and not RESERVED & metrics.keys():
                values = [torch.as_tensor(value).float() for value in (loss, count, *metrics.values())]
                if all(value.numel() == 1 for value in values):
                    loss, total, *others = (value.reshape(()) for value in values)
                    return ModuleOutput(loss, total, dict(zip(metrics, others, strict=True)))
    shapes = tree_map(lambda leaf: f"Tensor{list(leaf.shape)}" if isinstance(leaf, Tensor) else leaf, output)
    raise ConfigError(
        f"model.module returned {shapes!r:.200}. It must return (loss_sum, count) or (loss_sum, count, metrics), "
        f"where each is one number, and metrics is a dict of sums under other names than {', '.join(sorted(RESERVED))}."
    )
