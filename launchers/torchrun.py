"""A node's workers: started, watched and stopped."""

import functools
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainers.config import handoff

GRACE_SECONDS = 40  # torchrun itself kills its workers after 30
WORKER = ("-m", "trainers.worker")


def command(python: str, nodes: int, index: object, devices: object, address: str, port: object) -> list[str]:
    """A static rendezvous: the first node has rank 0, and no hostname is looked up."""
    return [
        *(python, "-m", "torch.distributed.run"),  # the `torchrun` on PATH may be another environment's
        *(f"--nnodes={nodes}", f"--node-rank={index}", f"--nproc-per-node={devices}"),
        *(f"--master-addr={address}", f"--master-port={port}"),
        *WORKER,
    ]


def start(argv: Sequence[str], env: Mapping[str, str], log: Path) -> subprocess.Popen[bytes]:
    """Workers report their own errors. torchrun's account of them, a traceback, goes to `log`."""
    with log.open("a") as stderr:
        return subprocess.Popen(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            stderr=stderr,
            start_new_session=True,  # so that a signal reaches it once, from here
            preexec_fn=functools.partial(handoff.die_with_parent, signal.SIGTERM),
        )


def stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()  # its workers die with it
        process.wait()
