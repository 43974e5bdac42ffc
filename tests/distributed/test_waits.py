"""Long waits on the store: what ends them, and what they ask of it."""

import threading
import time

import pytest
import torch.distributed as dist

from tests.support.threads import on_threads
from trainers.config.errors import Crash
from trainers.distributed import coordinator
from trainers.distributed.coordinator import PeerFailed


def test_a_rank_that_waits_asks_only_for_heartbeats_and_leaves_the_store_to_its_other_threads(monkeypatch, capfd):
    keys, add, has_written = [], dist.Store.add, threading.Event()
    monkeypatch.setattr(dist.Store, "add", lambda store, key, amount: keys.append(key) or add(store, key, amount))

    def meet(peers):
        if peers.rank == 0:
            threading.Timer(0.2, lambda: (peers.coordinator.store.set("letter", "a"), has_written.set())).start()
        else:
            assert has_written.wait(10)
            time.sleep(0.9)
        peers.barrier()
        return peers.coordinator.pop_wait_seconds()

    seconds, _ = on_threads(2, meet)
    assert seconds > 1 and keys.count("arrivals") == 2 and len(keys) <= 4 + 4 * seconds
    assert "c10d" not in capfd.readouterr().err


def test_keys_do_not_pile_up():
    def work(peers):
        own, counts = peers.coordinator, []
        for step in range(6):
            assert own.run_on_main_process(lambda step=step: step) == step
            assert own.first_of(f"at {step}" if peers.rank == 1 else None) == f"at {step}"
            assert own.count_off("odd" if peers.rank % 2 else "even")[1] == 2 - peers.rank % 2
            own.new_shared_counter()()
            own.barrier()
            counts.append(own.store.num_keys())
            own.barrier()
        return counts

    for counts in on_threads(3, work):
        assert max(counts) <= 6  # the arrivals, heartbeats and stops, a counter, and the latest two barriers


def test_a_wait_outlasts_the_timeout_while_a_rank_works_and_then_names_the_silent_one(monkeypatch):
    monkeypatch.setattr(coordinator, "NOTE_SECONDS", 0)

    def wait(peers):
        peers.coordinator.peer_timeout = 1
        if peers.rank == 1:
            with peers.busy(has_timeout=True):
                time.sleep(1.5)
        peers.barrier()
        if peers.rank == 0:
            with pytest.raises(Crash, match="Rank 1 has made no progress"):
                peers.barrier()

    on_threads(2, wait, timeout=0.5)


def test_a_rank_that_waits_in_a_busy_block_sends_no_heartbeats(monkeypatch):
    monkeypatch.setattr(coordinator, "_process_activity", time.monotonic)

    def wait(peers):
        if peers.rank == 1:
            time.sleep(1)
        with peers.busy():
            peers.barrier()
        return peers.coordinator.heartbeat_count()

    assert max(on_threads(2, wait, timeout=0.5)) <= 4  # It would have sent twenty.


def test_a_failure_calls_ranks_out_of_their_waits_and_they_can_meet_again():
    def fail(peers):
        peers.barrier()
        if peers.rank > 0:
            with pytest.raises(PeerFailed, match="mine"):
                peers.barrier() if peers.rank == 1 else peers.run_on_main_process(str)
        assert peers.coordinator.rendezvous_after_error("here", KeyError("mine"))
        return peers.coordinator.first_of("again" if peers.rank == 2 else None), peers.run_on_main_process(lambda: 7)

    assert on_threads(3, fail) == [("again", 7)] * 3
