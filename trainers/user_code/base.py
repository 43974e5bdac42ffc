"""What a rank and the process that runs a user's code say to each other."""

import enum
import re
import sysconfig
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainers.config.errors import brief
from trainers.config.secrets.scrubbing import scrub

# The errors of HTTP clients share no base class, so they are known by their status or their names.
_TRANSIENT_NAME = re.compile(r"Connect|Timeout(?!Expired)|RateLimit|URLError|RemoteProtocol|ReadError")
_TRANSIENT_TEXT = re.compile(r"\b(429|50[234])\b|rate.?limit|too many requests", re.IGNORECASE)


class Overlap(enum.Enum):
    """How several calls can be in flight at once."""

    NEVER = enum.auto()
    TASKS = enum.auto()
    THREADS = enum.auto()


@dataclass(frozen=True)
class Traits:
    """What a rank must know of code that it never imports."""

    overlap: Overlap = Overlap.NEVER
    why_in_turn: str | None = None  # For a function that waits, and would be much faster if its calls overlapped.
    takes_one_response: bool = False  # A call of the reward does, as in verl's form.


class Handler:
    """Built and called in the process. Its constructor raises ConfigError for what could never work."""

    traits = Traits()

    def __call__(self, request: Any) -> Any:
        """Return the answer, or an awaitable of it."""
        raise NotImplementedError


@dataclass(frozen=True)
class Outcome:
    """The answer to one call, or why there is none."""

    value: Any = None
    failure: str | None = None  # It completes a sentence such as "The reward ...".
    is_transient: bool = False  # A server refused it, or the connection was lost.
    pause: float = 0.0  # The seconds that the server asked for.

    @classmethod
    def of_error(cls, error: Exception) -> "Outcome":
        response = getattr(error, "response", None)
        holder = error if response is None else response
        asked = str((getattr(holder, "headers", None) or {}).get("Retry-After", ""))
        pause = float(asked) if asked.isdecimal() else 0.0
        return cls(None, f"raised {scrub(brief(error))}{_place(error)}", _is_transient(error, holder), pause)


def quoted(value: Any) -> str:
    """Return the start of what a user's code has returned, for a message."""
    return scrub(repr(value)[:1000])[:60]


def _is_transient(error: Exception, response: Any) -> bool:
    for name in ("status_code", "status"):
        status = getattr(response, name, None)
        if isinstance(status, int):
            return status in (408, 429) or status >= 500
    if any(_TRANSIENT_NAME.search(kind.__name__) for kind in type(error).__mro__):
        return True
    # A ValueError or a KeyError quotes the model's response, which may hold any number.
    return not isinstance(error, ValueError | LookupError) and bool(_TRANSIENT_TEXT.search(brief(error)))


def _place(error: Exception) -> str:
    """Return where in the user's code it was raised, if it was there."""
    not_theirs = (f"{Path(__file__).parents[1]}/", sysconfig.get_path("stdlib"))
    for frame in traceback.extract_tb(error.__traceback__):
        if not frame.filename.startswith(not_theirs):
            return f" (at {Path(frame.filename).name}:{frame.lineno})"
    return ""
