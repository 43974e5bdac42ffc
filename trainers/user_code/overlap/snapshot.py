"""A pickle of all that a user's function can reach. It is only compared, and never loaded.

That is the globals that it names, its closure and its defaults, and so on through the user's other functions, classes
and modules.
"""

import enum
import functools
import gc
import io
import itertools
import pickle
import random
import re
import site
import sys
import sysconfig
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

MAX_SNAPSHOT_BYTES = 2**20  # A snapshot is taken at every wait.

# These objects are made to be shared, so their pools and caches may change.
CLIENT_PACKAGES = {"anthropic", "httpx", "httpx2", "openai", "requests", "urllib", "urllib3"}
CLIENT_CLASS = re.compile("Anthropic|Client|OpenAI|Opener|Pool|Session")
SHAREABLE_PACKAGES = {"botocore", "jinja2", "logging", "loguru", "tenacity"}
MAX_CACHED_RESULTS = 100  # Of each `functools.lru_cache`, this many are looked at.

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_LRU_CACHE = type(functools.cache(len))
_IMMUTABLE = (str, bytes, int, float, type(None), type, enum.Enum, re.Pattern)
LIBRARY_PATHS = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    # A cluster's modules and Spack add their packages through PYTHONPATH.
    *(folder for folder in sys.path if Path(folder).name in ("site-packages", "dist-packages")),
    sysconfig.get_path("stdlib"),
    f"{Path(__file__).parents[2]}/",
    "<frozen",
)


@dataclass(frozen=True)
class Snapshot:
    """What a function could reach at one moment."""

    content: bytes | None
    unwatchable: str | None  # Why there is no content, after "It ...".
    clients: list[Any]  # They are left out of the content.
    files: set[str]  # Those of the user's functions.

    @classmethod
    def of(cls, function: Any) -> "Snapshot":
        file = _BoundedFile()
        pickler = _SnapshotPickler(file, package_of(getattr(function, "__module__", None)))
        unwatchable = None
        try:
            pickler.dump(function)
        except _TooLarge:
            unwatchable = "uses more data than can be watched for changes"
        except Exception:  # An object's own way to be pickled can raise anything.
            unwatchable = f"uses a {pickler.last_type.__name__}, which cannot be watched for changes"
        content = None if unwatchable else file.getvalue()
        return cls(content, unwatchable, pickler.clients, pickler.files)


class _TooLarge(Exception):
    pass


class _BoundedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_SNAPSHOT_BYTES:
            raise _TooLarge
        return super().write(data)


