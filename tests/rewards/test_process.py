"""Users' functions, in the real reward process."""

import contextlib
import textwrap

import psutil
import pytest

from trainers.config.errors import ConfigError, RunError
from trainers.config.schema import Config, RewardConfig
from trainers.data.sources import Row
from trainers.rewards.base import Attempts
from trainers.rewards.process import RewardProcess

COLUMNS = {"answer": "7", "level": 2}
CHAT = [{"role": "user", "content": "q"}]


def open_reward(tmp_path, source, timeout=20):
    (tmp_path / "mine.py").write_text(textwrap.dedent(source))
    config = Config(reward=RewardConfig("python", f"{tmp_path / 'mine.py'}:f", timeout_seconds=timeout))
    return contextlib.closing(RewardProcess(config, [Row(COLUMNS, "row 1")]))


def score(reward, prompt="q"):
    return reward.score(Attempts(prompt, ["a", "bb"], [[1], [2, 2]], COLUMNS))


def test_a_function_gets_the_arguments_that_trl_gives(tmp_path):
    source = """
        def f(prompts, completions, completion_ids, **columns):
            assert columns.pop("trainer_state").global_step == 0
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
        ("['1', None]", ["returned '1'", "returned None"]),
        ("1.0", ["returned 1.0 and not a list of 2 numbers"] * 2),
        ("[1]", ["returned [1] and not a list of 2 numbers"] * 2),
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
        with pytest.raises(RunError, match="any of its first calls"):
            score(reward)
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
