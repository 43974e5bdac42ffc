"""Memory and idle time over several ranks: python -m benchmarks.scaling. See docs/performance.md."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from benchmarks import long_tail, rewards, runs
from benchmarks.workloads import MODEL

LAYOUTS = [("ddp", 1), ("zero1", 2), ("zero2", 2), ("zero3", 1), ("zero3", 2), ("zero3", 4), ("mesh", 2)]


def train(*overrides: str) -> runs.Run:
    return runs.train(overrides[-1], "hw=cpu", "logger=[]", "checkpoint.every=0", *overrides)


def memory(folder: Path) -> Iterator[str]:
    (folder / "text.txt").write_text("".join(f"{n} and {n + 1} make {2 * n + 1}.\n" for n in range(2000)))
    work = [
        "algo=pretrain",
        f"model.path={MODEL}",
        "data=file",
        f"data.train={folder / 'text.txt'}",
        "train.precision=fp32",
    ]
    work += ["data.max_length=128", "train.micro_tokens=128", "train.batch_size=4", "train.steps=2"]
    yield "| Engine | Ranks | Peak GiB of a rank | Estimate | Error |\n|---|---|---|---|---|"
    for engine, ranks in LAYOUTS:
        run = train(*work, f"engine={engine}", f"hw.devices={ranks}")
        peak, estimate = run.steps[-1]["memory/peak_gib"], run.estimate_gib
        yield f"| {engine} | {ranks} | {peak:.2f} | {estimate:.1f} | {estimate / peak - 1:+.0%} |"


def _long_tail_work(folder: Path, width: int) -> list[str]:
    model, rows = long_tail.make(folder / f"long-tail-{width}", width)
    reward = ["reward=python", f"reward.function={rewards.__file__}:distinct", "algo=dr_grpo", "hw.devices=2"]
    return [f"model.path={model}", "data=file", f"data.train={rows}", "rollout.samples=4", *reward]


def idle(folder: Path) -> Iterator[str]:
    work = [*_long_tail_work(folder, 256), "optim.lr=0", "train.steps=9", "train.batch_size=64"]
    work += ["rollout.max_new_tokens=512", "rollout.max_sequences=16"]
    yield "| Prompts | Seconds a step | Idle share | Response length: mean, longest |\n|---|---|---|---|"
    for label, more in (("claimed", []), ("in a fixed split", [f"rollout._target_={long_tail.__name__}.FixedSplit"])):
        rows = train(*work, *more).steps[1:]
        seconds, waited, length = (
            fmean(row[key] for row in rows) for key in ("timing/all", "timing/idle", "response_length/mean")
        )
        longest = max(row["response_length/max"] for row in rows)
        yield f"| {label} | {seconds:.1f} | {waited / seconds:.1%} | {length:.0f}, {longest:.0f} |"


def flat(folder: Path) -> Iterator[str]:
    work = [*_long_tail_work(folder, 64), "train.steps=500", "train.batch_size=4", "rollout.max_new_tokens=16"]
    rows = train(*work, "checkpoint.every=50").steps
    steps = (10, 100, 200, 300, 400, 500)
    yield f"| Step | {' | '.join(map(str, steps))} |\n{'|---' * (len(steps) + 1)}|"
    peaks = (f"{1024 * rows[step - 1]['memory/peak_gib']:.1f}" for step in steps)
    yield f"| Peak MiB of a rank | {' | '.join(peaks)} |"


def main() -> None:
    parts = {part.__name__: part for part in (memory, idle, flat)}
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    with tempfile.TemporaryDirectory() as folder:
        for name in parser.parse_args().only:
            print(f"\n{name}\n")
            for line in parts[name](Path(folder)):
                print(line, flush=True)


if __name__ == "__main__":
    main()
