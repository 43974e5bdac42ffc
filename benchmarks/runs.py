"""Runs either trainer on a workload, in processes of its own, and measures it."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import yaml

from benchmarks import rewards
from benchmarks.workloads import MODEL, SAMPLES, Workload
from trainers.config.usage import CONF_DIR

ALLOCATOR: dict[str, str] = yaml.safe_load((CONF_DIR / "hw" / "cpu.yaml").read_text())["env"]


class Setting(NamedTuple):
    """How TRL runs."""

    precision: str  # fp32, autocast (bf16 over fp32 weights) or bf16 (the weights too)
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.precision}, micro-batch {self.micro_batch}"


@dataclass(frozen=True)
class Run:
    seconds: list[float]  # of each step
    tokens: list[int]
    rewards: list[float]
    peak_gib: float  # resident, summed over all its processes


def tokens_per_second(runs: Sequence[Run], steps: slice = slice(1, None)) -> float:
    return sum(sum(run.tokens[steps]) for run in runs) / sum(sum(run.seconds[steps]) for run in runs)


def run_ours(work: Workload, data: Path) -> Run:
    """With the CPU profile as it is shipped: nothing is tuned to the workload."""
    overrides = [
        *("hw=cpu", f"model.path={MODEL}", "data=file", f"data.train={data / work.file}", "data.shuffle=false"),
        *("algo=dapo", "algo.dynamic_sampling=false", "algo.overlong_buffer=0", f"optim.lr={work.lr}"),
        *("reward=python", f"reward.function={rewards.__file__}:{work.reward}"),
        *(f"rollout.samples={SAMPLES}", f"rollout.max_new_tokens={work.new_tokens}"),
        *(f"train.batch_size={work.prompts}", f"train.steps={work.steps}"),
    ]
    return _measure("ours", lambda folder: ["trainers", *overrides, f"output_dir={folder}"], {})


def run_peer(work: Workload, data: Path, setting: Setting, as_installed: bool = False) -> Run:
    """With our allocator settings, unless `as_installed`."""
    fields = json.dumps(dataclasses.asdict(work))
    return _measure(
        f"TRL, {setting}{', as installed' * as_installed}, {work.prompts} x {SAMPLES}",
        lambda folder: ["benchmarks.trl_peer", fields, str(data), folder, *map(str, setting)],
        {} if as_installed else ALLOCATOR,
    )


def _measure(label: str, arguments: Callable[[str], list[str]], variables: Mapping[str, str]) -> Run:
    env = {name: value for name, value in os.environ.items() if name not in ALLOCATOR} | dict(variables)
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "output").open("w+") as output:
        process = psutil.Popen([sys.executable, "-m", *arguments(folder)], env=env, stdout=output, stderr=output)
        peak = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired, subprocess.TimeoutExpired):
                peak = max(peak, sum(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
                process.wait(0.5)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{output.read()[-3000:]}\n{label} failed with status {process.returncode}.")
        rows = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    seconds, tokens, scores = ([row[name] for row in rows] for name in ("timing/all", "tokens", "reward/mean"))
    run = Run(seconds, tokens, scores, peak / 2**30)
    steps = " ".join(f"{step:.1f}" for step in seconds)
    print(f"  {label}: {tokens_per_second([run]):.0f} tokens/s, {run.peak_gib:.2f} GiB, steps {steps} s", flush=True)
    return run
