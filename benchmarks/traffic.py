"""What each rank sends in a steady step, on 2 to 16 ranks: python -m benchmarks.traffic. See docs/performance.md.

The ranks are forks of this process, so that they share its imports. It needs Linux, whose sockets count their bytes.
"""

import argparse
import contextlib
import functools
import json
import logging
import multiprocessing
import os
import socket
import struct
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

from benchmarks import long_tail, markdown, rewards
from trainers import launch
from trainers.commands import train
from trainers.config.loading import arguments
from trainers.config.schema import Config
from trainers.devices import init_device
from trainers.distributed.coordinator import StoreCoordinator
from trainers.distributed.peers import Peers
from trainers.distributed.store import LOOPBACK
from trainers.distributed.watchdog import start_progress_relay
from trainers.run.handoff import Mailbox
from trainers.step import StepRunner

STEPS = 5
FIRST_MEASURED_STEP = 2  # The last is not measured either, since it saves.
ROWS_PER_RANK = 2
RESPONSE_TOKENS = 128

STORE_METHODS = ("add", "check", "compare_set", "delete_key", "get", "multi_get", "set", "wait")
TIMED_KEYS = ("heartbeats", "stop")  # These are read by the clock, and not by the step.
# What is sent outside these methods of `Peers` is the gradient.
PURPOSES = {
    "all_reduce_dict": "numbers",
    "all_reduce_max": "numbers",
    "all_gather_object": "scores",
    "exchange_objects": "tokens",
}

# In Linux's `struct tcp_info`: tcpi_notsent_bytes, tcpi_bytes_sent and tcpi_bytes_retrans.
TCP_INFO = struct.Struct("=144xI52xQQ")


