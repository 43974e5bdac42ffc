"""The messages between a rank and the process that runs a user's code."""

import contextlib
import enum
import math
import re
import sysconfig
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainers.config.errors import brief
from trainers.config.secrets.scrubbing import scrub

# The errors of HTTP clients share no base class, so they are recognized by their status, name or text.
_TRANSIENT_NAME = re.compile(r"Connect|Timeout(?!Expired)|RateLimit|URLError|RemoteProtocol|ReadError")
_TRANSIENT_TEXT = re.compile(r"\b(429|50[234])\b|rate.?limit|too many requests", re.IGNORECASE)


class Overlap(enum.Enum):
    """How several calls can be in flight at once."""

    NEVER = enum.auto()
    TASKS = enum.auto()  # In an event loop.
    THREADS = enum.auto()
    INTERLEAVED = enum.auto()  # One call runs while the others wait, for as long as that is seen to be safe.
    HOSTED = enum.auto()  # The handler has async methods, which a `Host` calls by `Order`s.


@dataclass(frozen=True)
class Traits:
    """What a rank must know of code that it never imports."""

    overlap: Overlap = Overlap.NEVER
    takes_one_response: bool = False  # A reward in verl's form is called for each response.


class Handler:
    """Answers requests in the process. Its constructor raises ConfigError for what could never work."""

    traits = Traits()
    function: Callable[..., Any]  # The user's, whose state is watched under Overlap.INTERLEAVED.

    def __call__(self, request: Any) -> Any:
        """Return the answer, or an awaitable of it."""
        raise NotImplementedError

    def count_responses(self, request: Any) -> int:
        """Return how many of the model's responses the request is about."""
        return 1


@dataclass(frozen=True)
class Outcome:
    """The answer to one call, or why there is none."""

    value: Any = None
    failure: str | None = None  # It completes a sentence such as "The reward ...".
    is_transient: bool = False  # A server refused the call, or the connection was lost.
    retry_after: float = 0.0  # The seconds that the server asked for.
    # These two are known of interleaved calls, whose function may have made a score of what only the overlap caused.
    met_error: bool = False
    met_busy_server: bool = False
    # These two are known of hosted calls.
    has_timed_out: bool = False
    has_ended_process: bool = False

    @classmethod
    def of_error(cls, error: BaseException) -> "Outcome":
        """Describe an error of the user's code, and tell whether another try could succeed."""
        response = getattr(error, "response", None)
        if response is None:
            response = error  # urllib's errors are responses themselves.
        return cls(
            failure=f"raised {scrub(brief(error))}{_location(error)}",
            is_transient=_is_transient(error, response),
            retry_after=_retry_after(response),
        )


@dataclass(frozen=True)
class OverlapNotice:
    """What the process has found out about a function whose calls it may interleave."""

    obstacle: str | None  # Why the calls must take turns, after "It ...". With None, the process asks for more.
    needs_restart: bool = False  # The calls in flight may have disturbed each other, and must be made again.


@dataclass(frozen=True)
class Order:
    """A call of one of a hosted handler's methods."""

    method: str
    arguments: tuple[Any, ...] = ()
    timeout: float = 0.0  # With 0, it may take any time.
    timeout_key: str = ""  # The key that sets it, for messages.
    seed: tuple[int, ...] = ()  # For the global random generators, as this call sees them.
    is_repeatable: bool = True  # It is sent again if another call ends the process. Otherwise it fails as transient.

    def describe_timeout(self) -> str:
        return f"did not return within {self.timeout_key}={self.timeout:g}"


def is_transient_status(status: int) -> bool:
    """Return whether a request that got this HTTP status is worth making again."""
    return status in (408, 429) or status >= 500


def quoted(value: Any) -> str:
    """Return the start of what a user's code has returned, for a message."""
    return scrub(repr(value)[:1000])[:60]


def score_of(value: Any) -> float | None:
    """Return the reward that a user's code has given, and raise TypeError for what is no finite number."""
    if value is None:
        return None
    with contextlib.suppress(TypeError, ValueError, RuntimeError):  # A tensor of several raises the last.
        if math.isfinite(value):
            return float(value)
    raise TypeError(f"it returned {quoted(value)}, and not a number or None")


def _is_transient(error: BaseException, response: Any) -> bool:
    for name in ("status_code", "status"):
        status = getattr(response, name, None)
        if isinstance(status, int):
            return is_transient_status(status)
    if any(_TRANSIENT_NAME.search(kind.__name__) for kind in type(error).__mro__):
        return True
    if isinstance(error, ValueError | LookupError):
        return False  # These quote the model's response, which may hold any number.
    return bool(_TRANSIENT_TEXT.search(brief(error)))


def _retry_after(response: Any) -> float:
    headers = getattr(response, "headers", None) or {}
    seconds = str(headers.get("Retry-After", ""))
    return float(seconds) if seconds.isdecimal() else 0.0


def _location(error: BaseException) -> str:
    """Return where in the user's code the error was raised, if it was there."""
    other_folders = (f"{Path(__file__).parents[1]}/", sysconfig.get_path("stdlib"))
    for frame in traceback.extract_tb(error.__traceback__):
        if not frame.filename.startswith(other_folders):
            return f" (at {Path(frame.filename).name}:{frame.lineno})"
    return ""
