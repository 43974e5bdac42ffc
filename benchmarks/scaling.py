"""Memory and idle time over several ranks: python -m benchmarks.scaling. See docs/performance.md."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from benchmarks import long_tail, markdown, rewards, runs
from benchmarks.workloads import MODEL

LAYOUTS = [("ddp", 1), ("zero1", 2), ("zero2", 2), ("zero3", 1), ("zero3", 2), ("zero3", 4), ("mesh", 2)]


def memory(folder: Path) -> Iterator[str]:
    """Yield a table of a rank's peak memory under each engine, beside the plan's estimate."""
    text = folder / "text.txt"
    text.write_text("".join(f"{n} and {n + 1} make {2 * n + 1}.\n" for n in range(2000)))
    overrides = [
        "algo=pretrain",
        f"model.path={MODEL}",
        "data=file",
        f"data.train={text}",
        "data.max_length=128",
        "train.precision=fp32",
        "train.micro_tokens=128",
        "train.batch_size=4",
        "train.steps=2",
    ]
    yield markdown.header("Engine", "Ranks", "Peak GiB of a rank", "Estimate", "Error")
    for engine, ranks in LAYOUTS:
        run = _train(*overrides, f"engine={engine}", f"hw.devices={ranks}")
        peak_gib = run.steps[-1]["memory/peak_gib"]
        error = run.estimate_gib / peak_gib - 1
        yield markdown.row(engine, ranks, f"{peak_gib:.2f}", f"{run.estimate_gib:.1f}", f"{error:+.0%}")


def idle(folder: Path) -> Iterator[str]:
    """Yield a table of the time that ranks wait for each other where response lengths have a heavy tail."""
    overrides = [
        *_long_tail_overrides(folder, width=256),
        "optim.lr=0",
        "train.steps=9",
        "train.batch_size=64",
        "rollout.max_new_tokens=512",
        "rollout.max_sequences=16",
    ]
    samplers = {"claimed": [], "in a fixed split": [f"rollout._target_={long_tail.__name__}.FixedSplit"]}
    yield markdown.header("Prompts", "Seconds a step", "Idle share", "Response length: mean, longest")
    for label, sampler_overrides in samplers.items():
        steps = _train(*overrides, *sampler_overrides).steps[runs.AFTER_WARM_UP]
        seconds = fmean(step["timing/all"] for step in steps)
        idle_seconds = fmean(step["timing/idle"] for step in steps)
        mean_length = fmean(step["response_length/mean"] for step in steps)
        max_length = max(step["response_length/max"] for step in steps)
        lengths = f"{mean_length:.0f}, {max_length:.0f}"
        yield markdown.row(label, f"{seconds:.1f}", f"{idle_seconds / seconds:.1%}", lengths)


def flat(folder: Path) -> Iterator[str]:
    """Yield a table of a rank's peak memory over a long run, in which it should not grow."""
    run = _train(
        *_long_tail_overrides(folder, width=64),
        "train.steps=500",
        "train.batch_size=4",
        "rollout.max_new_tokens=16",
        "checkpoint.every=50",
    )
    shown_steps = (10, 100, 200, 300, 400, 500)
    peaks = [f"{1024 * run.steps[step - 1]['memory/peak_gib']:.1f}" for step in shown_steps]
    yield markdown.header("Step", *shown_steps)
    yield markdown.row("Peak MiB of a rank", *peaks)


def _train(*overrides: str) -> runs.Run:
    return runs.train(overrides[-1], "hw=cpu", "logger=[]", "checkpoint.every=0", *overrides)


def _long_tail_overrides(folder: Path, width: int) -> list[str]:
    model, prompts = long_tail.make(folder / f"long-tail-{width}", width)
    return [
        f"model.path={model}",
        "data=file",
        f"data.train={prompts}",
        "rollout.samples=4",
        "reward=python",
        f"reward.function={rewards.__file__}:distinct",
        "algo=dr_grpo",
        "hw.devices=2",
    ]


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
