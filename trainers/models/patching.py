"""The one way to give a single module another forward than its class has."""

from collections.abc import Callable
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
