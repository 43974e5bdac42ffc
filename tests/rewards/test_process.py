"""Users' functions, in the real reward process."""

import contextlib
import os
import textwrap

import psutil
import pytest

from tests.support.grading import outcomes, reward_input
from trainers.config.errors import ConfigError
from trainers.config.schema import Config, DataConfig, RewardConfig
from trainers.rewards.process import RewardProcess
from trainers.rewards.scorers import Mix
from trainers.user_code import caller

COLUMNS = {"answer": "7", "level": 2}
CHAT = [{"role": "user", "content": "q"}]


def open_reward(tmp_path, source, timeout=20, answer_key="answer", **keys):
    (tmp_path / "mine.py").write_text(textwrap.dedent(source))
    reward = RewardConfig("python", f"{tmp_path / 'mine.py'}:f", timeout_seconds=timeout, **keys)
    config = Config(reward=reward, data=DataConfig(answer_key=answer_key))
    return contextlib.closing(RewardProcess(config, [("row 1", COLUMNS)]))


def score(reward, prompt="q"):
    return outcomes(reward.submit(reward_input(["a", "bb"], COLUMNS, prompt)))


def score_levels(reward, levels):
    """All prompts are handed over before any is waited for, as in a step."""
    pending = [reward.submit(reward_input(["a", "bb"], {"level": level})) for level in levels]
    return [outcomes(one) for one in pending]


def test_a_function_gets_the_arguments_that_trl_gives(tmp_path):
    source = """
        def f(prompts, completions, completion_ids, **columns):
            assert columns.pop("trainer_state").global_step == 0
            assert callable(columns.pop("log_metric")) and callable(columns.pop("log_extra"))
            assert completion_ids == [[1], [2, 2]] and columns == {"answer": ["7", "7"], "level": [2, 2]}
            if prompts == ["q", "q"]:
                return [len(text) for text in completions]
            return [10 * len(messages[0]["content"]) for messages in completions]
    """
    with open_reward(tmp_path, source) as reward:
        assert (score(reward), score(reward, CHAT)) == ([1, 2], [10, 20])


def test_an_async_function_that_names_only_what_it_needs(tmp_path):
    with open_reward(tmp_path, "async def f(level): return level") as reward:
        assert score(reward) == [2, 2]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("[1, float('inf')]", [1, "returned inf"]),
        ("['1', None]", ["returned '1'", None]),
        ("1.0", ["returned 1.0 and not a list of 2 numbers"] * 2),
        ("[1]", ["returned [1] and not a list of 2 numbers"] * 2),
        ("{3, 4}", ["returned {3, 4} and not a list of 2 numbers"] * 2),
        ("b'ab'", ["returned b'ab' and not a list of 2 numbers"] * 2),
        ("[1, 'http://judge/?sig=hush x']", [1, "returned 'http://judge/?sig=<hidden> x'"]),
        ("1 / 0", ["raised ZeroDivisionError: division by zero (at mine.py:1)"] * 2),
    ],
)
def test_what_is_no_score_is_a_failure_with_its_cause(result, expected, tmp_path):
    with open_reward(tmp_path, f"def f(**_): return {result}") as reward:
        assert score(reward) == expected


