"""A small, fast LLM trainer. Run it as `python -m trainers --help`, or call `trainers.train`."""

from typing import TYPE_CHECKING, Any

from trainers.config.errors import ConfigError, RunError

if TYPE_CHECKING:
    from trainers.api import Result, train

__all__ = ["ConfigError", "Result", "RunError", "train"]


def __getattr__(name: str) -> Any:
    """Import the Python interface when it is first used, since every worker and `--help` import this package."""
    if name in ("Result", "train"):
        from trainers import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
