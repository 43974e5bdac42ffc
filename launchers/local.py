"""launcher=local: torchrun on this machine."""

import functools
import os
import shlex
import signal
import socket
import subprocess
import uuid

from launchers.job import Job
from trainers.config import handoff
from trainers.config.errors import ConfigError, RunError

_LOOPBACK = "127.0.0.1"
_GRACE_SECONDS = 40  # torchrun itself kills its workers after 30


def launch(job: Job) -> None:
    _check_port(job.config.launcher.port)
    # Workers report their own errors. torchrun's account of them, a traceback, goes to a file.
    log = handoff.logs_dir(job.folder) / "torchrun.log"
    with log.open("a") as stderr:
        torchrun = subprocess.Popen(
            command(job),
            env=os.environ | job.env,
            stdin=subprocess.DEVNULL,
            stderr=stderr,
            start_new_session=True,  # so that Ctrl-C reaches it once, from here
            preexec_fn=functools.partial(handoff.die_with_parent, signal.SIGTERM),
        )
    try:
        status = torchrun.wait()
    except KeyboardInterrupt:
        _stop(torchrun)
        folder = shlex.quote(str(job.folder))
        raise KeyboardInterrupt(f"To go on from the last checkpoint, rerun with output_dir={folder}") from None
    if status == 0:
        return
    if error := handoff.first_error(job.folder):
        message, exit_status = error
        raise (ConfigError if exit_status == ConfigError.exit_status else RunError)(message)
    raise RunError(f"A worker ended without a word, as when memory runs out. See {log} and the logs beside it.")


def command(job: Job) -> list[str]:
    return [
        *(job.python, "-m", "torch.distributed.run"),  # the `torchrun` on PATH may be another environment's
        "--nnodes=1",
        f"--nproc-per-node={job.config.hw.devices}",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={_LOOPBACK}:{job.config.launcher.port}",
        f"--rdzv-id={uuid.uuid4().hex}",
        "--rdzv-conf=is_host=1",
        f"--local-addr={_LOOPBACK}",
        *("-m", "trainers.worker", str(job.folder)),
    ]


def _check_port(port: int) -> None:
    try:
        socket.create_server((_LOOPBACK, port)).close()
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise ConfigError(f"Cannot use port {port}: {cause}. Set launcher.port=0 for a free one.") from None


def _stop(torchrun: subprocess.Popen[bytes]) -> None:
    torchrun.terminate()
    try:
        torchrun.wait(_GRACE_SECONDS)
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        torchrun.kill()  # its workers die with it
        torchrun.wait()
