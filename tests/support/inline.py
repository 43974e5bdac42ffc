"""The command in this process, for tests in which no worker starts."""

import json
import sys

from launchers.base import Launcher
from trainers import cli
from trainers.config.errors import RunError
from trainers.config.reward_mix import parts_of

PRETEND = "launcher._target_=tests.support.inline:Pretend"


def command(monkeypatch, capsys, *words):
    """Return what it printed. An error that would end it is its last line."""
    monkeypatch.setattr(sys, "argv", ["trainers"])
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    last = ""
    try:
        cli.run([str(word) for word in words])
    except RunError as error:
        last = f"error: {error}\n"
    except SystemExit as end:
        assert not end.code
    printed = capsys.readouterr()
    return printed.out + printed.err + last


class Pretend(Launcher):
    """Trains nothing. The seed is the loss, and a heavier format costs right answers while it raises the sum."""

    def preview(self):
        return {}

    def run(self):
        config = self.job.config
        if config.seed == 13:
            raise RunError("The run has diverged.")
        loss = None if config.seed == 7 else config.seed  # as summary.json has NaN
        metrics = {"eval/loss": loss, "eval/perplexity": loss, "eval/reward": config.seed, "eval/own": config.seed}
        if part := parts_of(config.reward).get("format"):
            right = 1 / (1 + part.weight)
            metrics |= {"eval/parts/math": right, "eval/parts/format": 1, "eval/reward": right + part.weight}
        config.folder.mkdir(parents=True, exist_ok=True)
        (config.folder / "metrics.jsonl").write_text(json.dumps({"step": 1, **metrics}) + "\n")
        summary = {"status": "finished", "steps": 1, "metrics": metrics, "versions": {}}
        (config.folder / "summary.json").write_text(json.dumps(summary))
        return summary
