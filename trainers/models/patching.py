"""The one way to give a single module another forward than its class has."""

import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import torch


class RemovableHandle:
    """Undoes one `replace_forward`, as torch's handle of this name undoes a hook. It is also a context manager."""

    def __init__(self, module: torch.nn.Module, forward: Callable[..., Any]) -> None:
        self._module = module
        self._forward = forward
        self._previous = vars(module).get("forward")
        self._is_removed = False

    def remove(self) -> None:
        """Give the module back the forward that it had. Later replacements must be removed first."""
        if self._is_removed:
            return
        attributes = vars(self._module)
        if attributes.get("forward") is not self._forward:
            raise RuntimeError(f"The forward of this {type(self._module).__name__} has been replaced again.")
        if self._previous is None:
            del attributes["forward"]
        else:
            attributes["forward"] = self._previous
        self._is_removed = True

    def __enter__(self) -> "RemovableHandle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def replace_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> RemovableHandle:
    """Make calls of `module` run `forward`, with the same arguments. Its class, parameters and hooks stay.

    Bind the module, or the `module.forward` that is being wrapped, with `functools.partial`. A deep copy of the module
    then runs on its own parameters, where a closure would keep using the original's.
    """
    handle = RemovableHandle(module, forward)
    vars(module)["forward"] = forward
    return handle


def has_replaced_forward(module: torch.nn.Module) -> bool:
    """Return whether the module runs another forward than its class has."""
    return "forward" in vars(module)


def globals_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the globals that a function names in its own body."""
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return {}
    return {name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__}


def with_globals(function: Callable[..., Any], replacements: Mapping[str, Any]) -> Callable[..., Any]:
    """Return a copy of a function, without its decorators, that finds these in place of some of its globals.

    Much of what a family's layers call is a global function and no module. Other models of the family stay as they are.
    """
    function = inspect.unwrap(function)
    own_globals = function.__globals__ | dict(replacements)
    copy = FunctionType(function.__code__, own_globals, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
