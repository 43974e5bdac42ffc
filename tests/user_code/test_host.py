"""The process in which tools run: what overlaps, what takes turns, and what becomes of a call that hangs."""

import contextlib
import functools
import logging

import psutil
import pytest

from trainers.config.schema import RolloutConfig
from trainers.rollout.agents.hosted.loading import load_handler
from trainers.user_code import host as host_module
from trainers.user_code.base import Order
from trainers.user_code.host import Host

BODIES = {
    "sleeps": "start = time.monotonic(); time.sleep(0.1); return [start, time.monotonic()]",
    "counts": "global count; before = count; time.sleep(0.02); count = before + 1; return count",
    "captures": """
    with contextlib.redirect_stdout(io.StringIO()) as output:
        print(x, end=""); time.sleep(0.3); print(x, end="")
    return output.getvalue()""",
    "alarmed": "signal.signal(signal.SIGALRM, print); signal.alarm(9); signal.alarm(0); return x",
    "queries": "time.sleep(0.01); return database.execute('select ?', [x]).fetchone()[0]",
    "loops": "return asyncio.run(asyncio.sleep(0.01, x))",
    "draws": "first = random.random(); time.sleep(0.01); return [first, random.random()]",
    "pools": "return asyncio.to_thread(barrier.wait, 20)",
    "gathers": "return draw_twice()",
    "spawns": "subprocess.run(f'sleep 600 & echo $! > {x}; wait', shell=True)",
    "runs": "return eval(CODE[x])",
}
HANGS = ["time.sleep(600)", "9**9**9", "sum(1 for _ in itertools.count())", "asyncio.sleep(600)", "re.match(*SLOW)"]
CODE = [*HANGS, "exit()", "os._exit(1)", "sum(itertools.count())", "7"]
HEADER = f"""
import asyncio, contextlib, io, itertools, os, random, re, signal, sqlite3, subprocess, threading, time
barrier = threading.Barrier(64)
async def draw():
    return random.random()
async def draw_twice():
    return await asyncio.gather(draw(), draw())
count = 0
database = sqlite3.connect(":memory:")
SLOW = "(a+)+b", "a" * 99
CODE = {CODE}
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    path = tmp_path_factory.mktemp("tools") / "tools.py"
    docstring = '    """Do it.\n\n    Args:\n        x: Any.\n    """'
    functions = [f"def {name}(x: int):\n{docstring}\n    {body}\n" for name, body in BODIES.items()]
    path.write_text(HEADER + "\n".join(functions))
    config = RolloutConfig(tools=[f"{path}:{name}" for name in BODIES])
    with contextlib.closing(Host("rollout.tools", functools.partial(load_handler, config), 60)) as opened:
        opened.submit(Order("describe")).result()
        yield opened


def call_all(host, tool, arguments, timeout=30.0):
    orders = [Order("call", (None, tool, {"x": x}, 999), timeout, "timeout", seed=(x,)) for x in arguments]
    outcomes = [future.result() for future in [host.submit(order) for order in orders]]
    return [outcome.failure or outcome.value.failure or outcome.value.text for outcome in outcomes]


def test_sync_calls_overlap_while_they_wait(host):
    first, *others = map(eval, call_all(host, "sleeps", range(9)))
    assert first[1] <= max(start for start, _ in others) < min(end for _, end in others)


def test_calls_that_share_state_or_need_the_main_thread_give_what_they_would_one_at_a_time(host, caplog):
    caplog.set_level(logging.INFO)
    assert call_all(host, "counts", range(6)) == list("123456")
    assert call_all(host, "captures", range(5)) == ["00", "11", "22", "33", "44"]
    for tool in ("alarmed", "queries", "loops"):
        assert call_all(host, tool, range(4)) == list("0123")
    assert "The calls of `captures` take turns, since it redirects a standard stream" in caplog.text


def test_a_calls_random_numbers_are_its_own(host):
    for tool in ("draws", "gathers"):
        together = call_all(host, tool, range(5))
        assert together == [call_all(host, tool, [x])[0] for x in range(5)] and len(set(together)) == 5


def test_no_call_waits_for_a_thread(host):
    assert sorted(map(int, call_all(host, "pools", range(64)))) == list(range(64))


def test_a_call_that_times_out_leaves_no_process(host, tmp_path):
    order = Order("call", (None, "spawns", {"x": str(tmp_path / "pid")}, 99), 0.5)
    assert host.submit(order).result().has_timed_out
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE


def test_a_hang_is_interrupted_and_its_time_counts_against_no_other_call(host):
    process = host._process
    *hung, left, answer = call_all(host, "runs", [*range(len(HANGS) + 1), -1 % len(CODE)], timeout=0.3)
    assert hung == ["did not return within timeout=0.3"] * len(HANGS)
    assert left.startswith("raised SystemExit") and answer == "7" and host._process is process


def test_a_call_that_ends_or_blocks_the_process_fails_alone(host, monkeypatch):
    monkeypatch.setattr(host_module, "GRACE_SECONDS", 0.5)
    results = call_all(host, "runs", [8, 6, 8, 7, 8], timeout=0.5)
    assert results == ["7", "ended its process", "7", "did not return within timeout=0.5", "7"]
