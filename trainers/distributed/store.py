"""The key-value store in which ranks find each other.

It has no password, and torch would have it listen on every interface. So we open it first, on one address, and torch
then finds it open. What is read from it is only ever taken as JSON, text or a number.
"""

import contextlib
import ipaddress
import os
import socket
import threading
from datetime import timedelta

import torch.distributed as dist

LOOPBACK = "127.0.0.1"
LONGEST_WAIT = timedelta(days=20)  # torch counts a timeout in milliseconds, in 32 bits.


class KeyWait:
    """Waits for a key in a thread of its own, so that the caller can take signals and give up.

    A series of short waits would do that too, but torch logs a warning for each one that runs out.
    """

    def __init__(self, client: dist.Store, key: str) -> None:
        """Nothing else can use the client until the key is there."""
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._wait, args=(client, key), daemon=True)
        self._thread.start()

    def is_over(self, within_seconds: float) -> bool:
        """Return whether the key has come by then. Raise the store's error if it has had one."""
        self._thread.join(within_seconds)
        if self._thread.is_alive():
            return False
        if self._error:
            raise self._error
        return True

    def _wait(self, client: dist.Store, key: str) -> None:
        try:
            client.wait([key], LONGEST_WAIT)
        except Exception as error:  # The caller's thread raises it.
            self._error = error


def serve(address: str, port: int) -> dist.Store:
    """Open the store. While the result lives, torch uses this server when it is asked for one on that port."""
    listener = socket.create_server((address, port), backlog=socket.SOMAXCONN)
    return dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


def join(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """Return the store that the environment names, this worker's rank, and the number of ranks."""
    has_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    _server = None if has_torchrun else _serve_for_platform()  # It must live until the rendezvous has found it.
    return next(dist.rendezvous("env://", timeout=timeout))


def _serve_for_platform() -> dist.Store | None:
    """Open the store on rank 0, unless nothing tells at which address the other nodes will call."""
    is_one_node = os.environ["WORLD_SIZE"] == os.environ.get("LOCAL_WORLD_SIZE", "1")
    if is_one_node:
        os.environ["MASTER_ADDR"] = LOOPBACK
    if int(os.environ["RANK"]) != 0:
        return None
    with contextlib.suppress(OSError):  # The address may be a proxy's, or IPv6.
        address = socket.gethostbyname(os.environ["MASTER_ADDR"])
        if is_one_node or not ipaddress.ip_address(address).is_loopback:
            return serve(address, int(os.environ["MASTER_PORT"]))
    return None
