"""Parts that fail on the second rank only. Each is chosen by its `_target_`."""

import contextlib
import os
import signal
import time
from pathlib import Path
from unittest import mock

import torch

from trainers.algorithms.policy_gradient import PolicyGradient
from trainers.algorithms.supervised import Supervised
from trainers.checkpoint import atomic
from trainers.rollout.builtin import BuiltinSampler
from trainers.rollout.decoding.runner import ModelRunner


def target(group, name):
    return f"{group}._target_={__name__}.{name}"


def is_second():
    return os.environ.get("RANK") == "1"


def allocate_too_much():
    torch.empty(2**60, dtype=torch.uint8)


def limit_memory(model, tokens, only_in_backward):
    """A pass over more tokens than that fails. In the backward pass it does so halfway, with some gradients made."""

    def check(_, arguments, output):
        if is_second() and arguments[0].shape[1] > tokens and not torch.is_inference_mode_enabled():
            if not only_in_backward:
                allocate_too_much()
            elif output.requires_grad:
                output.register_hook(lambda _: allocate_too_much())

    model.layers()[0].register_forward_hook(check)
    return model


class Tight(PolicyGradient):
    """Each sequence fits, and a pack of several does not."""

    tokens = 32

    def role(self, trainable):
        role = super().role(trainable)
        return type(role)(lambda: limit_memory(role.build(), self.tokens, trainable), trainable)


class TooTight(Tight):
    """In the second step, nothing fits."""

    def batches(self, engine, step):
        for parallel_model in engine.models.values():
            parallel_model.model.layers()[0]._forward_hooks.clear()
            limit_memory(
                parallel_model.model, 0 if step == 2 else 999, only_in_backward=parallel_model is engine.models["actor"]
            )
        return super().batches(engine, step)


class Poisoned(Supervised):
    """In the second step, the gradient is NaN."""

    def loss(self, scores, pack):
        loss, metrics = super().loss(scores, pack)
        if is_second() and self.state()["cursor"] == 2 * self.context.config.train.batch_size:
            loss.register_hook(lambda gradient: gradient * torch.nan)
        return loss, metrics


class Omitting(Supervised):
    """What skipping the second step's update must come to."""

    def batches(self, engine, step):
        return (update for update in super().batches(engine, step) if step != 2)


class SignalledLate(Supervised):
    """The first rank is asked to stop in its second step, and the second only when both have saved."""

    def batches(self, engine, step):
        self.context.peers.coordinator._exchange_stop = lambda: False  # as when the save is over before the next beat
        if step == 2 and not is_second():
            os.kill(os.getpid(), signal.SIGTERM)
        return super().batches(engine, step)

    def close(self):
        if is_second():
            os.kill(os.getpid(), signal.SIGTERM)


class SlowToStop(Supervised):
    """Once it is asked to stop, it needs a few seconds, in which nothing may kill it."""

    def loss(self, scores, pack):
        time.sleep(0.2)
        if self.context.peers.coordinator.is_asked_to_stop:
            time.sleep(3)
        return super().loss(scores, pack)


class OnAHangingDisk(Supervised):
    """Where DISK_HANGS is set, no save ever ends."""

    def batches(self, engine, step):
        if os.environ.get("DISK_HANGS"):
            atomic._flush = lambda _: time.sleep(600)
        return super().batches(engine, step)


class Stuck(Supervised):
    def loss(self, scores, pack):
        print("stuck", flush=True)
        time.sleep(600)


class Hanging(Supervised):
    def loss(self, scores, pack):
        while is_second():
            time.sleep(0.1)  # waiting for a lock that nobody will release
        return super().loss(scores, pack)


class TightSampler(BuiltinSampler):
    @contextlib.contextmanager
    def serve(self, model, on_progress):
        decode = ModelRunner._decode

        def tight(runner, batch):
            if is_second() and len(batch.sequences) > 2:
                allocate_too_much()
            return decode(runner, batch)

        with mock.patch.object(ModelRunner, "_decode", tight), super().serve(model, on_progress) as generate:
            yield generate


class Eventful(BuiltinSampler):
    """Does something in the third rollout, once for each folder EVENTS. Each event leaves a file there."""

    rollouts = 0

    def serve(self, model, on_progress):
        self.rollouts += 1
        marker = Path(os.environ["EVENTS"]) / "happened"
        if self.rollouts == 3 and is_second() and not marker.exists():
            marker.touch()
            return self.event(model, on_progress)
        return super().serve(model, on_progress)


class Killed(Eventful):
    def event(self, model, on_progress):
        while any(Path(os.environ["EVENTS"]).glob("*/checkpoints/.*.partial")):  # The last step's save is to count.
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)


class Endless(Eventful):
    """A rollout that makes progress, and never ends."""

    def event(self, model, on_progress):
        def generate(*_):
            while True:
                time.sleep(0.05)
                on_progress()

        return contextlib.nullcontext(generate)


def wait_for_event(folder, process):
    deadline = time.monotonic() + 180
    while not (folder / "happened").exists():
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()
        time.sleep(0.05)
