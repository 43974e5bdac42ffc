"""Times this trainer beside its peers on the same work: python -m benchmarks DATA. See docs/performance.md."""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from benchmarks import growth
from benchmarks.limit import Flops, shared_start
from benchmarks.runs import (
    ALLOCATOR,
    DEVICE,
    FOLDER,
    Run,
    Setting,
    measure,
    run_ours,
    run_peer,
    tokens_per_second,
    total,
)
from benchmarks.workloads import MODEL, SAMPLES, WORKLOADS, Workload

REWARD_STEPS = 5  # averaged at each end of a learning run
EVERY, WARM = slice(None), slice(1, None)
HEADER = (
    "Workload",
    "Measure",
    "Ours",
    "Peer",
    "Ratio",
    "Peak GiB: ours, peer",
    "Share of the limit",
)
VLLM = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
VLLM |= {"VLLM_CPU_KVCACHE_SPACE": "2"}

Line = tuple[str | float, ...]  # a number is our rate of necessary products, to be shown as a share
_rates: list[float] = []


def peak_flops() -> float:
    """The best of all tries so far, since a busy machine can only be slower."""
    _rates.extend(DEVICE.measure_flops("auto") for _ in range(30))
    return max(_rates)


def try_settings(pilot: Workload, data: Path) -> dict[Setting, float]:
    """The peer's speeds: each precision at one size, then each size at the best of those."""
    precisions = ["fp32"]
    if DEVICE.has_bf16():
        precisions += ["autocast"] if pilot.must_learn else ["autocast", "bf16"]
    speeds: dict[Setting, float] = {}

    def fastest(more: Sequence[Setting]) -> Setting:
        speeds.update({one: tokens_per_second([run_peer(pilot, data, one)], slice(-1, None)) for one in more})
        return max(speeds, key=speeds.__getitem__)

    precision = fastest([Setting(precision, pilot.sizes[0]) for precision in precisions]).precision
    fastest([Setting(precision, size) for size in pilot.sizes[1:]])
    return speeds


