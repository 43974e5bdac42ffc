"""The same work done by this trainer and by its peers: TRL to train, and `generate` and vLLM to sample.

Ours runs before and after the peers, and both runs count, so that a drift in the machine's speed cancels.
"""

import dataclasses
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmarks import pairs
from benchmarks.limit import Flops, shared_prefix_length
from benchmarks.runs import (
    AFTER_WARM_UP,
    ALL_STEPS,
    DEVICE,
    FOLDER,
    PROFILE,
    Run,
    TrlSetting,
    measure,
    run_ours,
    run_trl,
    tokens_per_second,
    total,
)
from benchmarks.workloads import MODEL, SAMPLES, Workload

REWARD_STEPS = 5  # averaged at each end of a learning run
VLLM_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_KVCACHE_SPACE": "2",
}


@dataclass(frozen=True)
class Comparison:
    """One row of the table of results."""

    measure: str
    ours: str
    peer: str
    ratio: str = ""
    peak_gib: str = ""
    flops_per_second: float | None = None  # ours, counting only the necessary products


def beside_trl(work: Workload, data: Path) -> Iterator[Comparison]:
    """Compare a workload with TRL at the fastest of its settings."""
    speeds = try_trl_settings(work, data)
    best = max(speeds, key=speeds.__getitem__)
    before = run_ours(work, data)
    peer = run_trl(work, data, best)
    plain = run_ours(work, data, "algo._target_=benchmarks.other_models.OnPlainPath") if work.compare_plain else None
    ours = [before, run_ours(work, data)]

    steps = ALL_STEPS if work.must_learn else AFTER_WARM_UP
    our_seconds = total(ours, "timing/all", steps)
    if work.must_learn:
        unit = "seconds"
        our_value = our_seconds / len(ours)
        peer_value = total([peer], "timing/all", steps)
        speedup = peer_value / our_value
    else:
        unit = "tokens/s"
        our_value = tokens_per_second(ours)
        peer_value = tokens_per_second([peer])
        speedup = our_value / peer_value
    our_peak = max(run.peak_gib for run in ours)
    yield Comparison(
        unit,
        ours=f"{our_value:.0f}",
        peer=f"{peer_value:.0f} (TRL: {best})",
        ratio=f"{speedup:.2f}x",
        peak_gib=f"{our_peak:.2f}, {peer.peak_gib:.2f}",
        flops_per_second=_necessary_flops(work, data, ours, steps) / our_seconds if work.model == MODEL else None,
    )

    if plain:
        plain_value = tokens_per_second([plain])
        yield Comparison(
            unit,
            ours=f"{our_value:.0f}",
            peer=f"{plain_value:.0f} (our plain path)",
            ratio=f"{our_value / plain_value:.2f}x",
            peak_gib=f"{our_peak:.2f}, {plain.peak_gib:.2f}",
        )
    if work.must_learn:
        yield Comparison(f"reward, first and last {REWARD_STEPS} steps", _reward_change(before), _reward_change(peer))
    if work.compare_memory:
        with_fp32_weights = [setting for setting in speeds if setting.precision != "bf16"]
        setting = max(with_fp32_weights, key=speeds.__getitem__)
        peer_peak = peer.peak_gib if setting == best else run_trl(work, data, setting).peak_gib
        yield Comparison(
            "peak GiB, with fp32 weights",
            ours=f"{our_peak:.2f}",
            peer=f"{peer_peak:.2f} (TRL: {setting})",
            ratio=f"{our_peak / peer_peak:.2f}x",
        )


def beside_samplers(data: Path, vllm_python: str | None) -> Iterator[Comparison]:
    """Compare sampling alone with `generate`, and with vLLM if an interpreter has it."""
    before = _run_sampler("ours", data)
    vllm = _fastest_vllm(data, vllm_python) if vllm_python else {}
    peers = {"generate": _run_sampler("generate", data), **vllm}
    ours = [before, _run_sampler("ours", data)]

    flops = Flops.of(MODEL)
    necessary_flops = sum(flops.forward(samples) for run in ours for samples in run.rollouts[AFTER_WARM_UP])
    our_speed = tokens_per_second(ours)
    for name, peer in peers.items():
        peer_speed = tokens_per_second([peer])
        yield Comparison(
            "new tokens/s",
            ours=f"{our_speed:.0f}",
            peer=f"{peer_speed:.0f} ({name})",
            ratio=f"{our_speed / peer_speed:.2f}x",
            peak_gib=f"{before.peak_gib:.2f}, {peer.peak_gib:.2f}",
            flops_per_second=necessary_flops / total(ours, "timing/all", AFTER_WARM_UP),
        )
    if not vllm:
        yield Comparison("new tokens/s", f"{our_speed:.0f}", "vLLM failed" if vllm_python else "vLLM is not installed")


