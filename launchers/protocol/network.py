"""Finding an address and a port of the first node that all the others reach."""

import contextlib
import ipaddress
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil

from trainers.config.errors import ConfigError

LOOPBACK = "127.0.0.1"
KNOCK_SECONDS = 3


class PortReservation:
    """Holds the rendezvous port until torchrun takes it. Who knocks meanwhile is told the token."""

    def __init__(self, addresses: list[str], port: int, token: str) -> None:
        # This socket never listens. While it is bound, the kernel deals the port to nobody else.
        self._holder = socket.socket()
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            self._holder.bind(("", port))
            self.port = self._holder.getsockname()[1]
            self._listeners = [socket.create_server((address, self.port), backlog=1024) for address in addresses]
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            raise ConfigError(f"Cannot use port {port}: {cause}. Set launcher.port=0 for a free one.") from None
        for listener in self._listeners:
            threading.Thread(target=self._answer, args=[listener, token], daemon=True).start()

    def stop_listening(self) -> None:
        """Stop listening, so that torchrun can."""
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    @staticmethod
    def _answer(listener: socket.socket, token: str) -> None:
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as caller, contextlib.suppress(OSError):
                    caller.sendall(token.encode())


def addresses(interface: str | None) -> list[str]:
    """This node's, the likeliest to serve first. A hostname alone will not do: Debian maps it to 127.0.1.1."""
    own = _interfaces()
    if interface:
        if not (found := [address for address, name in own.items() if name == interface]):
            names = ", ".join(dict.fromkeys(own.values()))
            raise ConfigError(f"hw.interface={interface} has no IPv4 address here. Choose from {names}.")
        return found
    likely = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    with contextlib.suppress(OSError):
        likely.insert(0, socket.gethostbyname(socket.gethostname()))
    ordered = dict.fromkeys([*(address for address in likely if address in own), *own])
    return sorted(ordered, key=lambda address: ipaddress.ip_address(address).is_loopback)


def probe(candidates: list[str], port: int, token: str) -> dict[str, str]:
    """The addresses at which the door answers, each with the one that this node reaches it from."""

    def try_one(address: str) -> str | None:
        with contextlib.suppress(OSError), socket.create_connection((address, port), KNOCK_SECONDS) as door:
            return door.getsockname()[0] if door.recv(len(token)) == token.encode() else None
        return None

    with ThreadPoolExecutor(len(candidates)) as pool:
        return {address: own for address, own in zip(candidates, pool.map(try_one, candidates), strict=True) if own}


def towards(host: str) -> str:
    """This node's address on the way to a host, found without sending anything."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        if not ipaddress.ip_address(own := probe.getsockname()[0]).is_loopback:
            return own
    return addresses(None)[0]


def interface_of(address: str) -> str | None:
    return _interfaces().get(address)


def is_foreign(text: str) -> bool:
    """Return whether the text is an IPv4 address that this node does not have."""
    try:
        return not ipaddress.IPv4Address(text).is_loopback and text not in _interfaces()
    except ValueError:
        return False


def _interfaces() -> dict[str, str]:
    """Names by their IPv4 addresses."""
    listed = psutil.net_if_addrs().items()
    return {one.address: name for name, all_of in listed for one in all_of if one.family == socket.AF_INET}
