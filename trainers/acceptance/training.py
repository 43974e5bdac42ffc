"""The parts that go through the real command: `doctor`, a model that learns, engines that agree, and a resume."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from trainers.acceptance import toy
from trainers.acceptance.outcome import FAILED, PASSED, SKIPPED, Machine, Outcome, log_file
from trainers.config.errors import RunError
from trainers.run import run_files, signals

LEARNING_STEPS = 60
TARGET_REWARD = 0.75  # The held-out reward to reach. A model that ignores the prompt gets about 0.25 at best.

# The runs that are compared with each other.
STEPS = 4
SAVED_STEP = 2
COMPARED = (
    f"train.steps={STEPS}",
    f"checkpoint.every={SAVED_STEP}",
    "checkpoint.keep=2",
    "train.precision=fp32",
    "train.tf32=false",
    "optim=adamw",
    "optim.lr=1e-3",
    "optim.eps=1e-3",  # The update then follows the gradient's size, and not the sign of its rounding errors.
    "rollout.dump=true",
    "data.eval=null",
)
TOLERANCE = 1e-3  # Relative to the norm of what training has changed in the weights.


def doctor(machine: Machine) -> Outcome:
    """Pass if `doctor` finds no problem."""
    _command(machine, machine.folder, "doctor", *toy.REWARD)
    lines = [" ".join(line.split()) for line in log_file(machine.folder).read_text(errors="replace").splitlines()]
    shown = [line for line in lines if line.startswith(("devices ", "kernels ", "missing "))]
    return Outcome(PASSED, "; ".join(shown) + ".", {"report": lines})


def learn(machine: Machine) -> Outcome:
    """Pass if GRPO learns the toy task."""
    run = _train(machine, machine.folder / "run", f"train.steps={LEARNING_STEPS}", "optim.lr=1e-3", "engine=ddp")
    first, *_, last = _read_jsonl(run / "metrics.jsonl")
    before = first["eval/reward"]
    after = last["eval/reward"]
    summary = f"GRPO takes the held-out reward from {before:.2f} to {after:.2f}, where {TARGET_REWARD} is needed."
    return Outcome.passed_if(before < TARGET_REWARD <= after, summary, before=before, after=after)


def agree(machine: Machine, engine: str) -> Outcome:
    """Pass if the engine, on all ranks, trains as one rank with the portable kernels does."""
    if engine.startswith("zero") and not importlib.util.find_spec("deepspeed"):
        return Outcome(SKIPPED, "DeepSpeed is not installed.")
    portable = ("engine=ddp", "hw.devices=1", "hw.kernels=portable")
    reference = _train(machine, machine.folder.parent / "reference", *COMPARED, *portable)
    run = _train_on_all_ranks(machine, engine)
    ranks = "1 rank" if machine.ranks == 1 else f"{machine.ranks} ranks"
    return compare(run, reference, _toy_folder(machine), TOLERANCE, f"On {ranks}, against one with portable kernels")


def resume(machine: Machine) -> Outcome:
    """Take up a copy of a run that looks as if it had been killed just before its last checkpoint."""
    whole = _train_on_all_ranks(machine, "ddp")
    broken = machine.folder / "run"
    lost = [run_files.checkpoint_dir(whole, STEPS).name, "final", "summary.json", "logs"]
    shutil.copytree(whole, broken, ignore=shutil.ignore_patterns(*lost))
    _train(machine, broken, *COMPARED, "engine=ddp", f"hw.devices={machine.ranks}")
    # A step that was taken again would have other timings.
    if _read_jsonl(broken / "metrics.jsonl")[:SAVED_STEP] != _read_jsonl(whole / "metrics.jsonl")[:SAVED_STEP]:
        return Outcome(FAILED, f"The run began again, and did not resume after step {SAVED_STEP}.")
    tolerance = 0.0 if machine.config.hw.device == "cpu" else TOLERANCE  # An accelerator sums in no fixed order.
    return compare(broken, whole, _toy_folder(machine), tolerance, f"From step {SAVED_STEP}, against the unbroken run")


def compare(run: Path, reference: Path, start: Path, tolerance: float, label: str) -> Outcome:
    """Pass if two runs from the model in `start` have drawn the same samples, and changed the weights alike."""
    expected = _weights(reference / "final")
    change = np.linalg.norm(expected - _weights(start))
    if not change > 0:
        return Outcome(FAILED, f"The run in {reference} has trained nothing, so it is no reference.")
    gap = float(np.linalg.norm(_weights(run / "final") - expected) / change)
    has_same_samples = _responses(run) == _responses(reference)
    samples = "the same samples" if has_same_samples else "other samples"
    summary = f"{label}: {samples}, and the weights differ by {gap:.2g} of their change ({tolerance:g} is allowed)."
    return Outcome.passed_if(has_same_samples and gap <= tolerance, summary, gap=gap, same_samples=has_same_samples)


def _train_on_all_ranks(machine: Machine, engine: str) -> Path:
    folder = machine.folder.parent / f"engine-{engine}" / "run"
    return _train(machine, folder, *COMPARED, f"engine={engine}", f"hw.devices={machine.ranks}")


def _toy_folder(machine: Machine) -> Path:
    return machine.folder.parent / "toy"


def _train(machine: Machine, folder: Path, *overrides: str) -> Path:
    """Train on the toy task, unless an earlier part has finished this run. Return the run's folder."""
    if not (folder / "final").exists():
        _command(machine, folder, *toy.settings(_toy_folder(machine)), *overrides)
    return folder


def _command(machine: Machine, folder: Path, *overrides: str) -> None:
    """Run `python -m trainers` with its output in the part's log. Raise RunError with its message if it fails."""
    argv = [sys.executable, "-m", "trainers", *machine.arguments, *overrides, f"output_dir={folder}"]
    result = subprocess.run(
        argv, stderr=subprocess.PIPE, text=True, errors="replace", preexec_fn=signals.die_with_parent, check=False
    )
    print(result.stderr, file=sys.stderr, flush=True)
    if result.returncode:
        message = " ".join(result.stderr.rpartition("error: ")[2].split())
        raise RunError(message or f"The command ended with status {result.returncode}.")


def _read_jsonl(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _responses(run: Path) -> list[list[int]]:
    responses: list[list[int]] = []
    for path in sorted(run.glob("rollouts/*.jsonl")):
        responses.extend(sample["response_ids"] for sample in _read_jsonl(path))
    return responses


def _weights(folder: Path) -> np.ndarray:
    """Return all of a model's weights as one vector."""
    tensors = load_file(folder / "model.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])
