"""Errors that reach the user as one message, without a traceback."""


class RunError(Exception):
    """The run cannot go on. The message says why, and what to do."""

    exit_status = 1


class ConfigError(RunError):
    """A mistake in the config or data. The message names the key, file or row, and the fix."""

    exit_status = 2


class CannotLearn(RunError):
    """Raised on all ranks at once, before a step has changed anything. The run is saved and stopped."""


class Diverged(RunError):
    """The weights no longer give finite numbers, so they are not saved."""


class Crash(RunError):
    """A process or a node has failed, through no fault of the config. Starting again may help."""


def brief(error: BaseException) -> str:
    """Return the first line of a library's error, to quote in a message of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
