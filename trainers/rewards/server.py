"""The reward process. It answers each message from its rank with one of its own."""

import contextlib
import math
import signal
import sys
import sysconfig
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from trainers.config.errors import ConfigError, brief
from trainers.config.schema import Config
from trainers.config.signals import die_with_parent
from trainers.rewards.base import NOT_APPLICABLE, Attempts, Reward, Score
from trainers.rewards.math import MathReward
from trainers.rewards.openrlhf import HttpReward
from trainers.rewards.python import PythonReward

REWARDS: dict[str, Callable[[Config], Reward]] = {"math": MathReward, "python": PythonReward, "http": HttpReward}


def serve(rank: Connection) -> None:
    config, rows = rank.recv()
    try:
        reward = REWARDS[config.reward.name](config)
        reward.check(rows)
    except ConfigError as error:
        rank.send(str(error))
        return
    del rows
    rank.send(None)
    while True:
        rank.send(_score(reward, rank.recv()))


def _score(reward: Reward, attempts: Attempts) -> list[float | str]:
    count = len(attempts.texts)
    try:
        result = reward(attempts)
    except Exception as error:  # the user's code can raise anything
        traceback.print_exc()
        return [_raised(error)] * count
    with contextlib.suppress(TypeError):
        if len(result) == count and not isinstance(result, dict):
            return [_number(value) for value in result]
    return [f"returned {result!r:.60} and not a list of {count} numbers"] * count


def _number(value: Any) -> float | str:
    if isinstance(value, Exception):
        return _raised(value)
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(value):
            return value if isinstance(value, Score) else float(value)
    return NOT_APPLICABLE if value is None else f"returned {value!r:.60}"


def _raised(error: Exception) -> str:
    """With the place in the user's function, if it was there."""
    ours = str(Path(__file__).parent)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith((ours, sysconfig.get_path("stdlib")))]
    return f"raised {brief(error)}" + (f" (at {Path(own[0].filename).name}:{own[0].lineno})" if own else "")


if __name__ == "__main__":
    die_with_parent()
    signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm signals every process, and the rank has yet to save
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
