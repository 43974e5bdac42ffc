"""Whether calls have changed anything in memory that outlives them."""

import builtins
import decimal
import functools
import pickle
import random
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any

from trainers.user_code.overlap.snapshot import CLIENT_PACKAGES, LIBRARY_PATHS, SHAREABLE_PACKAGES, Snapshot, package_of

CLIENT_SETTINGS = ("addheaders", "api_key", "auth", "base_url", "headers", "params", "timeout")
# A call may wait within these. Any other package could hold a lock, a connection or a session that is not watched.
REENTRANT_PACKAGES = {"backoff", "httpcore", "httpcore2", "trainers", *CLIENT_PACKAGES, *SHAREABLE_PACKAGES}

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
        self._clients: dict[int, tuple[Any, list[Any]]] = {}  # By its id, each with its settings when first seen.
        original = Snapshot.of(function)
        self._original = original.content
        self._unwatchable = original.unwatchable
        self._safe_files = original.files  # A call may wait within these.
        self._have_clients_changed(original.clients)
        self._original_generators = _generator_states()
        self._original_streams = (sys.stdin, sys.stdout, sys.stderr)
        self._original_settings = _process_settings()

    def obstacle(self) -> str | None:
        """Return why the function's calls must take turns, if they must. That completes the sentence "It ..."."""
        if self._unwatchable:
            return self._unwatchable
        snapshot = Snapshot.of(self._function)
        self._unwatchable = snapshot.unwatchable
        if snapshot.content != self._original or self._have_clients_changed(snapshot.clients):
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
            package = package_of(frame.f_globals.get("__name__"))
            is_standard = package in sys.stdlib_module_names or package == "__main__"  # Here, that is the server.
            if package not in REENTRANT_PACKAGES and not (is_standard and file.startswith(LIBRARY_PATHS)):
                return f"waits within {package}, whose state is not watched"
            self._safe_files.add(file)
        return None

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
