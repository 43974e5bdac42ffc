"""Functions and callbacks that were passed to `trainers.train`, on their way to the workers.

A config names such an object as it names any code, with `<python>` in the place of a file. The object itself travels
as a pickle, from the caller through the launcher to a file in each node's memory. It never reaches a disk, since it
holds whatever the function refers to, API keys included. So only the call that was given an object can run it.
"""

import base64
import contextlib
import functools
import hashlib
import inspect
import io
import json
import marshal
import os
import pkgutil
import re
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

from trainers.config.errors import ConfigError, brief

# Each variable has the path of a file in the node's memory.
PAYLOAD_VARIABLE = "TRAINERS_OBJECTS"
REPLY_VARIABLE = "TRAINERS_OBJECTS_REPLY"

_TARGET = re.compile(r"<python(-\w+)?>:\w+")
_PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_CachedFunction = type(functools.cache(print))


@dataclass
class PythonObjects:
    """What a job carries between the caller and the workers. Both texts are empty under the command line."""

    payload: str = ""
    reply: str = ""  # The first rank's, once the workers have ended.

    def has(self, target: str) -> bool:
        return bool(self.payload) and target in json.loads(self.payload)["pickles"]


def is_target(target: str) -> bool:
    """Return whether a config's value names one of these objects."""
    return bool(_TARGET.fullmatch(target))


def name_of(value: Any) -> str:
    """Return what the plan and the metrics call a function, a class or an instance."""
    name = _definition(value).__name__
    return re.sub(r"\W", "", name)  # A lambda's name is in angle brackets.


def target_for(value: Any, name: str) -> str:
    """Return what a config calls the object. A digest of its source lets a resume notice an edit, as in a file."""
    try:
        source = inspect.getsource(_definition(value))
    except Exception:  # It has no file, or its file has been edited since it was run.
        return f"<python>:{name}"
    digest = hashlib.sha256(source.encode()).hexdigest()[:8]
    return f"<python-{digest}>:{name}"


def pack(objects: Mapping[str, Any], together: Collection[str] = ()) -> PythonObjects:
    """Pickle the objects, which are keyed by their targets. Each is apart, so a process loads only what it needs.

    Those that are to be `together` get one pickle, and so keep sharing what they share here, as two tools may a store.
    """
    if not objects:
        return PythonObjects()
    pickles: dict[str, str | None] = {}
    for target, value in objects.items():
        try:
            pickles[target] = _encode(value, _PayloadPickler)
        except Exception as error:  # A user's object can raise anything.
            raise ConfigError(
                f"`{name_of(value)}` cannot be sent to the workers ({brief(error)}). Create the clients, locks and "
                "open files that it uses inside it, or move it to a module that you import."
            ) from error
    shared = _encode({target: objects[target] for target in together}, _PayloadPickler)
    pickles |= dict.fromkeys(together)
    payload = {"python": _PYTHON_VERSION, "import_path": _import_path(), "pickles": pickles, "shared": shared}
    return PythonObjects(json.dumps(payload))


@contextlib.contextmanager
def offered(objects: PythonObjects) -> Iterator[dict[str, str]]:
    """Hold the payload in this node's memory, and give the variables by which its workers find it.

    When the block ends, `objects` has the workers' reply.
    """
    if not objects.payload:
        yield {}
        return
    with _memory_file() as payload, _memory_file() as reply:
        payload.write_text(objects.payload)
        yield {PAYLOAD_VARIABLE: str(payload), REPLY_VARIABLE: str(reply)}
        objects.reply = reply.read_text()


def load(key: str, target: str) -> Any:
    """Return the object that `key` names, in a worker or in a process that one has started."""
    path = os.environ.get(PAYLOAD_VARIABLE)
    payload = json.loads(Path(path).read_text()) if path else {"pickles": {}}
    if target not in payload["pickles"]:
        raise ConfigError(
            f"{key}={target} was passed to trainers.train, and no file keeps it. Run that script or notebook "
            "again, or put the code in a file and name it as FILE.py:NAME."
        )
    if payload["python"] != _PYTHON_VERSION:
        raise ConfigError(
            f"{key} was defined in Python {payload['python']}, and the workers run {_PYTHON_VERSION}. "
            "Use one version for both, or put the code in a file and name it as FILE.py:NAME."
        )
    _adopt_import_path(**payload["import_path"])
    try:
        own = payload["pickles"][target]
        return decode(own) if own else _decode_once(payload["shared"])[target]
    except Exception as error:  # Unpickling imports the user's modules.
        raise ConfigError(
            f"The workers cannot load {key}={target} ({brief(error)}). Each node needs the modules that it uses."
        ) from error


def send_reply(reply: str) -> None:
    """Leave a text for the caller, from the first rank."""
    Path(os.environ[REPLY_VARIABLE]).write_text(reply)


def encode_for_caller(value: Any) -> str:
    """Return a worker's value as a text for the reply."""
    return _encode(value, _ReplyPickler)


def decode(text: str) -> Any:
    """Return the value that a text of the payload or the reply stands for."""
    return cloudpickle.loads(base64.b64decode(text))


_decode_once = functools.cache(decode)


class _PayloadPickler(cloudpickle.Pickler):
    """Adds to cloudpickle what the functions of a script need."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # This keeps its file's name, so that an error can say where it was raised.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, _CachedFunction) and value.__module__ == "__main__":  # It would be pickled by name.
            return _with_cache, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


class _ReplyPickler(cloudpickle.Pickler):
    """Refers to the script's own classes and functions by name.

    A copy of a class would overwrite the methods of the original, which would then miss the script's variables.
    """

    def reducer_override(self, value: Any) -> Any:
        is_definition = inspect.isclass(value) or inspect.isfunction(value)
        if is_definition and value.__module__ == "__main__" and "<" not in value.__qualname__:
            return pkgutil.resolve_name, (f"__main__:{value.__qualname__}",)
        return super().reducer_override(value)


def _with_cache(function: Callable[..., Any], parameters: Mapping[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)


def _encode(value: Any, pickler: type[cloudpickle.Pickler]) -> str:
    buffer = io.BytesIO()
    pickler(buffer).dump(value)
    return base64.b64encode(buffer.getvalue()).decode()


def _import_path() -> dict[str, list[str]]:
    """Return the caller's own folders of modules: those before the installed ones, and those after them.

    What is imported from there is pickled by name. What is installed, the workers have themselves.
    """
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    before: list[str] = []
    after: list[str] = []
    folders = before
    for entry in sys.path:
        folder = str(Path(entry).absolute())
        if folder.startswith(installed):
            folders = after
        else:
            folders.append(folder)
    return {"before": before, "after": after}


def _adopt_import_path(before: list[str], after: list[str]) -> None:
    """Search in the caller's order, so that a module beside the script wins over another of its name."""
    sys.path[:] = dict.fromkeys([*before, *sys.path, *after])


def _definition(value: Any) -> Any:
    """Return the function or the class in which the object's code is written."""
    while isinstance(value, functools.partial):
        value = value.func
    return value if hasattr(value, "__name__") else type(value)


@contextlib.contextmanager
def _memory_file() -> Iterator[Path]:
    """Give the path of a file that is on no disk. Only this user's processes can open it."""
    descriptor = os.memfd_create("trainers")
    try:
        yield Path(f"/proc/{os.getpid()}/fd/{descriptor}")
    finally:
        os.close(descriptor)
