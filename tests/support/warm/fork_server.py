"""Imports the libraries once, and forks for each process that asks. It imports none of this project's code."""

import contextlib
import functools
import gc
import importlib
import json
import os
import resource
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading

LIBRARIES = (
    "torch.distributed.run",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "hydra",
    "pandas",
    "peft",
    "pyarrow.json",
    "rich.console",
)
# The libraries read these as they load, so a process that has other values must load them itself.
READ_AT_IMPORT = ("HF_ENDPOINT", "HF_HOME", "HF_HUB_", "LD_PRELOAD", "OMP_", "TRANSFORMERS_")


def serve(listener):
    """Return a connection in a new fork, for each that comes. The server itself ends when its input closes."""
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        connection, _ = listener.accept()
        import_libraries()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Linux then reaps the forks.
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


@functools.cache
def import_libraries():
    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


def read_at_import(env):
    return {name: value for name, value in env.items() if name.startswith(READ_AT_IMPORT)}


def answer(connection):
    """Fork once more: the child runs the module, and this process stays to tell the client how that ended."""
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection, connection.makefile() as lines:
        request = json.loads(lines.readline())
        if read_at_import(request["env"]) != read_at_import(os.environ):
            os._exit(0)
        child = os.fork()
        if child:
            threading.Thread(target=pass_on_signals, args=(lines, child)).start()
            report_the_end(connection, child)
    take_the_place_of(request, streams)
    runpy.run_module(request["argv"][0], run_name="__main__", alter_sys=True)


def pass_on_signals(lines, child):
    with contextlib.suppress(OSError):
        for number in lines:
            os.kill(child, int(number))
    with contextlib.suppress(ProcessLookupError):
        os.kill(child, signal.SIGKILL)  # The client was killed.


def report_the_end(connection, child):
    with contextlib.suppress(OSError):
        connection.sendall(b"started\n")
    _, status = os.waitpid(child, 0)
    with contextlib.suppress(OSError):
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))
    os._exit(0)


def take_the_place_of(request, streams):
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    os.sched_setaffinity(0, request["cores"])
    # Where ranks share a core, gloo's thread wakes in place of the one that has its lock, and spins for its whole turn.
    # Under this policy a thread that wakes waits for the one that runs.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    for kind, limits in request["limits"]:
        resource.setrlimit(kind, limits)
    sys.argv[:] = request["argv"]
    sys.path[:] = [request["cwd"], *request["path"]]
    tempfile.tempdir = None  # It was read from the server's TMPDIR.


if __name__ == "__main__":
    answer(serve(socket.socket(fileno=int(sys.argv[1]))))
