"""A user's own policy losses, advantages and callbacks."""

import json
import os

import torch


def own(key, name):
    return f"{key}={__file__}:{name}"


def callbacks(*names):
    return f"callbacks=[{','.join(f'{__file__}:{name}' for name in names)}]"


def pulled(log_probs, old_log_probs, advantages, *, clip_high, pull=0.0):
    """It has a loss also where the advantage is zero."""
    ratio = (log_probs - old_log_probs).exp()
    return -advantages * ratio.clamp(max=1 + clip_high) + pull * log_probs, {"likelihood": log_probs}


def median(rewards, scale=1.0):
    assert rewards.isfinite().all()
    return scale * (rewards - rewards.quantile(0.5))


def averaged(log_probs, old_log_probs, advantages):
    return (-advantages * log_probs).mean()


def whitened(log_probs, old_log_probs, advantages):
    return -(advantages - advantages.mean()) * log_probs


def detached(log_probs, old_log_probs, advantages):
    return -advantages * old_log_probs


def with_entropy(log_probs, old_log_probs, advantages):
    return -advantages * log_probs, {"entropy": -log_probs}


def standardized(rewards):
    return (rewards - rewards.mean()) / rewards.std()


def listed(rewards):
    return rewards.tolist()


class Diary:
    """Notes each event in the run's folder."""

    def note(self, run, event, **details):
        with (run.output_dir / "events.jsonl").open("a") as file:
            print(json.dumps({"event": event, "step": run.step, "rank": os.environ.get("RANK"), **details}), file=file)

    def on_start(self, run):
        self.note(run, "start")

    def on_step(self, run, metrics):
        self.note(run, "step", metrics=dict(metrics))
        metrics.clear()  # The run's own must not change.
        torch.rand(1)

    def on_evaluate(self, run, metrics):
        self.note(run, "evaluate", metrics=metrics)

    def on_save(self, run, path):
        self.note(run, "save", is_whole=(path / "state.json").exists(), name=path.name)

    def on_end(self, run):
        self.note(run, "end", is_exported=(run.output_dir / "final").exists())


class StopAtTwo:
    def on_step(self, run, metrics):
        if metrics["step"] == 2:
            run.stop()


class StopAtOnce:
    def on_start(self, run):
        run.stop()


class FailAtTwo:
    def on_step(self, run, metrics):
        assert run.step != 2, "in my callback"


class LowersTheRate:
    def on_step(self, run, metrics):
        run.config.optim.lr /= 2


class FromTransformers:
    def on_step_end(self, args, state, control):
        pass


class WithoutMetrics:
    def on_step(self, run):
        pass


class WithArguments(StopAtTwo):
    def __init__(self, patience):
        pass
