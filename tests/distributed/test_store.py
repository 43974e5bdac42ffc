"""The store in which ranks meet: where it listens, and what they compare through it."""

import os
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch.distributed as dist

from launchers.protocol import network
from tests.support import runs
from trainers.config.errors import ConfigError
from trainers.distributed.consistency import check_consistency
from trainers.distributed.coordinator import StoreCoordinator
from trainers.run import versions


def listening_at(port):
    sockets = psutil.Process().net_connections("tcp")
    return [one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN and one.laddr.port == port]


def test_a_reserved_port_listens_only_at_the_addresses_that_it_is_given():
    reservation = network.PortReservation([network.LOOPBACK], 0, "token")
    assert listening_at(reservation.port) == [network.LOOPBACK]
    assert list(network.probe([network.LOOPBACK], reservation.port, "token")) == [network.LOOPBACK]
    with pytest.raises(ConfigError, match="Address already in use"):
        network.PortReservation([network.LOOPBACK], reservation.port, "token")
    reservation.stop_listening()
    assert not listening_at(reservation.port)


def test_a_platforms_one_node_keeps_its_store_on_loopback(monkeypatch):
    port = runs.free_port()
    for name, value in {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": socket.gethostname(), "MASTER_PORT": port}.items():
        monkeypatch.setenv(name, str(value))
    coordinator = StoreCoordinator.connect(60)
    assert listening_at(port) == [network.LOOPBACK] and coordinator.store.add("works", 1) == 1


def test_an_answer_in_the_store_is_never_unpickled():
    store = dist.HashStore()
    store.set("answer/1", pickle.dumps(["an answer", None]))
    with pytest.raises(ValueError):
        StoreCoordinator(1, 2, store).run_on_main_process(os.getcwd)


@pytest.mark.parametrize(
    ("function", "change", "message"),
    [
        ("code_digests", {"trainers/loop.py": "0"}, r"Rank 1 has other code than rank 0, in trainers/loop.py\."),
        ("installed", {"transformers": "5.0"}, r"Rank 1 has transformers 5.0, and rank 0 has 5\."),
    ],
)
def test_a_platforms_nodes_must_have_the_same_code_and_libraries(function, change, message, sft, monkeypatch):
    config, store, node = runs.job(*sft).config, dist.HashStore(), threading.local()
    found = getattr(versions, function)()
    assert change.keys() <= found.keys()
    monkeypatch.setattr(versions, function, lambda: found | change if node.rank else found)

    def start(rank):
        node.rank = rank
        with pytest.raises(ConfigError, match=message):
            check_consistency(config, StoreCoordinator(rank, 2, store, timeout=60), speaks_for_node=True)

    with ThreadPoolExecutor() as pool:
        list(pool.map(start, (0, 1)))