class _SnapshotPickler(pickle.Pickler):
    """Pickles the user's code by what it holds, and a library's code by its identity."""

    def __init__(self, file: io.BytesIO, own_package: str) -> None:
        """`own_package` has the function, and counts as the user's even if it is installed."""
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.last_type: type = object
        self.clients: list[Any] = []
        self.files: set[str] = set()
        self._own_package = own_package

    def reducer_override(self, value: Any) -> Any:
        """Pickle asks this about everything but plain numbers, strings and containers."""
        self.last_type = type(value)
        state = NotImplemented if value is tuple else self._state_of(value)
        if state is NotImplemented:
            return NotImplemented
        return tuple, (), state  # Unlike arguments, a state may refer back to its object.

    def _state_of(self, value: Any) -> Any:
        """Return what stands for the value, or NotImplemented if it can be pickled as usual."""
        if isinstance(value, FunctionType):
            return self._function_state(value)
        if isinstance(value, type):
            return [value.__bases__, self._variables(vars(value))] if self._is_own_class(value) else id(value)
        if isinstance(value, ModuleType):
            return self._variables(vars(value)) if self._is_own_module(value) else id(value)
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, classmethod | staticmethod):
            return value.__func__
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, functools.cached_property):
            return value.func
        if isinstance(value, MappingProxyType):
            return dict(value)
        if isinstance(value, _LOCKS):
            return repr(value)  # It tells whether the lock is held.
        if _is_client(value):
            self.clients.append(value)
            return id(value)
        if _is_shareable(value):
            return id(value)
        if isinstance(value, threading.local) or self._is_plain_instance(value):
            return [type(value), self._variables(vars(value))]
        if isinstance(value, _LRU_CACHE):
            return [value.__wrapped__, self._mutable_results(value)]
        return NotImplemented

    def _mutable_results(self, cached: Any) -> list[Any]:
        """Return those results of an `lru_cache` through which calls could meet, such as a connection."""
        held = [one for one in gc.get_referents(cached) if one is not vars(cached)]
        table = next(one for one in reversed(held) if isinstance(one, dict))
        results: Iterable[Any] = table.values()
        if cached.cache_parameters()["maxsize"] is not None:
            # A bounded cache holds its keys and results in a list, which the collector sees before the table.
            keys = {id(key) for key in table}
            entries = itertools.takewhile(lambda one: one is not table, held)
            results = (one for one in entries if id(one) not in keys)
        mutable = []
        for result in itertools.islice(results, MAX_CACHED_RESULTS):
            if _is_client(result):
                self.clients.append(result)
            elif not _is_immutable(result):
                mutable.append(result)
        return mutable

    def _function_state(self, function: FunctionType) -> Any:
        code = function.__code__
        closure = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                closure[name] = cell.cell_contents
            except ValueError:  # The variable has no value yet.
                continue
        if not self._is_own(function.__globals__.get("__name__"), code.co_filename):
            # A library's decorator holds a function of the user's.
            held = [value for value in closure.values() if isinstance(value, FunctionType)]
            return [id(code), getattr(function, "__wrapped__", None), held]

        self.files.add(code.co_filename)
        names = _names_in(code)
        used_globals = function.__globals__
        if {"eval", "exec", "globals"}.isdisjoint(names):
            used_globals = {name: used_globals.get(name) for name in names}
        relative_names = [f"{function.__globals__.get('__package__')}.{name}" for name in names]
        imported = [sys.modules[name] for name in names + relative_names if name in sys.modules]
        modules = [value for value in [*used_globals.values(), *imported] if isinstance(value, ModuleType)]
        return [
            id(code),
            [_named_settings(module, names) for module in modules],
            self._variables(used_globals),
            self._variables(closure),
            self._variables(vars(function)),
            [module for module in imported if self._is_own_module(module)],
            function.__defaults__,
            function.__kwdefaults__,
        ]

    def _variables(self, namespace: Mapping[str, Any]) -> dict[str, Any]:
        """Return the variables that count. A client is like None, so that it may be made at its first use."""
        variables = {}
        for name, value in namespace.items():
            is_internal = name == "_abc_impl" or (name.startswith("__") and name.endswith("__"))
            if _is_client(value):
                self.clients.append(value)
            elif value is not None and (isinstance(value, FunctionType) or not is_internal):
                variables[name] = value
        return variables

    def _is_plain_instance(self, value: Any) -> bool:
        """Return whether the value is of the user's own classes alone, and keeps its state in its `__dict__`."""
        classes = [one for one in type(value).__mro__[:-1] if one.__module__ not in ("abc", "typing")]
        return bool(classes) and all(self._is_own_class(one) and "__slots__" not in vars(one) for one in classes)

    def _is_own_class(self, cls: type) -> bool:
        module = sys.modules.get(cls.__module__)
        if module is None or cls.__module__ == "__main__":  # It has arrived by value, as from a notebook.
            return True
        return self._is_own_module(module)

    def _is_own_module(self, module: ModuleType) -> bool:
        namespace = getattr(module, "__dict__", {})
        folders = namespace.get("__path__") or ()  # A package without an `__init__.py` has only these.
        file = namespace.get("__file__") or next(iter(folders), None)
        if file is None or namespace["__name__"] == "__main__":  # Here, that is the server.
            return False
        return self._is_own(namespace["__name__"], file)

    def _is_own(self, module_name: str | None, file: str) -> bool:
        package = package_of(module_name)
        if package == self._own_package and package not in sys.stdlib_module_names:
            return True
        return not file.startswith(LIBRARY_PATHS)


def _named_settings(module: ModuleType, names: list[str]) -> dict[str, Any]:
    """Return the module's plain values among `names`, such as `openai.base_url`. They count even in a library."""
    namespace = vars(module)
    return {name: namespace[name] for name in names if isinstance(namespace.get(name), str | int | float)}


def _is_client(value: Any) -> bool:
    cls = type(value)
    return package_of(cls.__module__) in CLIENT_PACKAGES and bool(CLIENT_CLASS.search(cls.__name__))


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE)


def _is_shareable(value: Any) -> bool:
    if isinstance(value, io.IOBase) and getattr(value, "mode", None) in ("a", "ab"):
        return True
    # The global generator is compared apart from the snapshot.
    is_global = value is sys.stdout or value is sys.stderr or value is random._inst
    return is_global or package_of(type(value).__module__) in SHAREABLE_PACKAGES


def package_of(module_name: str | None) -> str:
    return str(module_name).partition(".")[0]


@functools.cache
def _names_in(code: CodeType) -> list[str]:
    """Return the globals, attributes and modules that the code names, with those of the functions within it."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names.update(_names_in(constant))
    return sorted(names)
