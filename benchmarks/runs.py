"""Runs a trainer or a sampler in processes of its own, and measures it."""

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
import yaml

from benchmarks import rewards
from benchmarks.workloads import MODEL, SAMPLES, Workload
from trainers.config.groups import CONF_DIR
from trainers.devices import get_device

ALLOCATOR: dict[str, str] = yaml.safe_load((CONF_DIR / "hw" / "cpu.yaml").read_text())["env"]
DEVICE = get_device(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
HARDWARE = ["hw=cpu"] if DEVICE.is_cpu else ["hw=auto", "hw.devices=1"]
FOLDER = "<folder>"  # in a command, stands for where it is to write

Row = dict[str, Any]


class Setting(NamedTuple):
    """How TRL runs."""

    precision: str  # fp32, autocast (bf16 over fp32 weights) or bf16 (the weights too)
    size: int

    def __str__(self) -> str:
        return f"{self.precision}, {self.size}"


@dataclass(frozen=True)
class Run:
    steps: list[Row]  # their metrics
    rollouts: list[list[Row]]  # each step's samples, if it has dumped them
    peak_gib: float  # on a GPU, allocated there; else resident, summed over all its processes
    shown: str

    @property
    def estimate_gib(self) -> float:
        """From our plan."""
        return float(re.findall(r"about ([\d.]+) of", self.shown)[0])


def total(runs: Sequence[Run], metric: str, steps: slice) -> float:
    return sum(row[metric] for run in runs for row in run.steps[steps])


def tokens_per_second(runs: Sequence[Run], steps: slice = slice(1, None)) -> float:
    return total(runs, "tokens", steps) / total(runs, "timing/all", steps)


def train(label: str, *overrides: str) -> Run:
    return measure(label, [sys.executable, "-m", "trainers", *overrides, f"output_dir={FOLDER}"], {})


def run_ours(work: Workload, data: Path) -> Run:
    """With the hardware's profile as it is shipped: nothing is tuned to the workload."""
    common = [f"model.path={MODEL}", "data=file", f"data.train={data / work.file}", "data.shuffle=false"]
    common += [f"train.batch_size={work.rows}", f"train.steps={work.steps}", f"optim.lr={work.lr}"]
    online = [
        *("algo=dapo", "algo.dynamic_sampling=false", "algo.overlong_buffer=0", "rollout.dump=true"),
        *("reward=python", f"reward.function={rewards.__file__}:{work.reward}"),
        *(f"rollout.samples={SAMPLES}", f"rollout.max_new_tokens={work.new_tokens}"),
    ]
    own = online if work.new_tokens else ["algo=sft", f"model.lora.rank={work.lora_rank}"]
    return train("ours", *HARDWARE, *common, *own)


def run_peer(work: Workload, data: Path, setting: Setting) -> Run:
    """It gets our allocator settings, without which it does about half as much."""
    arguments = [json.dumps(dataclasses.asdict(work)), str(data), FOLDER, *map(str, setting)]
    label = f"TRL, {setting}, {work.rows} rows"
    return measure(label, [sys.executable, "-m", "benchmarks.trl_peer", *arguments], ALLOCATOR)


def measure(label: str, command: Sequence[str], variables: Mapping[str, str]) -> Run:
    """The command writes metrics.jsonl, with our names."""
    env = {name: value for name, value in os.environ.items() if name not in ALLOCATOR} | dict(variables)
    if not DEVICE.is_cpu:  # TRL would take all that it sees
        env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        argv = [word.replace(FOLDER, folder) for word in command]
        process, peak = psutil.Popen(argv, env=env, stdout=output, stderr=output), 0
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired, subprocess.TimeoutExpired):
                peak = max(peak, sum(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
                process.wait(0.5)
        output.seek(0)
        shown = output.read()
        if process.returncode:
            raise ChildProcessError(f"{shown[-3000:]}\n{label} failed with status {process.returncode}.")
        steps = _lines(Path(folder, "metrics.jsonl"))
        dumps = (Path(folder, "rollouts", f"step-{step}.jsonl") for step in range(1, len(steps) + 1))
        rollouts = [_lines(path) for path in dumps if path.exists()]
    run = Run(steps, rollouts, peak / 2**30 if DEVICE.is_cpu else steps[-1]["memory/peak_gib"], shown)
    seconds = " ".join(f"{row['timing/all']:.1f}" for row in steps[:20])
    rate = tokens_per_second([run], slice(-2, None))
    print(f"  {label}: {rate:.0f} tokens/s at the end, {run.peak_gib:.2f} GiB, steps {seconds} s", file=sys.stderr)
    return run


def _lines(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]
