"""Tools and environments that a script passes to trainers.train."""

import pytest

import trainers
from tests.support import runs, warm


@pytest.mark.launch
def test_tools_environments_and_rewards_share_what_they_share_in_the_script(calling, tmp_path, monkeypatch):
    added = []

    def add(a: int, b: int) -> int:
        """Add.

        Args:
            a: One.
            b: Two.
        """
        added.append(a + b)
        return a + b

    class Witness:
        def reset(self, **row):
            return "Go."

        def other(self) -> int:
            """Count."""
            return len(added)

    def reward(environments, **_):
        return [environment.other() + index for index, environment in enumerate(environments)]

    for name, value in warm.environment(runs.ROOT).items():
        monkeypatch.setenv(name, value)
    words = [word for word in calling if not word.startswith(("data=", "data.train"))]
    rows = [{"environment": "witness"}] * 3
    result = trainers.train(
        *words, "hw=cpu", data=rows, tools=[add], environment={"witness": Witness}, reward=reward, output_dir=tmp_path
    )
    assert result.metrics[0]["reward/min"] > 0 < result.metrics[0]["tools/use"]
