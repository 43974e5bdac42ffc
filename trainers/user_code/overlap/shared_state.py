"""Whether calls have changed anything in memory that outlives them.

A snapshot is a pickle of all that the user's function can reach: the globals that it names, its closure and its
defaults, and so on through the user's other functions, classes and modules. It is only compared, and never loaded.
"""

import functools
import io
import pickle
import random
import re
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

MAX_SNAPSHOT_BYTES = 2**20  # A snapshot is taken at every wait.

# These objects are made to be shared, so their pools and caches may change.
CLIENT_PACKAGES = {"anthropic", "httpx", "httpx2", "openai", "requests", "urllib", "urllib3"}
CLIENT_CLASS = re.compile("Anthropic|Client|OpenAI|Opener|Pool|Session")
SHAREABLE_PACKAGES = {"botocore", "jinja2", "logging", "loguru", "tenacity"}

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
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

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._unwatchable: str | None = None
        self._clients: list[Any] = []
        self._original = self._snapshot(self._clients)
        self._original_headers = self._headers()
        self._original_generators = _generator_states()
        self._original_streams = (sys.stdin, sys.stdout, sys.stderr)

    def obstacle(self) -> str | None:
        """Return why the function's calls must take turns, if they must. That completes the sentence "It ..."."""
        if self._unwatchable:
            return self._unwatchable
        if self._snapshot([]) != self._original or self._headers() != self._original_headers:
            return "changes a variable that outlives the call"
        if _generator_states() != self._original_generators:
            return "uses a global random generator"
        if (sys.stdin, sys.stdout, sys.stderr) != self._original_streams:
            return "redirects a standard stream"
        return None

    def _snapshot(self, clients: list[Any]) -> bytes | None:
        """Return the pickle, if there can be one, and append the clients that it leaves out to `clients`."""
        file = _BoundedFile()
        pickler = _SnapshotPickler(file, _package(getattr(self._function, "__module__", None)), clients)
        try:
            pickler.dump(self._function)
        except _TooLarge:
            self._unwatchable = "uses more data than can be watched for changes"
        except Exception:  # An object's own way to be pickled can raise anything.
            self._unwatchable = f"uses a {pickler.last_type.__name__}, which cannot be watched for changes"
        return None if self._unwatchable else file.getvalue()

    def _headers(self) -> list[dict[Any, Any]]:
        headers = [vars(client).get("headers") or vars(client).get("_headers") for client in self._clients]
        return [dict(one) for one in headers if isinstance(one, Mapping)]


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

    def __init__(self, file: io.BytesIO, own_package: str, clients: list[Any]) -> None:
        """`own_package` has the function, and counts as the user's even if it is installed."""
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.last_type: type = object
        self._own_package = own_package
        self._clients = clients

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
        if _is_shareable(value):
            return id(value)
        if isinstance(value, threading.local) or self._is_plain_instance(value):
            return [type(value), self._variables(vars(value))]
        if callable(value) and hasattr(value, "__wrapped__"):  # Such as functools.cache.
            return value.__wrapped__
        return NotImplemented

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
            held = [getattr(function, "__wrapped__", None), *closure.values()]
            return [id(code), [value for value in held if isinstance(value, FunctionType)]]

        names = _names_in(code)
        used_globals = function.__globals__
        if "globals" not in names:
            used_globals = {name: used_globals.get(name) for name in names}
        imported = [sys.modules[name] for name in names if name in sys.modules]
        return [
            id(code),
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
                self._clients.append(value)
            elif value is not None and (isinstance(value, FunctionType) or not is_internal):
                variables[name] = value
        return variables

    def _is_plain_instance(self, value: Any) -> bool:
        """Return whether the value is of the user's own classes alone, and keeps its state in its `__dict__`."""
        classes = type(value).__mro__[:-1]
        return bool(classes) and all(self._is_own_class(one) and "__slots__" not in vars(one) for one in classes)

    def _is_own_class(self, cls: type) -> bool:
        module = sys.modules.get(cls.__module__)
        if module is None or cls.__module__ == "__main__":  # It has arrived by value, as from a notebook.
            return True
        return self._is_own_module(module)

    def _is_own_module(self, module: ModuleType) -> bool:
        namespace = getattr(module, "__dict__", {})
        file = namespace.get("__file__")
        if file is None or namespace["__name__"] == "__main__":  # Here, that is the server.
            return False
        return self._is_own(namespace["__name__"], file)

    def _is_own(self, module_name: str | None, file: str) -> bool:
        package = _package(module_name)
        if package == self._own_package and package not in sys.stdlib_module_names:
            return True
        return not file.startswith(_LIBRARY_PATHS)


def _is_client(value: Any) -> bool:
    cls = type(value)
    return _package(cls.__module__) in CLIENT_PACKAGES and bool(CLIENT_CLASS.search(cls.__name__))


def _is_shareable(value: Any) -> bool:
    if isinstance(value, io.IOBase) and getattr(value, "mode", None) in ("a", "ab"):
        return True
    # The global generator is compared apart from the snapshot.
    is_global = value is sys.stdout or value is sys.stderr or value is random._inst
    return is_global or _is_client(value) or _package(type(value).__module__) in SHAREABLE_PACKAGES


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
