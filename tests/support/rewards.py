"""Reward functions for tests. Rows have a column `n`, their number."""

import json
import os
import socket
import time
from pathlib import Path

import psutil


def digits(completions, **_):
    """Easy to learn, and rarely equal within a group."""
    return [sum(c.isdigit() for c in text) / max(len(text), 1) for text in completions]


def digits_of_chats(completions, **_):
    return digits([messages[-1]["content"] for messages in completions])


def many_digits(completions, **_):
    """Right or wrong, so that there is an accuracy."""
    return [float(share > 0.3) for share in digits(completions)]


def some_constant(completions, n, **_):
    return digits(completions) if n[0] % 3 == 0 else [0.5] * len(completions)


def constant(completions, **_):
    return [1.0] * len(completions)


def broken(**_):
    raise KeyError("no such thing")


def flaky(completions, n, **_):
    if n[0] == 0:
        raise ValueError("bad row")
    if n[0] == 1:
        time.sleep(600)
    if n[0] == 2:
        os._exit(1)
    scores = digits(completions)
    return [float("nan"), None, *scores[2:]] if n[0] == 3 else scores


def fussy(solution_str):
    """It fails on some responses, and scores below 0 at times."""
    if len(solution_str) % 5 == 0:
        raise ValueError("malformed")
    return {"score": digits([solution_str])[0] - 0.2, "acc": len(solution_str) % 2}


def witness(completions, **_):
    """Leaves what its rank can see in the folder WITNESS."""
    seen = {
        "env": dict(os.environ),
        "host": socket.gethostname(),
        "cwd": str(Path.cwd()),
        "cores": sorted(os.sched_getaffinity(0)),
        "time": time.time(),
        "commands": [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])],
    }
    (Path(os.environ["WITNESS"]) / f"{seen['host']}-{os.getpid()}.json").write_text(json.dumps(seen))
    return digits(completions)
