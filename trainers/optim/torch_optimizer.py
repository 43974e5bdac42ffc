"""Steps, saves and restores a `torch.optim.Optimizer` of which nothing else is known."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainers.config.schema import Config
from trainers.optim import serialization
from trainers.optim.base import Optimizer, ParamGroup, refresh_copies, scale_gradients


class TorchOptimizer(Optimizer):
    """A `torch.optim.Optimizer` behind the engines' interface."""

    def __init__(
        self, make: Callable[[list[dict[str, Any]]], Any], groups: Sequence[ParamGroup], config: Config
    ) -> None:
        # Some optimizers pass over a tensor that does not require a gradient.
        self._masters = [master.requires_grad_() for group in groups for master in group.masters]
        self._seed = config.seed
        self._steps = 0
        torch_groups = [
            {"params": list(group.masters), "weight_decay": group.weight_decay(config.optim)} for group in groups
        ]
        with self._seeded():
            self._optimizer = make(torch_groups)
        if not isinstance(self._optimizer, torch.optim.Optimizer):
            raise TypeError(f"it builds a {type(self._optimizer).__name__}, and not a torch.optim.Optimizer")
        self._initial_groups = [dict(group) for group in self._optimizer.param_groups]
        self.state = self._optimizer.state

    def step(self, lr: float, grad_factor: float, copies: Mapping[Tensor, Tensor]) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        scale_gradients(self._masters, grad_factor)
        gradients = [master.grad for master in self._masters]
        self._steps += 1
        with self._seeded(), torch.no_grad():
            self._optimizer.step()
        for master, gradient in zip(self._masters, gradients, strict=True):
            master.grad = gradient  # The engine keeps adding to this tensor, even if the step has dropped it.
        refresh_copies(copies)

    def global_state(self) -> dict[str, Tensor]:
        groups = zip(self._optimizer.param_groups, self._initial_groups, strict=True)
        state_dict = self._optimizer.state_dict()
        state = {
            "steps": self._steps,
            "groups": [_changed_entries(group, initial) for group, initial in groups],
            "state": {key: value for key, value in self.state.items() if not isinstance(key, Tensor)},
            "state_dict": {key: value for key, value in state_dict.items() if key not in ("state", "param_groups")},
        }
        return serialization.to_tensors(state)

    def load_global_state(self, tensors: dict[str, Tensor]) -> None:
        if not tensors:  # A sharded engine has written the checkpoint.
            return
        saved = serialization.from_tensors(tensors, self._masters[0].device)
        self._steps = saved["steps"]
        if saved["state_dict"]:
            # Only what the class has added goes this way, since torch casts integer tensors and garbles strings.
            self._optimizer.load_state_dict(self._optimizer.state_dict() | saved["state_dict"])
            self._optimizer.state = self.state
        self.state.update(saved["state"])
        for group, entries in zip(self._optimizer.param_groups, saved["groups"], strict=True):
            group.update(entries)

    @contextlib.contextmanager
    def _seeded(self) -> Iterator[None]:
        """Make an optimizer that draws random numbers draw the same on every rank, and after a resume."""
        device = self._masters[0].device
        accelerators = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(accelerators, device_type=device.type):
            seed = hash((self._seed, self._steps))
            torch.default_generator.manual_seed(seed)
            if accelerators:
                torch.get_device_module(device).manual_seed(seed)
            yield


def _changed_entries(group: dict[str, Any], initial: dict[str, Any]) -> dict[str, Any]:
    """Return what an optimizer may have written into a group. The rest are settings, which a resume may change."""
    entries = {}
    for key, value in group.items():
        is_replaced = key not in initial or value is not initial[key]
        is_mutable = isinstance(value, Tensor | list | dict | deque)
        if key not in ("params", "lr") and (is_replaced or is_mutable):
            entries[key] = value
    return entries
