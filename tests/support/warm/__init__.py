"""Warm starts: torchrun and the workers are forked from a server that has already imported the libraries.

Importing torch and transformers takes a worker five seconds, and training a tiny model takes it one. So under
`environment()` such a process hands its arguments, variables and streams to a server (`sitecustomize.py`), passes
signals on to the fork that runs in its place (`fork_server.py`), and ends as that ends. The ranks are still processes
of their own, and each imports this project's code anew.

The forks do not descend from the command. A test of who dies with whom therefore runs with `env=COLD`.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent
SOCKETS = "WARM_SOCKETS"  # This variable names the folder of the servers' sockets.
COLD = {SOCKETS: ""}


def environment(root):
    """Return the variables under which Python finds the project in `root`, and starts warm."""
    return {"PYTHONPATH": os.pathsep.join([str(root), str(FOLDER)])}


@contextlib.contextmanager
def on_this_machine():
    """Serve even and odd ranks apart: forks share their seed of `hash`, and no run may rely on that."""
    with tempfile.TemporaryDirectory(prefix="warm-") as sockets:
        os.environ[SOCKETS] = sockets
        with server(parity=0), server(parity=1):
            yield


@contextlib.contextmanager
def server(parity=0, under=()):
    """Run a server, which imports nothing until it is first asked. `under` puts it on a machine of the cluster."""
    machine = subprocess.check_output([*under, "readlink", "/proc/self/ns/uts"], text=True).strip()
    path = Path(os.environ[SOCKETS], f"{machine}-{parity}")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        argv = [*under, sys.executable, "-u", FOLDER / "fork_server.py", str(listener.fileno())]
        # Python notes whether its output can seek, and that of the forks will be a pipe.
        process = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[listener.fileno()], start_new_session=True
        )
    with process:  # Leaving closes its input, which ends it.
        try:
            yield
        finally:
            path.unlink()
