"""Whether calls have changed anything in memory that outlives them.

A snapshot is a pickle of all that the user's function can reach: the globals that it names, its closure and its
defaults, and so on through the user's other functions, classes and modules. It is only compared, and never loaded.
"""

import builtins
import decimal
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
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

MAX_SNAPSHOT_BYTES = 2**20  # A snapshot is taken at every wait.

# These objects are made to be shared, so their pools and caches may change.
CLIENT_PACKAGES = {"anthropic", "httpx", "httpx2", "openai", "requests", "urllib", "urllib3"}
CLIENT_CLASS = re.compile("Anthropic|Client|OpenAI|Opener|Pool|Session")
SHAREABLE_PACKAGES = {"botocore", "jinja2", "logging", "loguru", "tenacity"}
CLIENT_SETTINGS = ("addheaders", "api_key", "auth", "base_url", "headers", "params", "timeout")
# A call may wait within these. Any other package could hold a lock, a connection or a session that is not watched.
REENTRANT_PACKAGES = {"backoff", "httpcore", "httpcore2", "trainers", *CLIENT_PACKAGES, *SHAREABLE_PACKAGES}
MAX_CACHED_RESULTS = 100  # Of each `functools.lru_cache`, this many are looked at.

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_LRU_CACHE = type(functools.cache(len))
_IMMUTABLE = (str, bytes, int, float, type(None), type, enum.Enum, re.Pattern)
_LIBRARY_PATHS = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    f"{Path(__file__).parents[2]}/",
    "<frozen",
)

_is_random_seeded = False


def track_seeding() -> None:
    """Note when the global `random` is seeded. Until then no order of draws is wrong, as for a retry's jitter."""

    def noting(original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def seed(*args: Any, **kwargs: Any) -> None:
            global _is_random_seeded
            _is_random_seeded = True
            original(*args, **kwargs)

        return seed

    random.seed = noting(random.seed)
    random.setstate = noting(random.setstate)


class SharedState:
    """Compares what a function can reach with how that was before its first call."""

    def __init__(self, function: Any, watches_generators: bool = True) -> None:
        """In place of a function, it takes a class, or a list of both."""
        self._function = function
        self._watches_generators = watches_generators
        self._unwatchable: str | None = None
        self._clients: dict[int, tuple[Any, list[Any]]] = {}  # By its id, each with its settings when first seen.
        self._original, pickler = self._snapshot()
        self._safe_files = pickler.files  # A call may wait within these.
        self._have_clients_changed(pickler.clients)
        self._original_generators = _generator_states()
        self._original_streams = (sys.stdin, sys.stdout, sys.stderr)
        self._original_settings = _process_settings()

    def obstacle(self) -> str | None:
        """Return why the function's calls must take turns, if they must. That completes the sentence "It ..."."""
        if self._unwatchable:
            return self._unwatchable
        snapshot, pickler = self._snapshot()
        if snapshot != self._original or self._have_clients_changed(pickler.clients):
            return "changes a variable that outlives the call"
        if self._watches_generators and _generator_states() != self._original_generators:
            return "uses a global random generator"
        if (sys.stdin, sys.stdout, sys.stderr) != self._original_streams:
            return "redirects a standard stream"
        if _process_settings() != self._original_settings:
            return "changes a setting of the whole process"
        return None

    def unwatched_code(self, frames: Iterable[FrameType]) -> str | None:
        """Return why calls must take turns if one of them waits within these frames, as `obstacle` does."""
        for frame in frames:
            file = frame.f_code.co_filename
            if file in self._safe_files:
                continue
            package = _package(frame.f_globals.get("__name__"))
            is_standard = package in sys.stdlib_module_names or package == "__main__"  # Here, that is the server.
            if package not in REENTRANT_PACKAGES and not (is_standard and file.startswith(_LIBRARY_PATHS)):
                return f"waits within {package}, whose state is not watched"
            self._safe_files.add(file)
        return None

    def _snapshot(self) -> tuple[bytes | None, "_SnapshotPickler"]:
        """Return the pickle, if there can be one, and the pickler, which knows what it has come across."""
        file = _BoundedFile()
        pickler = _SnapshotPickler(file, _package(getattr(self._function, "__module__", None)))
        try:
            pickler.dump(self._function)
        except _TooLarge:
            self._unwatchable = "uses more data than can be watched for changes"
        except Exception:  # An object's own way to be pickled can raise anything.
            self._unwatchable = f"uses a {pickler.last_type.__name__}, which cannot be watched for changes"
        snapshot = None if self._unwatchable else file.getvalue()
        return snapshot, pickler

    def _have_clients_changed(self, clients: list[Any]) -> bool:
        """Return whether a client has been replaced or set up differently. New ones are noted."""
        present = {id(client): (client, _client_settings(client)) for client in clients}
        has_changed = any(present.get(key) != known for key, known in self._clients.items())
        self._clients = present | self._clients
        return has_changed


def _client_settings(client: Any) -> list[Any]:
    settings = [getattr(client, name, None) for name in CLIENT_SETTINGS]
    return [dict(one) if isinstance(one, Mapping) else repr(one) for one in settings]


def _process_settings() -> list[Any]:
    """Return the settings that code commonly changes for the length of a block."""
    context = decimal.getcontext()
    settings = [context.prec, context.rounding, id(warnings.filters), sys.getrecursionlimit(), dict(vars(builtins))]
    if "torch" in sys.modules:
        torch = sys.modules["torch"]
        settings += [torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled()]
    return settings


def _generator_states() -> list[Any]:
    states: list[Any] = []
    if _is_random_seeded:
        states.append(random.getstate())
    if "numpy.random" in sys.modules:
        states.append(pickle.dumps(sys.modules["numpy.random"].get_state()))
    if "torch" in sys.modules:
        states.append(sys.modules["torch"].get_rng_state().numpy().tobytes())
    return states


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
        self.clients: list[Any] = []  # They are left out of the pickle.
        self.files: set[str] = set()  # Those of the user's functions.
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
        package = _package(module_name)
        if package == self._own_package and package not in sys.stdlib_module_names:
            return True
        return not file.startswith(_LIBRARY_PATHS)


def _named_settings(module: ModuleType, names: list[str]) -> dict[str, Any]:
    """Return the module's plain values among `names`, such as `openai.base_url`. They count even in a library."""
    namespace = vars(module)
    return {name: namespace[name] for name in names if isinstance(namespace.get(name), str | int | float)}


def _is_client(value: Any) -> bool:
    cls = type(value)
    return _package(cls.__module__) in CLIENT_PACKAGES and bool(CLIENT_CLASS.search(cls.__name__))


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE)


def _is_shareable(value: Any) -> bool:
    if isinstance(value, io.IOBase) and getattr(value, "mode", None) in ("a", "ab"):
        return True
    # The global generator is compared apart from the snapshot.
    is_global = value is sys.stdout or value is sys.stderr or value is random._inst
    return is_global or _package(type(value).__module__) in SHAREABLE_PACKAGES


def _package(module_name: str | None) -> str:
    return str(module_name).partition(".")[0]


@functools.cache
def _names_in(code: CodeType) -> list[str]:
    """Return the globals, attributes and modules that the code names, with those of the functions within it."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names.update(_names_in(constant))
    return sorted(names)
