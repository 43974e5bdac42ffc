"""What a save stalls, and what context parallelism saves: python -m benchmarks.large_runs. See performance.md."""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
from torch import Tensor

from benchmarks import markdown, runs
from benchmarks.workloads import MODEL
from trainers.algorithms.pretrain import Pretrain
from trainers.data.pack import Pack
from trainers.engines.base import Engine, Update
from trainers.models.causal_lm import PolicyOutput

RANKS = 4
SAVE_EVERY = 2
SAVES = 2  # that are timed; the one after the last step is waited for
LONG = 8192
SHORT = 64
# The default model has 9 heads, which two ranks cannot share.
SHAPE = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 10, "num_attention_heads": 8}
SHAPE["max_position_embeddings"] = LONG


class Watch:
    """A callback that notes when each step has ended, and at the end how many bytes each rank has written."""

    def __init__(self) -> None:
        self._ends: list[float] = []

    def on_step(self, run: Any, metrics: Mapping[str, float]) -> None:
        self._ends.append(time.monotonic())

    def on_end(self, run: Any) -> None:
        written: Counter[int] = Counter()
        for path in Path(run.config.output_dir).glob(f"checkpoints/step-{run.step}/actor/*.safetensors"):
            written[int(path.stem.rpartition("-")[2]) % RANKS] += path.stat().st_size
        print("WATCH", json.dumps({"ends": self._ends, "written": [written[rank] for rank in range(RANKS)]}))


class Weighing(Pretrain):
    """Logs by how much the forward pass has grown the resident memory of the rank that has the loss."""

    def batches(self, engine: Engine, step: int) -> Iterator[Update]:
        self._bytes_before = psutil.Process().memory_info().rss
        return super().batches(engine, step)

    def loss(self, scores: PolicyOutput, pack: Pack) -> tuple[Tensor, dict[str, Tensor]]:
        loss, metrics = super().loss(scores, pack)
        growth = psutil.Process().memory_info().rss - self._bytes_before
        return loss, metrics | {"activations_gib": loss.new_tensor(growth / 2**30)}


def saving(folder: Path, baseline: Path | None) -> Iterator[str]:
    """Yield a table of the time between two steps that a save takes, and of how much it slows the steps after it."""
    overrides = [*_pretraining(folder, SHORT), f"model.path={MODEL}"]
    overrides += ["engine=mesh", f"hw.devices={RANKS}", f"train.batch_size={RANKS}"]
    overrides += [
        f"train.steps={SAVE_EVERY * SAVES + 2}",
        f"checkpoint.every={SAVE_EVERY}",
        f"callbacks=[{__file__}:Watch]",
    ]
    yield markdown.header(
        "Checkout", "Seconds of stall", "Seconds of a step: after a save, the next", "Share of each rank"
    )
    for label, checkout in {"this": Path(__file__).parent.parent, "baseline": baseline}.items():
        if checkout is None:
            continue
        command = [
            "env",
            "-C",
            str(checkout),
            sys.executable,
            "-m",
            "trainers",
            *overrides,
            f"output_dir={runs.FOLDER}",
        ]
        run = runs.measure(label, command, {"PYTHONPATH": str(checkout)})
        watched = json.loads(run.output.partition("WATCH")[2].splitlines()[0])
        seconds = [step["timing/all"] for step in run.steps]
        after_saves = range(SAVE_EVERY, len(seconds), SAVE_EVERY)
        stall = fmean(watched["ends"][index] - watched["ends"][index - 1] - seconds[index] for index in after_saves)
        steps = ", ".join(f"{fmean(seconds[index + later] for index in after_saves):.1f}" for later in (0, 1))
        # Format 1 numbers its files in turn, and one rank writes them all.
        shares = (
            ", ".join(f"{size / sum(watched['written']):.1%}" for size in watched["written"]) if label == "this" else ""
        )
        yield markdown.row(label, f"{stall:.2f}", steps, shares)


def context(folder: Path, baseline: Path | None) -> Iterator[str]:
    """Yield a table of what a rank holds for the backward pass of one long sequence, on two ranks."""
    overrides = [*_pretraining(folder, LONG), *(f"model.shape.{name}={size}" for name, size in SHAPE.items())]
    overrides += [f"algo._target_={__file__}:Weighing", "data.shuffle=false", "train.batch_size=1", "train.steps=1"]
    yield markdown.header("engine.cp", "GiB of activations", "Peak GiB of a rank", "Seconds a step")
    for cp in (1, 2):
        (step,) = runs.train(f"cp={cp}", *overrides, "engine=mesh", "hw.devices=2", f"engine.cp={cp}").steps
        yield markdown.row(cp, *(f"{step[name]:.3f}" for name in ("activations_gib", "memory/peak_gib", "timing/all")))


def _pretraining(folder: Path, length: int) -> list[str]:
    text = folder / "text.txt"
    text.write_text("".join(f"{n} and {n + 1} make {2 * n + 1}.\n" for n in range(2000)))
    overrides = ["algo=pretrain", "data=file", f"data.train={text}", f"data.max_length={length}"]
    return [*overrides, "hw=cpu", "train.precision=fp32", "logger=[]"]


def main() -> None:
    parts = {part.__name__: part for part in (saving, context)}
    parser = argparse.ArgumentParser("python -m benchmarks.large_runs", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument(
        "--baseline", type=lambda name: Path(name).absolute(), help="another checkout, to time its saves"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.only:
            print(f"\n{name}\n")
            for line in parts[name](Path(folder), arguments.baseline):
                print(line, flush=True)


if __name__ == "__main__":
    main()
