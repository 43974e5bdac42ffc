"""The policy loss and the advantage that a config names, built-in or the user's.

A user's function is tried on made-up numbers at the start, so that a mistake in it shows before the model is loaded.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainers.algorithms.losses import policy
from trainers.algorithms.rl.advantages import group_advantages
from trainers.config.errors import ConfigError, RunError, brief
from trainers.config.groups import option_values, options_of
from trainers.config.keys import has_own_class
from trainers.config.schema import AlgoConfig
from trainers.config.targets import load_target

CLIP_KEYS = ("clip_low", "clip_high", "clip_dual")
BUILT_IN_METRICS = ("pg_loss", "ppo_kl", "kl_loss", "entropy")  # The trainer logs these under actor/.


@dataclass(frozen=True)
class PolicyLoss:
    """A function of `(log_probs, old_log_probs, advantages)`, with its settings bound."""

    name: str
    function: functools.partial[Any]
    is_builtin: bool

    @classmethod
    def from_config(cls, algo: AlgoConfig) -> "PolicyLoss":
        name = f"algo.policy_loss={algo.policy_loss}"
        settings = {key: getattr(algo, key) for key in CLIP_KEYS}
        if _is_builtin(algo.policy_loss):
            return cls(name, _bind(getattr(policy, algo.policy_loss), settings, tensors=3), is_builtin=True)
        function = load_target("algo.policy_loss", algo.policy_loss)
        loss = cls(name, _bind(function, settings | algo.options, tensors=3), is_builtin=False)
        loss._check()
        return loss

    def __call__(
        self, log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor
    ) -> tuple[Tensor, Mapping[str, Tensor]]:
        """Return the loss and the further values to log. All tensors have shape [tokens]."""
        result = self.function(log_probs, old_log_probs, advantages)
        has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        loss, metrics = result if has_metrics else (result, {})
        for value in (loss, *metrics.values()):
            if not isinstance(value, Tensor) or value.shape != log_probs.shape:
                raise ConfigError(
                    f"{self.name} must return one value for each token, and for {len(log_probs)} tokens it returned "
                    f"{_describe(value)}. Take no mean or sum: algo.loss_aggregation does that."
                )
        return loss, metrics

    def _check(self) -> None:
        """Refuse a function that has no gradient, or whose result would depend on how tokens are packed."""
        log_probs = torch.tensor([-0.2, -1.1, -2.5, -0.7, -3.0, -1.6], requires_grad=True)
        old_log_probs = torch.tensor([-0.25, -1.0, -2.0, -1.2, -3.1, -1.6])
        advantages = torch.tensor([1.5, 1.5, -0.4, -0.4, 0.0, -1.0])
        try:
            together, metrics = self(log_probs, old_log_probs, advantages)
            parts = zip(log_probs.split(2), old_log_probs.split(2), advantages.split(2), strict=True)
            apart = torch.cat([self(*part)[0] for part in parts])
        except ConfigError:
            raise
        except Exception as error:  # A user's code can raise anything.
            raise ConfigError(
                f"{self.name} fails when called as f(log_probs, old_log_probs, advantages) ({brief(error)})."
            ) from error
        for name in BUILT_IN_METRICS:
            if name in metrics:
                raise ConfigError(f"{self.name} returns `{name}`, and actor/{name} is logged already. Rename yours.")
        if not together.requires_grad:
            raise ConfigError(f"{self.name} returns a loss without a gradient. It must depend on log_probs.")
        if not torch.allclose(together, apart, atol=1e-6, equal_nan=True):
            raise ConfigError(
                f"Under {self.name}, a token's loss depends on other tokens or on chance, and so on the number of "
                "devices. Normalize advantages in algo.advantage, and use algo.ratio=sequence for a sequence's ratio."
            )


@dataclass(frozen=True)
class UserAdvantage:
    """The function in `algo.advantage`, with its settings bound."""

    name: str
    function: functools.partial[Any]

    @classmethod
    def from_config(cls, algo: AlgoConfig, group_size: int) -> "UserAdvantage":
        assert algo.advantage
        function = load_target("algo.advantage", algo.advantage)
        advantage = cls(f"algo.advantage={algo.advantage}", _bind(function, algo.options, tensors=1))
        try:
            advantage._apply(np.linspace(0, 1, group_size))
        except ConfigError:
            raise
        except Exception as error:  # A user's code can raise anything.
            raise ConfigError(f"{advantage.name} fails when called as f(rewards) ({brief(error)}).") from error
        return advantage

    def __call__(self, rewards: np.ndarray) -> np.ndarray:
        """Return a group's advantages. The function sees only the responses that have a score."""
        advantages = np.zeros(len(rewards))
        has_score = ~np.isnan(rewards)
        if has_score.sum() < 2:  # There is nothing to compare.
            return advantages
        advantages[has_score] = self._apply(rewards[has_score])
        if not np.isfinite(advantages).all():
            raise RunError(
                f"{self.name} returned {advantages[has_score].tolist()} for the rewards {rewards[has_score].tolist()}. "
                "Advantages must be finite, also when all rewards are equal."
            )
        return advantages

    def _apply(self, rewards: np.ndarray) -> np.ndarray:
        # In float32, the mean of equal rewards can differ from them by enough to pass for an advantage.
        result = self.function(torch.tensor(rewards, dtype=torch.float64))
        if not isinstance(result, Tensor) or result.shape != rewards.shape:
            raise ConfigError(
                f"{self.name} must return a tensor with one advantage for each reward, and for {len(rewards)} rewards "
                f"it returned {_describe(result)}."
            )
        return result.detach().cpu().double().numpy()


