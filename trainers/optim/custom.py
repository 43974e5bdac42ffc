"""optim._target_: any `torch.optim.Optimizer`.

Nothing is known of such a class, so it is first tried on two small matrices: whether it steps at all, whether it
resumes exactly, whether it follows the learning rate, and, if it is to be sharded, whether flat shards end where the
whole matrices do.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainers.config.errors import ConfigError, brief
from trainers.config.schema import Config, OptimConfig
from trainers.config.targets import load_target
from trainers.devices import Device
from trainers.optim import serialization
from trainers.optim.base import (
    Optimizer,
    OptimizerSpec,
    ParamGroup,
    ParamKind,
    State,
    TransformHidden,
    gradient_of,
)
from trainers.optim.torch_optimizer import TorchOptimizer

TRIAL_SHAPE = (2, 64, 72)  # [matrices, rows, columns]. 8-bit optimizers quantize only from 4,096 elements up.
TRIAL_SHARDS = [20, 5001, 4195]  # The same elements, cut within rows and across matrices as ZeRO cuts them.
TRIAL_RATES = (0.1, 0.1, 0.1, 0.1)  # One for each step.
FALLING_RATES = (0.1, 0.05, 0.02, 0.01)


class CustomSpec(OptimizerSpec):
    """The class that `optim._target_` names, on every parameter."""

    def __init__(self, config: Config, device: Device) -> None:
        super().__init__(config, device)
        self._label = f"optim._target_={config.optim._target_}"
        self._class = load_target("optim._target_", str(config.optim._target_))
        self._arguments = self._resolve_arguments(config.optim)
        self._keys_on_device: list[Any] = []  # Those of a master's state that the class keeps beside the master.
        self._refuse_closure()
        try:
            self._try_out()
        except ConfigError:
            raise
        except Exception as error:  # The user's code can raise anything.
            raise ConfigError(
                f"{self._label} fails on two small matrices ({brief(error)}). Check optim.options, or choose another."
            ) from error

    def build(self, groups: Sequence[ParamGroup], transform_hidden: TransformHidden) -> Optimizer:
        try:
            return self._build(groups)
        except Exception as error:  # The user's code can raise anything.
            raise ConfigError(f"{self._label} refuses the model's parameters ({brief(error)}).") from error

    def serialize(self, state: State) -> dict[str, Tensor]:
        return serialization.to_tensors(state) if state else {}

    def deserialize(self, tensors: dict[str, Tensor], device: torch.device) -> State:
        if not tensors:
            return {}
        state = serialization.from_tensors(tensors, device)
        # Where a scalar was saved says little: a sharded engine, offload or a CPU may have put it on the host.
        for key in self._keys_on_device:
            if isinstance(state.get(key), Tensor):
                state[key] = state[key].to(device)
        return state

    def _build(self, groups: Sequence[ParamGroup]) -> Optimizer:
        return TorchOptimizer(lambda torch_groups: self._class(torch_groups, **self._arguments), groups, self.config)

    def _resolve_arguments(self, optim: OptimConfig) -> dict[str, Any]:
        """Return the constructor's keyword arguments, or raise ConfigError for a key that it would not read."""
        parameters = list(inspect.signature(self._class).parameters.values())[1:]  # The first takes the groups.
        names = [parameter.name for parameter in parameters]
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

        settings: dict[str, Any] = {"lr": optim.lr}
        if optim.weight_decay or "weight_decay" in names:
            settings["weight_decay"] = optim.weight_decay
        if optim.betas is not None:
            settings["betas"] = tuple(optim.betas)
        if optim.eps is not None:
            settings["eps"] = optim.eps

        for name in settings:
            if name not in names and not takes_any:
                raise ConfigError(
                    f"optim.{name} has no effect with {self._label}, which takes no `{name}`. "
                    "Leave the key out, or choose another optimizer."
                )
        for name in optim.options:
            if name in settings or name == "weight_decay":
                raise ConfigError(f"optim.options.{name} doubles optim.{name}. Set optim.{name} alone.")
            if name not in names and not takes_any:
                raise ConfigError(f"{self._label} has no optim.options.{name}. It takes {', '.join(names)}.")
        return settings | optim.options

    def _refuse_closure(self) -> None:
        if not hasattr(self._class, "step"):  # It is a function that builds an optimizer.
            return
        closure = inspect.signature(self._class.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise ConfigError(
                f"{self._label} needs a closure that computes the loss again, and an update has one gradient. "
                "Choose another optimizer."
            )

    def _try_out(self) -> None:
        """Train two small matrices, and compare that with each thing that a run may do to the optimizer."""
        generator = torch.Generator().manual_seed(0)
        initial = torch.randn(TRIAL_SHAPE, generator=generator).to(self.device.torch_device)
        gradients = torch.randn(len(TRIAL_RATES), *TRIAL_SHAPE, generator=generator).to(self.device.torch_device)

        masters = [matrix.clone() for matrix in initial]
        state = self._train(masters, gradients)
        trained = torch.stack(masters)
        tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        self._keys_on_device = [key for key, tensor in tensors.items() if tensor.device == trained.device]

        self._check_resumes(initial, gradients, trained)
        if _varies_rate(self.config):
            self._check_follows_rate(initial, gradients, trained)
        if not self.config.optim.needs_whole_parameters:
            self.elementwise_state = [key for key, tensor in tensors.items() if _is_like(tensor, masters[0])]
            self._check_shards(initial, gradients, trained, state)

    def _check_resumes(self, initial: Tensor, gradients: Tensor, expected: Tensor) -> None:
        resumed = [matrix.clone() for matrix in initial]
        self._train(resumed, gradients, resumes=True)
        if not torch.allclose(torch.stack(resumed), expected, rtol=0, atol=0, equal_nan=True):
            raise ConfigError(
                f"{self._label} takes other steps once it is saved and restored, so a run could not resume. "
                "Keep all that its steps change in its `state`, its `param_groups` or its `state_dict()`, and clone "
                "any gradient that it keeps."
            )

    def _check_follows_rate(self, initial: Tensor, gradients: Tensor, at_constant_rate: Tensor) -> None:
        slowed = [matrix.clone() for matrix in initial]
        self._train(slowed, gradients, rates=FALLING_RATES)
        has_moved = not torch.equal(at_constant_rate, initial)
        if has_moved and torch.equal(torch.stack(slowed), at_constant_rate):
            raise ConfigError(
                f"{self._label} does not read `lr` from its param_groups at each step, so optim.schedule, "
                "optim.warmup and a critic's rate would have no effect. Read it there, or choose another optimizer."
            )

    def _check_shards(self, initial: Tensor, gradients: Tensor, expected: Tensor, state: State) -> None:
        others = tree_leaves([value for key, value in state.items() if key not in self.elementwise_state])
        has_other_arrays = any(isinstance(value, Tensor) and value.ndim > 0 for value in others)
        if has_other_arrays or not torch.allclose(self._train_shards(initial, gradients), expected, atol=1e-6):
            raise ConfigError(
                f"{self._label} does not treat each element on its own, with its state in fp32, so shards would "
                "change its result. Set optim.needs.whole_parameters=true, and use engine=ddp."
            )

    def _train_shards(self, initial: Tensor, gradients: Tensor) -> Tensor:
        """Return the matrices as a sharded engine would train them. It saves no global state."""
        weights = initial.clone()
        shards = weights.view(-1).split(TRIAL_SHARDS)
        shard_gradients = gradients.view(len(gradients), 1, -1).split(TRIAL_SHARDS, dim=2)
        for shard, own_gradients in zip(shards, shard_gradients, strict=True):
            self._train([shard.detach()], own_gradients, resumes=True, keeps_global_state=False)
        return weights

    def _train(
        self,
        masters: list[Tensor],
        gradients: Tensor,
        rates: Sequence[float] = TRIAL_RATES,
        resumes: bool = False,
        keeps_global_state: bool = True,
    ) -> State:
        """Step the masters on `gradients` of [steps, masters, ...], and return the state of the first.

        With `resumes`, the optimizer is saved and restored after every step.
        """
        groups = [ParamGroup(ParamKind.MATRIX, [master]) for master in masters]
        for master in masters:
            master.grad = torch.zeros_like(master)  # As under ddp, each step finds its gradient in the same tensor.
        optimizer = self._build(groups)
        for lr, step_gradients in zip(rates, gradients, strict=True):
            for master, gradient in zip(masters, step_gradients, strict=True):
                gradient_of(master).copy_(gradient)
            optimizer.step(lr, grad_factor=1.0, copies={})
            if not resumes:
                continue
            saved = optimizer
            optimizer = self._build(groups)
            if keeps_global_state:
                optimizer.load_global_state(saved.global_state())
            for master in masters:
                tensors = self.serialize(saved.state.get(master, {}))
                optimizer.state[master] = self.deserialize(tensors, master.device)
        return optimizer.state.get(masters[0], {})


def _varies_rate(config: Config) -> bool:
    """Return whether some step will have another rate than the optim.lr that the class is built with."""
    has_several_roles = len(config.algo.needs.trained) > 1
    return config.optim.schedule != "constant" or config.optim.warmup > 0 or has_several_roles


def _is_like(tensor: Tensor, master: Tensor) -> bool:
    return tensor.shape == master.shape and tensor.dtype == master.dtype
