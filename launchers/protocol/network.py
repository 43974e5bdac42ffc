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
PROBE_SECONDS = 3


class PortReservation:
    """Holds the rendezvous port until torchrun takes it, and meanwhile answers each connection with the token."""

    def __init__(self, addresses: list[str], port: int, token: str) -> None:
        # This socket never listens. While it is bound, the kernel gives the port to nobody else.
        self._placeholder = socket.socket()
        self._placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            self._placeholder.bind(("", port))
            _, self.port = self._placeholder.getsockname()
            self._listeners = [socket.create_server((address, self.port), backlog=1024) for address in addresses]
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            raise ConfigError(f"Cannot use port {port}: {cause}. Set launcher.port=0 for a free one.") from None
        for listener in self._listeners:
            threading.Thread(target=self._answer, args=[listener, token], daemon=True).start()

    def stop_listening(self) -> None:
        """Let torchrun listen on the port. It stays reserved."""
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    @staticmethod
    def _answer(listener: socket.socket, token: str) -> None:
        with contextlib.suppress(OSError):  # The listener has been closed.
            while True:
                connection, _ = listener.accept()
                with connection, contextlib.suppress(OSError):
                    connection.sendall(token.encode())


def probe(candidates: list[str], port: int, token: str) -> dict[str, str]:
    """Return the candidates at which the reservation answers, each with this node's address on the way there."""

    def source_address(candidate: str) -> str | None:
        with contextlib.suppress(OSError), socket.create_connection((candidate, port), PROBE_SECONDS) as connection:
            if connection.recv(len(token)) == token.encode():
                return connection.getsockname()[0]
        return None

    with ThreadPoolExecutor(len(candidates)) as pool:
        sources = list(pool.map(source_address, candidates))
    return {candidate: source for candidate, source in zip(candidates, sources, strict=True) if source}


def addresses(interface: str | None) -> list[str]:
    """Return this node's addresses, the likeliest to be reachable first, or only those of the interface.

    The hostname alone will not do, since Debian maps it to 127.0.1.1.
    """
    interfaces = _interfaces()
    if interface:
        found = [address for address, name in interfaces.items() if name == interface]
        if not found:
            names = ", ".join(dict.fromkeys(interfaces.values()))
            raise ConfigError(f"hw.interface={interface} has no IPv4 address here. Choose from {names}.")
        return found

    likely = []
    with contextlib.suppress(OSError):
        likely.append(socket.gethostbyname(socket.gethostname()))
    likely += os.environ.get("SSH_CONNECTION", "").split()[2:3]  # The address at which ssh has reached this node.
    ordered = [address for address in dict.fromkeys([*likely, *interfaces]) if address in interfaces]
    return sorted(ordered, key=lambda address: ipaddress.ip_address(address).is_loopback)


def address_towards(host: str) -> str:
    """Return this node's address on the way to a host. Nothing is sent."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.connect((host, 1))
        address, _ = udp.getsockname()
        if not ipaddress.ip_address(address).is_loopback:
            return address
    return addresses(interface=None)[0]


def interface_of(address: str) -> str | None:
    return _interfaces().get(address)


def is_foreign(text: str) -> bool:
    """Return whether the text is an IPv4 address that this node does not have."""
    try:
        return not ipaddress.IPv4Address(text).is_loopback and text not in _interfaces()
    except ValueError:
        return False


def _interfaces() -> dict[str, str]:
    """Return the names of this node's interfaces, by their IPv4 addresses."""
    names = {}
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family == socket.AF_INET:
                names[entry.address] = name
    return names
