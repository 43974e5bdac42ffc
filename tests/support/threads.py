"""Ranks as threads of this process, with a real store and real connections on loopback."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch.distributed as dist

from tests.support import runs
from trainers.distributed import store
from trainers.distributed.coordinator import StoreCoordinator
from trainers.distributed.peers import Peers


def on_threads(ranks, function, timeout=30):
    """Return what `function(peers)` gives on each rank."""
    port = runs.free_port()
    _server = store.serve(store.LOOPBACK, port)
    clients = [dist.TCPStore(store.LOOPBACK, port, is_master=False) for _ in range(ranks)]
    everyone = [Peers(StoreCoordinator(rank, ranks, client, timeout)) for rank, client in enumerate(clients)]
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"), ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(function, everyone))
