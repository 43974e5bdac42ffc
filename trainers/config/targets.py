"""Code that a config names: `module.NAME`, `module:NAME` or `FILE.py:NAME`."""

import functools
import importlib.util
import inspect
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from trainers.config import python_objects
from trainers.config.errors import ConfigError, brief
from trainers.config.files import expanded


def load_target(key: str, target: str, may_be_dict: bool = False) -> Any:
    """Return the class or function that `target` names, or if allowed a dict of those. `key` is for messages."""
    if python_objects.is_target(target):
        return python_objects.load(key, target)
    location, name = _split(target)
    path = file_of(key, target)
    try:
        module = _run_file(path) if path else pkgutil.resolve_name(location)
    except Exception as error:  # The user's code can raise anything.
        raise ConfigError(f"{key}={target}: importing {location or target} fails ({brief(error)}).") from error
    found = getattr(module, name, None)
    is_dict = may_be_dict and isinstance(found, dict) and found and all(map(callable, found.values()))
    if not (callable(found) or is_dict):
        defined = [other for other, value in vars(module).items() if inspect.getmodule(value) is module]
        raise ConfigError(f"{key}={target}: {location} has no class or function `{name}`. It has {defined}.")
    return found


def file_of(key: str, target: str) -> Path | None:
    """Return the file that `target` names, or None if it names a module. Raise ConfigError if the file is missing."""
    location, _ = _split(target)
    if not location.endswith(".py"):
        return None
    path = expanded(location).absolute()
    if not path.is_file():
        raise ConfigError(f"{key}={target}: there is no file {path}.")
    return path


def instantiate(key: str, node: Any) -> Any:
    """Build each map that has a `_target_`, the innermost first, from its other keys.

    Hydra's own function knows no file paths, and would resolve `${` in users' text a second time.
    """
    if isinstance(node, list):
        return [instantiate(f"{key}.{index}", item) for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    arguments = {name: item for name, item in node.items() if name != "_convert_"}  # Maps are always plain dicts.
    if arguments.pop("_recursive_", True):
        arguments = {name: instantiate(f"{key}.{name}", item) for name, item in arguments.items()}
    if "_target_" not in node:
        return arguments
    target = load_target(f"{key}._target_", str(arguments.pop("_target_")))
    positional = arguments.pop("_args_", [])
    if arguments.pop("_partial_", False):
        return functools.partial(target, *positional, **arguments)
    try:
        return target(*positional, **arguments)
    except Exception as error:  # The user's code can raise anything.
        raise ConfigError(f"Cannot build {key} with {node['_target_']} ({brief(error)}). Check its keys.") from error


def _split(target: str) -> tuple[str, str]:
    """Return the file or the module, and the name within it."""
    location, _, name = target.rpartition(":" if ":" in target else ".")
    return location, name


@functools.cache
def _run_file(path: Path) -> ModuleType:
    """Return the file as a module, which has a name of its own: the file may well be called math.py."""
    sys.path.append(str(path.parent))  # It may import its neighbours.
    spec = importlib.util.spec_from_file_location(f"user_{_run_file.cache_info().misses}_{path.stem}", path)
    assert spec
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    # From the source, since cached bytecode misses an edit that keeps the file's size and the second of its time.
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return module