def try_trl_settings(work: Workload, data: Path) -> dict[TrlSetting, float]:
    """Return TRL's speeds in short runs: of each precision at one size, and then of each size at the best of those."""
    if DEVICE.is_cpu:
        pilot = dataclasses.replace(work, rows=work.pilot_rows, steps=1)
    else:  # A trial is cheap here, and the whole batch may be best in one pass.
        whole_batch = work.rows * SAMPLES if work.new_tokens else work.rows if work.is_dpo else 4096
        pilot = dataclasses.replace(work, sizes=(whole_batch, whole_batch // 2, *work.sizes), steps=2)
    precisions = ["fp32"]
    if DEVICE.has_bf16():
        precisions += ["autocast"] if work.must_learn else ["autocast", "bf16"]

    def speed(setting: TrlSetting) -> float:
        return tokens_per_second([run_trl(pilot, data, setting)], steps=slice(-1, None))

    first_size, *other_sizes = pilot.sizes
    speeds = {}
    for precision in precisions:
        setting = TrlSetting(precision, first_size)
        speeds[setting] = speed(setting)
    best_precision = max(speeds, key=speeds.__getitem__).precision
    for size in other_sizes:
        setting = TrlSetting(best_precision, size)
        speeds[setting] = speed(setting)
    return speeds


def _necessary_flops(work: Workload, data: Path, runs: Sequence[Run], steps: slice) -> float:
    flops = Flops.of(MODEL)
    if work.new_tokens:
        return sum(flops.rl_step(samples) for run in runs for samples in run.rollouts[steps])
    if work.is_dpo:
        samples = pairs.as_samples(pairs.read(data / work.file), MODEL)
        batches = [samples[2 * work.rows * step : 2 * work.rows * (step + 1)] for step in range(work.steps)]
        return len(runs) * 4 * sum(map(flops.forward, batches[steps]))  # The reference takes one pass, and the actor 3.
    shared = shared_prefix_length(MODEL)
    is_lora = work.lora_rank > 0
    return sum(flops.sft_step(metrics, shared, is_lora) for run in runs for metrics in run.steps[steps])


def _reward_change(run: Run) -> str:
    rewards = [metrics["reward/mean"] for metrics in run.steps]
    return f"{fmean(rewards[:REWARD_STEPS]):.2f} to {fmean(rewards[-REWARD_STEPS:]):.2f}"


def _run_sampler(name: str, data: Path, python: str = sys.executable, binding: str = "nobind") -> Run:
    variables = PROFILE | VLLM_VARIABLES | {"VLLM_CPU_OMP_THREADS_BIND": binding}
    if name.startswith("vllm"):  # It tunes its own threads.
        del variables["GOMP_SPINCOUNT"]
    return measure(name, [python, "-m", "benchmarks.samplers", name, str(data), FOLDER], variables)


def _fastest_vllm(data: Path, python: str) -> dict[str, Run]:
    """Return the run of its fastest setting under its label, or nothing if all fail."""
    bindings = {"bound": "auto", "unbound": "nobind"} if DEVICE.is_cpu else {"unbound": "nobind"}
    runs = {}
    for mode, threads in itertools.product(("eager", "compiled"), bindings):
        try:
            runs[f"vLLM: {mode}, {threads}"] = _run_sampler(f"vllm-{mode}", data, python, bindings[threads])
        except ChildProcessError as error:
            print(error, file=sys.stderr)
    if not runs:
        return {}
    best = max(runs, key=lambda label: tokens_per_second([runs[label]]))
    return {best: runs[best]}