class Meter:
    """Counts one rank's calls of the store, and the bytes that it writes to all its other sockets."""

    def __init__(self, store_port: int) -> None:
        self._store_port = store_port
        self._counts: Counter[str] = Counter()
        self._is_attributing = False
        self._readings: dict[int, dict[str, float]] = {}  # At the start of each step.
        for name in STORE_METHODS:
            _wrap(dist.Store, name, self._count_call)
        for name, purpose in PURPOSES.items():
            _wrap(Peers, name, functools.partial(self._attribute_bytes, purpose))
        _wrap(StepRunner, "run", self._read)

    def per_step(self) -> dict[str, float]:
        first = self._readings[FIRST_MEASURED_STEP]
        last = self._readings[STEPS]
        return {name: (last[name] - first.get(name, 0)) / (STEPS - FIRST_MEASURED_STEP) for name in last}

    def _read(self, run: Callable[..., Any], runner: StepRunner, step: int, total_steps: int) -> Any:
        self._readings[step] = {**self._counts, "bytes": self._bytes_sent(), "seconds": time.monotonic()}
        return run(runner, step, total_steps)

    def _count_call(self, method: Callable[..., Any], store: dist.Store, key: Any, *rest: Any) -> Any:
        self._counts["timed calls" if key in TIMED_KEYS else "calls"] += 1
        return method(store, key, *rest)

    def _attribute_bytes(self, purpose: str, method: Callable[..., Any], *args: Any) -> Any:
        if self._is_attributing:
            return method(*args)
        self._is_attributing = True
        before = self._bytes_sent()
        result = method(*args)
        self._counts[purpose] += self._bytes_sent() - before
        self._is_attributing = False
        return result

    def _bytes_sent(self) -> int:
        total = 0
        for descriptor in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):  # Not all are connected TCP sockets.
                if not str(descriptor.readlink()).startswith("socket:"):
                    continue
                with socket.fromfd(int(descriptor.name), socket.AF_INET, socket.SOCK_STREAM) as one:
                    info = one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO.size)
                    if self._store_port not in (one.getsockname()[1], one.getpeername()[1]):
                        waiting, sent, sent_again = TCP_INFO.unpack(info)
                        total += waiting + sent - sent_again
        return total


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper` take the method's calls, with the method as its first argument."""
    method = getattr(owner, name)
    setattr(owner, name, lambda *args: wrapper(method, *args))


def _work(config: Config, rank: int, ranks: int, port: int) -> None:
    """Train as a worker does, and leave this rank's figures in the run's folder."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR=LOOPBACK, MASTER_PORT=str(port))
    meter = Meter(port)
    peers = Peers(StoreCoordinator.connect(config.hw.timeout_minutes * 60))
    start_progress_relay(peers.coordinator, Mailbox(config.folder.parent))
    with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stdout(nowhere):
        train.run(config, init_device("cpu", rank, ranks), peers, {})
    (config.folder / f"traffic-{rank}.json").write_text(json.dumps(meter.per_step()))
    peers.destroy_process_group()
    if rank == 0:
        time.sleep(1)  # It has the store, which the others may still be reading.
    os._exit(0)


def measure(folder: Path, overrides: list[str], ranks: int) -> list[dict[str, float]]:
    """Return each rank's figures for one step."""
    sizes = [f"hw.devices={ranks}", f"train.batch_size={ROWS_PER_RANK * ranks}", f"train.steps={STEPS}"]
    config = launch.compose_job(arguments.parse([*overrides, *sizes, f"output_dir={folder}"])).config
    with socket.create_server((LOOPBACK, 0)) as server:
        port = server.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=_work, args=(config, rank, ranks, port)) for rank in range(ranks)]
    for worker in workers:
        worker.start()
    running: dict[Any, Any] = {worker.sentinel: worker for worker in workers}
    try:
        while running:
            worker = running.pop(wait(list(running))[0])
            worker.join()
            if worker.exitcode:
                raise SystemExit(f"Rank {workers.index(worker)} of {ranks} has failed.")
    finally:
        for worker in running.values():
            worker.kill()
    return [json.loads((folder / f"traffic-{rank}.json").read_text()) for rank in range(ranks)]


def table(folder: Path, rank_counts: list[int]) -> Iterator[str]:
    """Yield a table of each figure's mean over the ranks, and in brackets its largest."""
    model, _ = long_tail.make(folder / "model", width=32)
    gradient_bytes = sum(weight.nbytes for weight in load_file(model / "model.safetensors").values())
    word = f"a{long_tail.KINDS - 1}"  # Its responses are the longest.
    rows = folder / "rows.jsonl"
    rows.write_text(256 * (json.dumps({"prompt": word, "completion": f" {word}" * RESPONSE_TOKENS}) + "\n"))
    common = ["hw=cpu", "logger=[]", "checkpoint.every=0", "engine=ddp", "train.precision=fp32", "optim.lr=0"]
    common += [f"model.path={model}", "data=file", f"data.train={rows}"]
    sampling = ["rollout.samples=4", f"rollout.max_new_tokens={RESPONSE_TOKENS}"]
    reward = ["reward=python", f"reward.function={rewards.__file__}:distinct"]
    workloads = {"SFT": ["algo=sft"], "RL": ["algo=dr_grpo", *sampling, *reward]}

    purposes = list(dict.fromkeys(PURPOSES.values()))
    sent = [f"{purpose.capitalize()}, kB" for purpose in purposes]
    yield markdown.header("Job", "Ranks", "Gradient, kB", "A ring's", *sent, "Store calls", "Timed calls a second")
    for name, overrides in workloads.items():
        for ranks in rank_counts:
            by_rank = measure(folder / f"{name}-{ranks}", [*common, *overrides], ranks)
            gradient = fmean(one["bytes"] - sum(one.get(purpose, 0) for purpose in purposes) for one in by_rank)
            ring = gradient_bytes * 2 * (ranks - 1) / ranks
            cells = [_mean_and_largest([one.get(purpose, 0) / 1000 for one in by_rank]) for purpose in purposes]
            cells.append(_mean_and_largest([one["calls"] for one in by_rank]))
            cells.append(_mean_and_largest([one.get("timed calls", 0) / one["seconds"] for one in by_rank]))
            yield markdown.row(name, ranks, f"{gradient / 1000:.0f}", f"{ring / 1000:.0f}", *cells)


def _mean_and_largest(values: list[float]) -> str:
    return f"{fmean(values):.1f} ({max(values):.1f})" if any(values) else "0"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.traffic", description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 8, 16])
    rank_counts = parser.parse_args().ranks
    torch.set_num_threads(1)  # A fork has none of its parent's threads.
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)  # Most responses are cut off, so that all ranks have about the same work.
    with tempfile.TemporaryDirectory() as folder:
        for line in table(Path(folder), rank_counts):
            print(line, flush=True)


if __name__ == "__main__":
    main()
