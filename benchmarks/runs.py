"""Run a trainer or a sampler in processes of its own, and measure it."""

import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from benchmarks import library, pairs, rewards
from benchmarks.workloads import SAMPLES, Workload
from trainers.config.groups import option_values
from trainers.devices import get_device

PROFILE: dict[str, str] = option_values("hw", "cpu")["env"]
DEVICE = get_device(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
HARDWARE = ["hw=cpu"] if DEVICE.is_cpu else ["hw=auto", "hw.devices=1"]
FOLDER = "<folder>"  # in a command, stands for where it is to write

ALL_STEPS = slice(None)
AFTER_WARM_UP = slice(1, None)

Record = dict[str, Any]


class TrlSetting(NamedTuple):
    """How TRL runs."""

    precision: str  # fp32, autocast (bf16 over fp32 weights) or bf16 (the weights too)
    size: int  # of a micro-batch, or in SFT of a pack

    def __str__(self) -> str:
        return f"{self.precision}, {self.size}"


@dataclass(frozen=True)
class Run:
    """What a finished process has recorded."""

    steps: list[Record]  # their metrics
    rollouts: list[list[Record]]  # each step's samples, if it has dumped them
    peak_gib: float  # on a GPU, allocated there; else resident, summed over all its processes
    output: str

    @property
    def estimate_gib(self) -> float:
        """The estimate of memory in our plan."""
        return float(re.findall(r"about ([\d.]+) of", self.output)[0])


def total(runs: Sequence[Run], metric: str, steps: slice) -> float:
    return sum(row[metric] for run in runs for row in run.steps[steps])


def tokens_per_second(runs: Sequence[Run], steps: slice = AFTER_WARM_UP) -> float:
    return total(runs, "tokens", steps) / total(runs, "timing/all", steps)


def train(label: str, *overrides: str) -> Run:
    """Run this trainer's command."""
    return measure(label, [sys.executable, "-m", "trainers", *overrides, f"output_dir={FOLDER}"], {})


def run_ours(work: Workload, data: Path, *further: str) -> Run:
    """Run a workload with the hardware's profile as it is shipped. Nothing is tuned to it."""
    overrides = [
        f"model.path={work.model}",
        "data=file",
        f"data.train={data / work.file}",
        "data.shuffle=false",
        f"train.batch_size={work.rows}",
        f"train.steps={work.steps}",
        f"optim.lr={work.lr}",
        *further,
    ]
    if work.new_tokens:
        overrides += [
            "algo=dapo",
            "algo.dynamic_sampling=false",
            "algo.overlong_buffer=0",
            "rollout.dump=true",
            "reward=python",
            f"reward.function={rewards.__file__}:{work.reward}",
            f"rollout.samples={SAMPLES}",
            f"rollout.max_new_tokens={work.new_tokens}",
        ]
    elif work.is_dpo:
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump(pairs.read(data / work.file), file)
            file.flush()
            return train("ours", *HARDWARE, *overrides, "algo=dpo", f"data.train={file.name}")
    else:
        overrides += ["algo=sft", f"model.lora.rank={work.lora_rank}"]
    if work.has_images:
        overrides.append("model.image_processor.do_image_splitting=false")
    if work.tool:
        overrides.append(f"rollout.tools=[{library.__file__}:{work.tool}]")
    return train("ours", *HARDWARE, *overrides)


def run_trl(work: Workload, data: Path, setting: TrlSetting) -> Run:
    """Run a workload in TRL. It gets our profile's variables, without which it does about half as much."""
    arguments = [json.dumps(dataclasses.asdict(work)), str(data), FOLDER, setting.precision, str(setting.size)]
    label = f"TRL, {setting}, {work.rows} rows"
    return measure(label, [sys.executable, "-m", "benchmarks.trl_peer", *arguments], PROFILE)


def measure(label: str, command: Sequence[str], variables: Mapping[str, str]) -> Run:
    """Run a command that writes metrics.jsonl, with our names, into FOLDER."""
    env = {name: value for name, value in os.environ.items() if name not in PROFILE}
    env |= variables
    if not DEVICE.is_cpu:  # TRL would take all that it sees.
        env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]

    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        argv = [word.replace(FOLDER, folder) for word in command]
        process = psutil.Popen(argv, env=env, stdout=log, stderr=log)
        peak_resident_bytes = _wait_and_watch_memory(process)
        log.seek(0)
        output = log.read()
        if process.returncode:
            raise ChildProcessError(f"{output[-3000:]}\n{label} failed with status {process.returncode}.")
        steps = [row for row in _read_jsonl(Path(folder, "metrics.jsonl")) if "timing/all" in row]
        dumps = [Path(folder, "rollouts", f"step-{step}.jsonl") for step in range(1, len(steps) + 1)]
        rollouts = [_read_jsonl(path) for path in dumps if path.exists()]

    peak_gib = peak_resident_bytes / 2**30 if DEVICE.is_cpu else steps[-1]["memory/peak_gib"]
    run = Run(steps, rollouts, peak_gib, output)
    seconds = " ".join(f"{row['timing/all']:.1f}" for row in steps[:20])
    rate = tokens_per_second([run], steps=slice(-2, None))
    print(f"  {label}: {rate:.0f} tokens/s at the end, {peak_gib:.2f} GiB, steps {seconds} s", file=sys.stderr)
    return run


def _wait_and_watch_memory(process: psutil.Popen) -> int:
    """Wait for the process, and return the most bytes that it and its children had resident."""
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired, subprocess.TimeoutExpired):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
            process.wait(0.5)
    return peak


def _read_jsonl(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()]
