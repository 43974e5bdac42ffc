"""Times this trainer and TRL on the same work: python -m benchmarks DATA. See docs/performance.md."""

import argparse
import dataclasses
import importlib.metadata
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.runs import Run, Setting, run_ours, run_peer, tokens_per_second
from benchmarks.workloads import WORKLOADS, Workload
from trainers.devices import Device

SHORT_STEPS = 3  # of the runs that only give a rate or a peak
REWARD_STEPS = 5  # averaged at each end of a learning run

Line = tuple[str, str, str, float | None]  # what, ours, the peer's, and their ratio


def tune_peer(work: Workload, data: Path) -> list[Setting]:
    """Its settings, fastest first: each precision at one micro-batch size, then each size at the best of those."""
    pilot = dataclasses.replace(work, prompts=work.pilot_prompts, steps=2)
    precisions = ["fp32"]
    if Device(torch.device("cpu")).has_bf16():
        precisions += ["autocast"] if work.must_learn else ["autocast", "bf16"]
    speeds: dict[Setting, float] = {}

    def fastest_first(more: Sequence[Setting]) -> list[Setting]:
        speeds.update({setting: tokens_per_second([run_peer(pilot, data, setting)]) for setting in more})
        return sorted(speeds, key=speeds.__getitem__, reverse=True)

    best = fastest_first([Setting(precision, work.micro_batches[0]) for precision in precisions])[0]
    return fastest_first([Setting(best.precision, size) for size in work.micro_batches[1:]])


def compare(work: Workload, data: Path) -> Iterator[Line]:
    settings = tune_peer(work, data)
    best, short = settings[0], dataclasses.replace(work, steps=SHORT_STEPS)
    # Ours runs before and after the peer, and both count, so that a drift in the machine's speed cancels.
    before, peer, after = run_ours(work, data), run_peer(work, data, best), run_ours(work, data)
    ours = [before, after]
    if work.must_learn:
        mine, theirs = fmean(sum(run.seconds) for run in ours), sum(peer.seconds)
        yield f"seconds for {work.steps} steps", f"{mine:.0f}", f"{theirs:.0f} ({best})", theirs / mine
        yield f"reward, first and last {REWARD_STEPS} steps", _rise(before), _rise(peer), None
    else:
        yield _rates("tokens/s", ours, peer, best)
    yield _rates("tokens/s, TRL as installed", ours, run_peer(short, data, best, as_installed=True), best)
    if work.compare_memory:
        exact = next(setting for setting in settings if setting.precision != "bf16")
        mine, theirs = (
            max(run.peak_gib for run in ours),
            (peer if exact == best else run_peer(short, data, exact)).peak_gib,
        )
        yield "peak GiB, with fp32 weights", f"{mine:.2f}", f"{theirs:.2f} ({exact})", mine / theirs


def _rates(what: str, ours: Sequence[Run], peer: Run, setting: Setting) -> Line:
    steps = slice(1, len(peer.seconds))
    mine, theirs = tokens_per_second(ours, steps), tokens_per_second([peer], steps)
    return what, f"{mine:.0f}", f"{theirs:.0f} ({setting})", mine / theirs


def _rise(run: Run) -> str:
    return f"{fmean(run.rewards[:REWARD_STEPS]):.2f} to {fmean(run.rewards[-REWARD_STEPS:]):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    files = ", ".join(work.file for work in WORKLOADS.values())
    parser.add_argument("data", type=Path, help=f"a folder with {files}")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments = parser.parse_args()
    for name in arguments.only:
        if not (path := arguments.data / WORKLOADS[name].file).is_file():
            parser.error(f"the {name} workload needs {path}")
    try:
        print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "trl")))
    except importlib.metadata.PackageNotFoundError:
        parser.error("TRL is not installed: pip install '.[bench]'")
    table = ["| Workload | Measure | Ours | TRL | Ratio |", "|---|---|---|---|---|"]
    for name in arguments.only:
        print(name, flush=True)
        for what, ours, peer, ratio in compare(WORKLOADS[name], arguments.data.absolute()):
            table.append(f"| {name} | {what} | {ours} | {peer} | {'' if ratio is None else f'{ratio:.2f}x'} |")
    print("\n".join(["", *table]))


if __name__ == "__main__":
    main()
