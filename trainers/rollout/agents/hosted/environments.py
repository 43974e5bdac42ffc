"""Where each episode's instance of an environment comes from."""

import contextlib
import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from trainers.config.errors import ConfigError, brief
from trainers.config.python_objects import name_of
from trainers.rollout.agents.hosted import Columns, columns_for
from trainers.user_code.overlap.cooperative import Cooperative

_NOT_TOOLS = ("reset", "get_reward")
# The audit events of code that takes hold of something which its end does not give back.
_ACQUIRING = frozenset(
    {
        *("socket.connect", "socket.bind", "tempfile.mkdtemp", "tempfile.mkstemp"),
        *("subprocess.Popen", "os.fork", "os.posix_spawn", "os.system"),
        *("_thread.start_new_thread", "_thread.start_joinable_thread"),
    }
)

# The environment whose code is being watched, and the events that count.
_watched: contextvars.ContextVar[tuple["Environment", frozenset[str]]] = contextvars.ContextVar("watched")


class Environment:
    """A factory and its instances.

    A new instance for each episode keeps episodes apart, whatever `reset` forgets. But TRL reuses its instances, so
    classes written for it never close a server or a session, and may load much. Those are reused here too.
    """

    def __init__(self, factory: Callable[[], Any]) -> None:
        self._factory = factory
        self._is_reused = False
        _install_audit_hook()
        try:
            with self._watching(_ACQUIRING | {"open"}):
                self.example = factory()
        except Exception as error:  # The user's code can raise anything.
            raise ConfigError(
                f"rollout.environment: `{name_of(factory)}()` fails ({brief(error)}). It must be a class that takes no "
                "arguments, or a function f(turns, **columns)."
            ) from error
        cls = type(self.example)
        if not callable(getattr(self.example, "reset", None)):
            raise ConfigError(f"rollout.environment: `{cls.__name__}` has no method `reset(self, **row)`. Add one.")
        names = [name for name, _ in inspect.getmembers(cls, inspect.isfunction)]
        self.tools = {name: getattr(self.example, name) for name in names if name[0] != "_" and name not in _NOT_TOOLS}
        self.calls = Cooperative(cls.__name__, cls if factory is cls else [factory, cls])
        self._spare = [self.example]

    async def take(self) -> Any:
        if self._is_reused and self._spare:
            return self._spare.pop()
        return await self.calls.run(self._factory)

    async def reset(self, instance: Any, columns: Columns) -> Any:
        with self._watching(_ACQUIRING):
            return await self.calls.run(functools.partial(instance.reset, **columns_for(instance.reset, columns)))

    def give_back(self, instance: Any) -> None:
        if self._is_reused:
            self._spare.append(instance)

    @contextlib.contextmanager
    def _watching(self, events: frozenset[str]) -> Iterator[None]:
        token = _watched.set((self, events))
        try:
            yield
        finally:
            _watched.reset(token)


class LostInstance:
    """Stands for an instance that has gone with an earlier process. Only a reward that reads it fails."""

    def __getattr__(self, name: str) -> Any:
        raise LookupError("another episode's call has ended the process that held this environment")


@functools.cache
def _install_audit_hook() -> None:
    def audit(event: str, _: Any) -> None:
        environment, events = _watched.get((None, ()))
        if environment and event in events:
            environment._is_reused = True

    sys.addaudithook(audit)
