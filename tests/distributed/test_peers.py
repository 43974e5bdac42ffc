"""Numbers and objects between ranks: what arrives, and what that costs each of them."""

import math
import pickle
from collections import Counter

import pytest

from tests.support.threads import on_threads
from trainers.distributed.links import HostLinks


@pytest.mark.parametrize("ranks", [2, 3, 6])
def test_numbers_are_reduced_in_float64_with_keys_that_some_ranks_lack(ranks, monkeypatch):
    monkeypatch.delattr(pickle, "dumps")

    def reduce(peers):
        own = {"all": 2**40 + peers.rank, f"only\n{peers.rank}": -0.1, "bad": math.inf} if peers.rank else {}
        flags = [peers.any(peers.rank == ranks - 1), peers.any(False)]
        return peers.all_reduce_dict(own), peers.all_reduce_max(own), peers.all_reduce_dict({}), flags

    others = {f"only\n{rank}": -0.1 for rank in range(1, ranks)} | {"bad": math.inf}
    sums = others | {"all": sum(2**40 + rank for rank in range(1, ranks))}
    largest = others | {"all": 2**40 + ranks - 1}
    assert on_threads(ranks, reduce) == [(sums, largest, {}, [True, False])] * ranks


def test_a_data_parallel_group_hears_only_its_own_ranks():
    def talk(world):
        peers = world.data_parallel(tp=2, pp=1)
        passed_on = peers.exchange_objects({(peers.rank + 1) % 3: world.rank}, [(peers.rank - 1) % 3])
        gathered = peers.all_gather_object([world.rank])
        return peers.sum(world.rank), gathered, peers.broadcast_object(2, world.rank), passed_on

    for rank, found in enumerate(on_threads(6, talk)):
        group = range(rank % 2, 6, 2)
        passed_on = {(rank // 2 - 1) % 3: (rank - 2) % 6}
        assert found == (sum(group), [[member] for member in group], group[2], passed_on)


def test_no_rank_sends_more_for_a_sum_as_ranks_are_added(monkeypatch):
    sent, exchange = Counter(), HostLinks.exchange

    def counted(links, outgoing, sources):
        sent[links] += sum(map(len, outgoing.values()))
        return exchange(links, outgoing, sources)

    monkeypatch.setattr(HostLinks, "exchange", counted)
    on_threads(2, lambda peers: peers.sum(1))
    (one_message,) = set(sent.values())
    assert on_threads(12, lambda peers: peers.sum(1)) == [12] * 12
    assert max(sent.values()) == 3 * one_message