def advantage_function(algo: AlgoConfig, group_size: int) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function from a group's rewards to its advantages."""
    if algo.advantage:
        return UserAdvantage.from_config(algo, group_size)
    return functools.partial(group_advantages, scale=algo.scale_advantages, baseline=algo.baseline)


def describe_function(target: str, function: functools.partial[Any]) -> str:
    """Return the plan's words for a function, with the settings that it has been given."""
    settings = ", ".join(f"{name}={value}" for name, value in function.keywords.items())
    name = target.rpartition(":")[2]
    return f"{name}({settings})" if settings else name


def refuse_unread_options(algo: AlgoConfig) -> None:
    """Raise ConfigError for a clip or an option that no function takes. A user's algorithm may read any."""
    if has_own_class(algo):
        return
    names = []
    if not _is_builtin(algo.policy_loss):
        names += _setting_names(load_target("algo.policy_loss", algo.policy_loss), tensors=3)
        for key in CLIP_KEYS:
            if key not in names and not _is_default(algo, key):
                raise ConfigError(f"algo.{key} has no effect: {algo.policy_loss} has no such parameter. Leave it out.")
    if algo.advantage:
        names += _setting_names(load_target("algo.advantage", algo.advantage), tensors=1)
    for name in algo.options:
        if name not in names:
            raise ConfigError(
                f"algo.options.{name} has no effect: neither algo.policy_loss nor algo.advantage has such a parameter."
            )


def _is_default(algo: AlgoConfig, key: str) -> bool:
    """A worker is not told which keys were typed. An algorithm with a name of its own may derive from any."""
    built_in = options_of("algo")
    options = [algo.name] if algo.name in built_in else built_in
    return any(_default_under(option, key) == getattr(algo, key) for option in options)


def _default_under(option: str, key: str) -> float:
    values = option_values("algo", option)
    if key in values:
        return values[key]
    for parent in values.get("defaults", []):
        if parent in options_of("algo"):
            return _default_under(parent, key)
    return getattr(AlgoConfig, key)


def _is_builtin(policy_loss: str) -> bool:
    return policy_loss.isidentifier()


def _bind(function: Callable[..., Any], settings: Mapping[str, Any], tensors: int) -> functools.partial[Any]:
    """Return the function with those of the settings that it has parameters for."""
    wanted = {name: settings[name] for name in _setting_names(function, tensors) if name in settings}
    return functools.partial(function, **wanted)


def _setting_names(function: Callable[..., Any], tensors: int) -> list[str]:
    """Return the function's parameters after its first `tensors`, but for those that the user has bound."""
    if isinstance(function, torch.nn.Module):
        function = function.forward
    bound = function.keywords if isinstance(function, functools.partial) else {}
    try:
        parameters = list(inspect.signature(function).parameters)
    except ValueError:  # A function written in C, such as torch.sign, has no signature.
        return []
    return [name for name in parameters[tensors:] if name not in bound]


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"a value of type {type(value).__name__}"
