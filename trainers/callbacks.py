"""Users' callbacks, which the first rank tells of a run's events."""

import contextlib
import copy
import inspect
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainers.config import python_objects
from trainers.config.errors import ConfigError, RunError, brief
from trainers.config.schema import Config
from trainers.config.targets import load_target

# Each event, with the parameters of its method.
EVENTS = {
    "on_start": ("run",),
    "on_step": ("run", "metrics"),
    "on_evaluate": ("run", "metrics"),
    "on_save": ("run", "path"),
    "on_end": ("run",),
}


@dataclass
class Run:
    """What a callback is told of the run."""

    config: Config  # A copy, which is only to be read.
    output_dir: Path
    step: int = 0  # The number of steps taken.
    total_steps: int = 0
    is_stopping: bool = False

    def stop(self) -> None:
        """Make this step the last. All ranks evaluate, save and export, as at the end of any run."""
        self.is_stopping = True


class Callbacks:
    """The callbacks that a config names. Those that are classes are built with no arguments."""

    def __init__(self, config: Config, targets: Sequence[str]) -> None:
        self.run = Run(config, config.folder)
        self._config = config
        self._callbacks = [_build(target) for target in targets]
        self._has_caller = any(map(python_objects.is_target, targets))
        self._first_attributes = self._attributes() if self._has_caller else []

    def listens_for(self, event: str) -> bool:
        return any(hasattr(callback, event) for callback in self._callbacks)

    def notify(self, event: str, *arguments: Any) -> None:
        """Call each callback that has a method for the event."""
        for callback in self._callbacks:
            method = getattr(callback, event, None)
            if method is None:
                continue
            name = f"{python_objects.name_of(callback)}.{event}"
            self.run.config = copy.deepcopy(self._config)
            copies = [dict(argument) if isinstance(argument, dict) else argument for argument in arguments]
            try:
                method(self.run, *copies)
            except Exception as error:  # A user's code can raise anything.
                raise RunError(
                    f"The callback {name} failed with {brief(error)}\nIts traceback is in the run's logs/."
                ) from error
            if self.run.config != self._config:
                raise RunError(
                    f"The callback {name} has changed run.config, which the other ranks and the run's records would "
                    "not follow. Call run.stop(), and resume with the new value."
                )

    def close(self) -> None:
        """Send the attributes that have changed back to the call of `trainers.train`, if there is one."""
        if not self._has_caller:
            return
        changed = []
        for first, last in zip(self._first_attributes, self._attributes(), strict=True):
            changed.append({name: pickled for name, pickled in last.items() if pickled != first.get(name)})
        python_objects.send_reply(json.dumps(changed))

    def _attributes(self) -> list[dict[str, str]]:
        return [_pickled_attributes(callback) for callback in self._callbacks]


def restore_attributes(callbacks: Sequence[Any], reply: str) -> None:
    """Give the caller's callbacks the attributes that their copies on the first rank ended with."""
    if not reply:
        return
    for callback, attributes in zip(callbacks, json.loads(reply), strict=True):
        if inspect.isclass(callback):
            continue
        for name, pickled in attributes.items():
            try:
                vars(callback)[name] = python_objects.decode(pickled)  # It may be a frozen dataclass.
            except Exception as error:  # This must not hide how the run has ended.
                attribute = f"{python_objects.name_of(callback)}.{name}"
                print(f"warning: {attribute} could not come back from the run ({brief(error)}).", file=sys.stderr)


def check_callback(callback: Any) -> None:
    """Raise ConfigError if an object or a class has a method that would never be called, or that could not be."""
    name = python_objects.name_of(callback)
    expected = ", ".join(f"{event}({', '.join(parameters)})" for event, parameters in EVENTS.items())
    events = [event for event in dir(callback) if event.startswith("on_") and callable(getattr(callback, event))]
    if not events:
        raise ConfigError(f"The callback `{name}` has none of these methods: {expected}.")
    for event in events:
        if event not in EVENTS:
            raise ConfigError(f"The callback {name}.{event} would never be called. The events are {expected}.")
        if not inspect.isclass(callback):  # A class's signatures are checked once it is built.
            _check_signature(name, event, getattr(callback, event))


def _check_signature(name: str, event: str, method: Any) -> None:
    wanted = f"def {event}(self, {', '.join(EVENTS[event])})"
    if inspect.iscoroutinefunction(method):
        raise ConfigError(f"The callback {name}.{event} is async, and would never be awaited. Write `{wanted}`.")
    try:
        inspect.signature(method).bind(*EVENTS[event])
    except TypeError:
        raise ConfigError(f"The callback {name}.{event} has other parameters than `{wanted}`.") from None


def _build(target: str) -> Any:
    callback = load_target("callbacks", target)
    if inspect.isclass(callback):
        try:
            callback = callback()
        except Exception as error:  # A user's code can raise anything.
            raise ConfigError(f"Cannot build the callback {target} with no arguments ({brief(error)}).") from error
    check_callback(callback)
    return callback


def _pickled_attributes(callback: Any) -> dict[str, str]:
    """Return those attributes that can leave this process, which an open file or a connection cannot."""
    attributes = {}
    for name, value in getattr(callback, "__dict__", {}).items():
        with contextlib.suppress(Exception):
            attributes[name] = python_objects.encode_for_caller(value)
    return attributes