def beside_trl(work: Workload, data: Path) -> Iterator[Line]:
    pilot = dataclasses.replace(work, rows=work.pilot_rows, steps=1)
    if not DEVICE.is_cpu:  # where a trial is cheap, and the whole batch may be best in one pass
        whole = work.rows * SAMPLES if work.new_tokens else 4096
        pilot = dataclasses.replace(work, sizes=(whole, whole // 2, *work.sizes), steps=2)
    speeds = try_settings(pilot, data)
    best = max(speeds, key=speeds.__getitem__)
    # Ours runs before and after the peer, and both count, so that a drift in the machine's speed cancels.
    before, peer, after = run_ours(work, data), run_peer(work, data, best), run_ours(work, data)
    ours, steps, flops = [before, after], EVERY if work.must_learn else WARM, Flops.of(MODEL)
    if work.new_tokens:
        needed = sum(flops.rl_step(samples) for run in ours for samples in run.rollouts[steps])
    else:
        needed = sum(
            flops.sft_step(row, shared_start(MODEL), bool(work.lora_rank)) for run in ours for row in run.steps[steps]
        )
    if work.must_learn:
        what, mine, theirs = "seconds", total(ours, "timing/all", steps) / 2, total([peer], "timing/all", steps)
    else:
        what, mine, theirs = "tokens/s", tokens_per_second(ours), tokens_per_second([peer])
    ratio, peak = theirs / mine if work.must_learn else mine / theirs, max(run.peak_gib for run in ours)
    yield (
        *(what, f"{mine:.0f}", f"{theirs:.0f} (TRL: {best})", f"{ratio:.2f}x"),
        f"{peak:.2f}, {peer.peak_gib:.2f}",
        needed / total(ours, "timing/all", steps),
    )
    if work.must_learn:
        yield f"reward, first and last {REWARD_STEPS} steps", _rise(before), _rise(peer)
    if work.compare_memory:
        exact = max((setting for setting in speeds if setting.precision != "bf16"), key=speeds.__getitem__)
        theirs = (peer if exact == best else run_peer(work, data, exact)).peak_gib
        yield "peak GiB, with fp32 weights", f"{peak:.2f}", f"{theirs:.2f} (TRL: {exact})", f"{peak / theirs:.2f}x"


def run_sampler(name: str, data: Path, python: str = sys.executable, binding: str = "nobind") -> Run:
    variables = ALLOCATOR | VLLM | {"VLLM_CPU_OMP_THREADS_BIND": binding}
    return measure(name, [python, "-m", "benchmarks.samplers", name, str(data), FOLDER], variables)


def best_vllm(data: Path, python: str) -> dict[str, Run]:
    """Return the fastest of its settings by its label, or nothing if all fail."""
    bindings = {"bound": "auto", "unbound": "nobind"} if DEVICE.is_cpu else {"unbound": "nobind"}
    tried = {}
    for mode, threads in itertools.product(("eager", "compiled"), bindings):
        try:
            tried[f"vLLM: {mode}, {threads}"] = run_sampler(f"vllm-{mode}", data, python, bindings[threads])
        except ChildProcessError as error:
            print(error, file=sys.stderr)
    if not tried:
        return {}
    best = max(tried, key=lambda label: tokens_per_second([tried[label]]))
    return {best: tried[best]}


def beside_samplers(data: Path, vllm_python: str | None) -> Iterator[Line]:
    before = run_sampler("ours", data)
    vllm = best_vllm(data, vllm_python) if vllm_python else {}
    peers = {"generate": run_sampler("generate", data), **vllm}
    ours, flops = [before, run_sampler("ours", data)], Flops.of(MODEL)
    needed = sum(flops.forward(samples) for one in ours for samples in one.rollouts[WARM])
    mine, rate = tokens_per_second(ours), needed / total(ours, "timing/all", WARM)
    for name, peer in peers.items():
        theirs, peaks = tokens_per_second([peer]), f"{before.peak_gib:.2f}, {peer.peak_gib:.2f}"
        yield (
            "new tokens/s",
            f"{mine:.0f}",
            f"{theirs:.0f} ({name})",
            f"{mine / theirs:.2f}x",
            peaks,
            rate,
        )
    if not vllm:
        yield "new tokens/s", f"{mine:.0f}", "vLLM failed" if vllm_python else "vLLM is not installed"


def _rise(run: Run) -> str:
    rewards = [row["reward/mean"] for row in run.steps]
    return f"{fmean(rewards[:REWARD_STEPS]):.2f} to {fmean(rewards[-REWARD_STEPS:]):.2f}"


def _show(*cells: str) -> None:
    print(f"| {' | '.join([*cells, *[''] * (len(HEADER) - len(cells))])} |", flush=True)


def _arguments() -> argparse.Namespace:
    parser, parts = (
        argparse.ArgumentParser("python -m benchmarks", description=__doc__),
        [*WORKLOADS, "sampler", "growth"],
    )
    files = ", ".join(dict.fromkeys(work.file for work in WORKLOADS.values()))
    parser.add_argument("data", type=lambda name: Path(name).absolute(), help=f"a folder with {files}")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    own = sys.executable if importlib.util.find_spec("vllm") else None
    parser.add_argument("--vllm-python", default=own, help="an interpreter that has vLLM and this package")
    arguments = parser.parse_args()
    for name in set(arguments.only) - {"growth"}:
        if not (path := arguments.data / WORKLOADS.get(name, WORKLOADS["gsm8k"]).file).is_file():
            parser.error(f"{name} needs {path}")
    if not importlib.util.find_spec("trl"):
        parser.error("TRL is not installed: pip install '.[bench]'")
    return arguments


def main() -> None:
    """The tables go to standard output, and each run's own figures to standard error."""
    arguments, lines = _arguments(), []
    for name in (name for name in arguments.only if name != "growth"):
        print(f"{name}, at {peak_flops() / 1e9:,.0f} GFLOP/s so far", file=sys.stderr)
        if name == "sampler":
            lines += [(name, *line) for line in beside_samplers(arguments.data, arguments.vllm_python)]
        else:
            lines += [(name, *line) for line in beside_trl(WORKLOADS[name], arguments.data)]
        print(*lines[-2:], sep="\n", file=sys.stderr)
    limit = peak_flops()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "trl"))
    print(f"{DEVICE.name}, {limit / 1e9:,.0f} GFLOP/s in {DEVICE.resolve_precision('auto')}; {versions}\n")
    _show(*HEADER)
    print(f"{'|---' * len(HEADER)}|")
    for line in lines:
        _show(*(cell if isinstance(cell, str) else f"{cell / limit:.0%}" for cell in line))
    if "growth" in arguments.only:
        print("\n".join(["", *growth.table()]))


if __name__ == "__main__":
    try:
        main()
    except ChildProcessError as failure:
        sys.exit(str(failure))
