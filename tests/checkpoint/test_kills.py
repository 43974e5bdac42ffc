"""Two real ranks are killed a hundred times, and end as a run that never was. Run it with -m slow -s."""

import multiprocessing
import os
import random
import time

import pytest

from tests.support import runs
from trainers.commands import train
from trainers.devices import init_device
from trainers.distributed.coordinator import StoreCoordinator
from trainers.distributed.peers import Peers
from trainers.run.run_files import saved_steps

KILLS = 100
STEPS = 400


def rank_of_two(config, rank, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_PORT=str(port))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    peers = Peers(StoreCoordinator.connect(timeout=60))
    train.run(config, init_device("cpu", rank, 2), peers, {})
    peers.destroy_process_group()


def start(config):
    port = runs.free_port()
    ranks = [multiprocessing.get_context("fork").Process(target=rank_of_two, args=(config, n, port)) for n in (0, 1)]
    for rank in ranks:
        rank.start()
        time.sleep(0.05)  # A rank that finds no store yet waits for a second.
    return ranks


def finish(config):
    ranks = start(config)
    for rank in ranks:
        rank.join(600)
    assert [rank.exitcode for rank in ranks] == [0, 0]
    return config.folder


def newest(folder):
    return max(saved_steps(folder), default=0)


@pytest.mark.slow
def test_a_hundred_kills_lose_no_step_and_double_none(sft, tmp_path):
    words = [*sft, "engine=mesh", "hw.devices=2", f"train.steps={STEPS}", "optim.schedule=cosine", "optim.lr=1e-3"]
    words += ["checkpoint.every=1", "checkpoint.keep=1", runs.HELD_OUT, "eval.every=7", "eval.max_rows=2"]
    runs.here(tmp_path / "imports", *sft, "train.steps=1")  # The forks then start with all that a run imports.
    began = time.monotonic()
    whole = finish(runs.prepare(tmp_path / "whole", words).config)
    step_seconds = (time.monotonic() - began) / STEPS

    folder, rng = tmp_path / "killed", random.Random(0)
    config = runs.prepare(folder, words).config
    moments = {"at the start": 0, "during a save": 0, "between saves": 0}
    for kill in range(KILLS):
        before = newest(folder)
        ranks = start(config)
        is_early = kill % 10 == 0
        while not is_early and newest(folder) == before and all(rank.is_alive() for rank in ranks):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.5 if is_early else 3 * step_seconds))
        assert all(rank.is_alive() for rank in ranks)
        for rank in rng.sample(ranks, 2):  # One may outlive the other for a moment.
            rank.kill()
            rank.join()
            time.sleep(rng.choice([0, 0.02]))

        assert newest(folder) >= before
        is_saving = any(folder.glob("checkpoints/.*.partial"))
        moments["at the start" if is_early else "during a save" if is_saving else "between saves"] += 1
        if not is_early:
            reported = (folder / "metrics.jsonl").read_text().count("\n") - 1  # The first row is step 0's.
            assert newest(folder) <= reported <= newest(folder) + 2  # One is on its way to the disk, and one waits.

    print(f"{KILLS} kills, up to step {newest(folder)}: {moments}")
    assert moments["during a save"] >= 20
    runs.assert_same(finish(config), whole, tolerance=0)
    assert [row["step"] for row in runs.metrics(folder)] == list(range(STEPS + 1))
    assert [path.name for path in (folder / "checkpoints").iterdir()] == [f"step-{STEPS}"]
