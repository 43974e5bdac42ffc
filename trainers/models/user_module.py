"""The user's own nn.Module, which computes its own loss."""

import copy
import dataclasses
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
from trainers.models.hf.state_dict import LazyStateDict, TensorSpec

RESERVED_METRICS = {
    "count", "epoch", "global_batch_size", "grad_norm", "loss", "lr", "skipped_updates", "step", "tokens", "updates",
    "world_size",
}  # fmt: skip


class ModuleOutput(NamedTuple):
    """Sums over one micro-batch, as scalars. The loss and the metrics are divided by the whole batch's denominator."""

    loss_sum: Tensor
    denominator: Tensor  # the count that the module returns
    metric_sums: dict[str, Tensor]


class UserModule(Model):
    """Makes the user's module a `Model`.

    With `stored`, the module must have been built under `meta_parameters`. `blocks` names the classes of its layers.
    """

    def __init__(
        self, module: Any, device: torch.device, stored: LazyStateDict | None = None, blocks: Collection[str] = ()
    ) -> None:
        super().__init__()
        _check_module(module, blocks)
        if stored:
            stored.prepare_module(module, device)
        self._stored = stored
        self._blocks = blocks
        self._device = device
        self._dtype = torch.float32
        self._call = _Call(module.to(device))
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()  # It is its own master weight.
        # An engine may shard or cast the parameters later.
        self._export_specs = {key: TensorSpec(value.shape, value.dtype) for key, value in module.state_dict().items()}

    @property
    def module(self) -> torch.nn.Module:
        return self._call.module

    def split(self, samples: Sequence[Batch], micro_tokens: int) -> Iterator[Batch]:
        return iter(samples)

    def forward(self, batch: Batch) -> ModuleOutput:
        self.module.train(torch.is_grad_enabled())
        torch.manual_seed(seed_all(batch.key))  # This seeds the device's generator too.
        inputs = _to_device(batch.content, self._device)
        with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
            return self._call(torch.zeros((), device=self._device), lambda: inputs)

    def named_weights(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        return self.module.named_parameters()

    def initial_weights(self, wanted: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        if self._stored:
            return self._stored.read(wanted)
        return super().initial_weights(wanted)

    def named_state(self) -> Iterator[tuple[str, Tensor]]:
        persistent = self.module.state_dict().keys()
        return ((name, buffer) for name, buffer in self.module.named_buffers() if name in persistent)

    def layers(self) -> list[torch.nn.Module]:
        """Return the outermost modules of the classes that `blocks` names."""
        blocks = [part for part in self.module.modules() if type(part).__name__ in self._blocks]
        nested = {part for block in blocks for part in block.modules() if part is not block}
        return [block for block in blocks if block not in nested and block is not self.module]

    def branching(self) -> list[torch.nn.Module]:
        """Without blocks, nothing is known of the module, so all of it may branch."""
        return [] if self._blocks else [self._call]

    def needs_fp32(self, name: str) -> bool:
        """The inputs may be of any type, so autocast sets the precision, and no weight is cast."""
        return True

    def compute_in(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def save(self, weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
        """Write the module's state dict, with `weights` as the values of its parameters."""
        state_dict.write(folder / "model.safetensors", self._export_specs, self._state_with(weights))

    def _state_with(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Yield each weight under all of its keys, since it may be tied, and then the buffers."""
        parameter_names = {id(parameter): name for name, parameter in self.named_weights()}
        keys_by_name = defaultdict(list)
        buffers = {}
        for key, tensor in self.module.state_dict(keep_vars=True).items():
            if id(tensor) in parameter_names:
                keys_by_name[parameter_names[id(tensor)]].append(key)
            else:
                buffers[key] = tensor
        for name, tensor in weights:
            for key in keys_by_name[name]:
                yield key, tensor
        yield from buffers.items()


class _Call(torch.nn.Module):
    """Calls the user's module, and takes a float tensor first, as `Model.branching` requires.

    The inputs come inside a function, where no engine's hooks look for tensors.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, zero: Tensor, get_inputs: Callable[[], Any]) -> ModuleOutput:
        loss_sum, denominator, metric_sums = _parse_output(self.module(get_inputs()))
        if torch.is_grad_enabled() and not loss_sum.requires_grad and loss_sum.item():
            raise ConfigError("There is nothing to train: model.module's loss has no gradient. Do not detach it.")
        detached_metrics = {name: value.detach() for name, value in metric_sums.items()}
        return ModuleOutput(loss_sum + zero, denominator.detach(), detached_metrics)


def _check_module(module: Any, blocks: Collection[str]) -> None:
    if not isinstance(module, torch.nn.Module):
        raise ConfigError(f"model.module builds a {type(module).__name__}, and not a torch.nn.Module.")
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        raise ConfigError("model.module has lazy parameters. Give their sizes, or run it once in its constructor.")
    class_names = {type(part).__name__ for part in module.modules() if part is not module}
    absent = set(blocks) - class_names
    if absent:
        raise ConfigError(f"model.blocks names {min(absent)}, and model.module holds no module of that class.")


def _to_device(content: Any, device: torch.device) -> Any:
    """Return the batch with its tensors on the device, also those in containers that torch's pytrees do not know."""

    def move(leaf: Any) -> Any:
        if hasattr(leaf, "to"):
            return leaf.to(device)
        if dataclasses.is_dataclass(leaf):
            names = [field.name for field in dataclasses.fields(leaf)]
        elif isinstance(leaf, SimpleNamespace | UserDict):
            names = list(vars(leaf))
        else:
            return leaf
        moved = copy.copy(leaf)
        for name in names:
            object.__setattr__(moved, name, _to_device(getattr(moved, name), device))  # A dataclass may be frozen.
        return moved

    return tree_map(move, content)


def _parse_output(output: Any) -> ModuleOutput:
    """Check what the user's module has returned, and make each number an fp32 scalar."""
    match output:
        case (Tensor() as loss, Real() | Tensor() as count):
            metrics: Mapping[str, Any] = {}
        case (Tensor() as loss, Real() | Tensor() as count, Mapping() as metrics):
            pass
        case _:
            raise _wrong_output(output)
    if RESERVED_METRICS & metrics.keys():
        raise _wrong_output(output)

    def scalar(value: Any) -> Tensor:
        tensor = torch.as_tensor(value).float()
        if tensor.numel() != 1:
            raise _wrong_output(output)
        return tensor.reshape(())

    return ModuleOutput(scalar(loss), scalar(count), {name: scalar(value) for name, value in metrics.items()})


def _wrong_output(output: Any) -> ConfigError:
    shapes = tree_map(lambda leaf: f"Tensor{list(leaf.shape)}" if isinstance(leaf, Tensor) else leaf, output)
    reserved = ", ".join(sorted(RESERVED_METRICS))
    return ConfigError(
        f"model.module returned {shapes!r:.200}. It must return (loss_sum, count) or (loss_sum, count, metrics), "
        f"where each is one number, and metrics is a dict of sums under other names than {reserved}."
    )
