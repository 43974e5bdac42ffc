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


def load_target(key: str, target: str) -> Any:
    """The class or function that `key` names."""
    if python_objects.is_target(target):
        return python_objects.load(key, target)
    where, _, name = target.rpartition(":" if ":" in target else ".")
    path = Path(where).expanduser().absolute()
    if where.endswith(".py") and not path.is_file():
        raise ConfigError(f"{key}={target}: there is no file {path}.")
    try:
        holder = _run_file(path) if where.endswith(".py") else pkgutil.resolve_name(where)
    except Exception as error:  # the user's code can raise anything
        raise ConfigError(f"{key}={target}: importing {where or target} fails ({brief(error)}).") from error
    if not callable(found := getattr(holder, name, None)):
        own = [other for other, value in vars(holder).items() if inspect.getmodule(value) is holder]
        raise ConfigError(f"{key}={target}: {where} has no class or function `{name}`. It has {own}.")
    return found


def instantiate(key: str, node: Any) -> Any:
    """Build each map that has a `_target_`, the innermost first, from its other keys.

    Hydra's own function knows no file paths, and would resolve `${` in users' text a second time.
    """
    if isinstance(node, list):
        return [instantiate(f"{key}.{index}", item) for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    arguments = {name: item for name, item in node.items() if name != "_convert_"}  # maps are always plain dicts
    if arguments.pop("_recursive_", True):
        arguments = {name: instantiate(f"{key}.{name}", item) for name, item in arguments.items()}
    if "_target_" not in node:
        return arguments
    target, positional = load_target(f"{key}._target_", str(arguments.pop("_target_"))), arguments.pop("_args_", [])
    if arguments.pop("_partial_", False):
        return functools.partial(target, *positional, **arguments)
    try:
        return target(*positional, **arguments)
    except Exception as error:  # the user's code can raise anything
        raise ConfigError(f"Cannot build {key} with {node['_target_']} ({brief(error)}). Check its keys.") from error


@functools.cache
def _run_file(path: Path) -> ModuleType:
    sys.path.append(str(path.parent))  # so that it can import its neighbours
    # Under a name of its own: the user's file may well be called math.py.
    spec = importlib.util.spec_from_file_location(f"user_{_run_file.cache_info().misses}_{path.stem}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # From the source, since cached bytecode misses an edit that keeps the file's size and the second of its time.
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return module