def test_a_function_that_never_returns_is_killed_and_then_given_up_on(tmp_path):
    before = psutil.Process().children()
    with open_reward(tmp_path, "def f(**_):\n  while True: pass", timeout=0.2) as reward:
        assert score(reward) == score(reward) == ["did not return within reward.timeout_seconds=0.2"] * 2
        score(reward)
        assert all("on 3 prompts in a row, and is given up on" in failure for failure in score(reward))
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def g(): pass", r"no class or function `f`. It has \['g'\]"),
        ("import not_installed", "ModuleNotFoundError"),
        ("raise SystemExit", "ends the process"),
        ("def f(completions, solution): pass", "needs `solution`"),
    ],
)
def test_a_function_that_could_never_work_is_refused_at_once(source, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        open_reward(tmp_path, source)


def test_a_function_cannot_read_two_answers_under_one_name(tmp_path):
    with pytest.raises(ConfigError, match="a column `answer` too"):
        open_reward(tmp_path, "def f(level, **columns): return columns['answer']", answer_key="level")
    with open_reward(tmp_path, "def f(answer, **columns): return answer", answer_key="level") as reward:
        assert score(reward) == [2, 2]


def test_async_calls_are_in_flight_together_up_to_the_limit(tmp_path):
    source = """
        import asyncio, signal
        barrier, in_flight = asyncio.Barrier(6), set()

        async def f(solution_str):
            signal.signal(signal.SIGALRM, signal.SIG_IGN)  # As math-verify does, which only the main thread may.
            in_flight.add(asyncio.current_task())
            await barrier.wait()
            count = len(in_flight)
            await barrier.wait()
            in_flight.remove(asyncio.current_task())
            return count
    """
    with open_reward(tmp_path, source, concurrency=6) as reward:
        assert score_levels(reward, range(6)) == [[6, 6]] * 6


def test_the_parts_of_a_mix_are_in_flight_together(tmp_path):
    """Opening a named pipe waits for its other end."""
    source = "def f(level):\n  open({!r}, {!r}).close()\n  return level"
    os.mkfifo(tmp_path / "pipe")
    with (
        open_reward(tmp_path, source.format(str(tmp_path / "pipe"), "r")) as reader,
        open_reward(tmp_path, source.format(str(tmp_path / "pipe"), "w") + "  # The other end.") as writer,
    ):
        assert score(Mix({"reader": (1, reader), "writer": (10, writer)})) == [22, 22]


def test_a_sync_function_that_may_keep_state_takes_turns_in_the_main_thread(tmp_path, caplog):
    (tmp_path / "neighbour.py").write_text("calls = 0")
    source = """
        import neighbour, signal, time

        def f(level):
            before = neighbour.calls
            time.sleep(0.03)
            neighbour.calls = before + 1
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            return [before, level[0]]
    """
    with caplog.at_level("INFO"), open_reward(tmp_path, source) as reward:
        assert score_levels(reward, range(8)) == [[level, level] for level in range(8)]
    assert "take turns, since it changes a variable" in caplog.text


def test_a_sync_function_overlaps_behind_an_async_one(tmp_path):
    source = """
        import asyncio, functools, threading
        barrier = threading.Barrier(40)

        def judge(level):
            barrier.wait()
            return level

        @functools.wraps(judge)
        async def f(**arguments):
            return await asyncio.to_thread(judge, **arguments)
    """
    with open_reward(tmp_path, source) as reward:
        assert score_levels(reward, range(40)) == [[level, level] for level in range(40)]


@pytest.mark.parametrize(
    ("trouble", "failure"),
    [("os._exit(1)", "ended its process"), ("time.sleep(600)", "did not return within reward.timeout_seconds=1")],
)
def test_a_call_that_takes_the_process_down_costs_no_other_its_score(trouble, failure, tmp_path):
    source = f"""
        import asyncio, os, time

        async def f(level):
            await asyncio.sleep(0.02)
            if level[0] == 0:
                {trouble}
            return level
    """
    with open_reward(tmp_path, source, timeout=1) as reward:
        assert score_levels(reward, range(3)) == [[failure] * 2, [1, 1], [2, 2]]


def test_a_judge_that_is_refused_is_asked_again_and_one_that_has_a_bug_is_not(tmp_path, monkeypatch):
    source = """
        import collections
        tries = collections.Counter()

        class Refused(Exception):
            status_code = 429

        async def f(level):
            tries[level[0]] += 1
            if level[0] == 0:
                raise ValueError(f"429 apples, at try {tries[0]}")
            if tries[level[0]] <= level[0]:
                raise Refused(f"at try {tries[level[0]]}")
            return [tries[level[0]]] * 2
    """
    monkeypatch.setattr(caller, "FIRST_PAUSE", 0.001)
    with open_reward(tmp_path, source, retries=2) as reward:
        bug, once, twice, always = (first for first, _ in score_levels(reward, range(4)))
    assert "apples, at try 1" in bug and (once, twice) == (2, 3) and "Refused: at try 3" in always
