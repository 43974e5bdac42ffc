"""The `launcher`, `slurm` and `sweep` blocks."""

import re
from dataclasses import dataclass
from typing import Any

from trainers.config.keys import (
    MISSING,
    NOT_NEGATIVE,
    PORT,
    POSITIVE,
    Condition,
    Names,
    Rule,
    Syntax,
    has_own_class,
    key,
    one_of,
)


def _under(*launchers: str) -> Condition:
    """Return the condition of a key that only these launchers read. A site's file may hold it under any."""
    return Condition(
        f"launcher={' or '.join(launchers)}",
        lambda config: config.launcher.name in launchers or has_own_class(config.launcher),
        only_if_typed=True,
    )


_SSH = _under("ssh")
_SLURM = _under("slurm")
_STARTS_WORKERS = _under("local", "ssh", "slurm")


@dataclass
class LauncherConfig:
    name: str = key(MISSING, "`launcher=` sets this label.")
    _target_: str = key(MISSING, "A subclass of launchers.base.Launcher.", names=Names.CODE)
    python: str | None = key(None, "The workers' interpreter. By default it is the command's own.", syntax=Syntax.TEXT)
    port: int = key(0, "The port of the rendezvous. 0 takes a free one.", valid=PORT, requires=_STARTS_WORKERS)
    max_restarts: int = key(
        0,
        "After a worker or a node has died or hung, the run restarts from its last checkpoint, at most this often.",
        valid=NOT_NEGATIVE,
        requires=_STARTS_WORKERS,
    )
    grace_seconds: float | None = key(
        None,
        "After SIGTERM or Ctrl-C the run has this long to save and stop. By default it has 120 seconds, and more for "
        "a large checkpoint.",
        valid=POSITIVE,
    )
    hosts: list[str] = key([], "The nodes, each as [user@]host[:port].", requires=_SSH, syntax=Syntax.TEXT_LIST)
    hostfile: str | None = key(
        None, "This file has a host on each line, with `slots=N` if you like.", requires=_SSH, syntax=Syntax.TEXT
    )
    ssh_port: int | None = key(None, "The port of hosts that name none.", valid=PORT, requires=_SSH)
    identity: str | None = key(None, "The file of a private key.", requires=_SSH, syntax=Syntax.TEXT)
    ssh_config: str | None = key(None, "This file is read in place of ~/.ssh/config.", requires=_SSH)
    options: list[str] = key(
        [],
        "These are passed to ssh's -o.",
        valid=Rule("a list of Name=value", lambda options: all(re.match(r"\w+[= ].", option) for option in options)),
        requires=_SSH,
        syntax=Syntax.TEXT_LIST,
    )
    nodes: int | None = key(
        None,
        "The number of nodes. By default it is one, or all of the allocation that the command runs in.",
        valid=POSITIVE,
        requires=_SLURM,
    )
    detach: bool = key(False, "Submit the job, and do not follow it.", requires=_SLURM)


def _sbatch_option(description: str) -> Any:
    return key(None, description, syntax=Syntax.TEXT_WITH_COMMAS)


@dataclass
class SlurmConfig:
    partition: str | None = _sbatch_option("This is sbatch's --partition.")
    account: str | None = _sbatch_option("This is sbatch's --account.")
    qos: str | None = _sbatch_option("This is sbatch's --qos.")
    time: str | None = _sbatch_option("This is sbatch's --time. Quote it in YAML.")
    job_name: str | None = _sbatch_option("The job's name. By default it is the algorithm's.")
    gres: str | None = _sbatch_option(
        "The resources of each node. By default they are hw.devices of hw.gres, and `none` asks for nothing."
    )
    cpus_per_task: int | None = key(
        None,
        "The cores of a node's one task. By default there are 4 for each accelerator, or 1 for each CPU rank.",
        valid=POSITIVE,
    )
    mem: str | None = _sbatch_option("The memory of each node.")
    mem_per_cpu: str | None = _sbatch_option("The memory for each core, in place of slurm.mem.")
    requeue: bool = key(True, "Save shortly before the time limit, and queue the job again.")
    directives: dict[str, str] = key(
        {}, "Any other options of sbatch go here. `true` stands for a bare flag.", syntax=Syntax.TEXT_WITH_COMMAS
    )


@dataclass
class SweepConfig:
    metric: str | None = key(
        None, "This metric ranks the jobs, at their last step. By default it is the held-out reward or loss."
    )
    goal: str | None = key(
        None, "The direction of that metric. The built-in metrics know theirs.", valid=one_of("maximize", "minimize")
    )
    max_jobs: int | None = key(
        None,
        "This many jobs run side by side on this machine. By default all that fit do, or at most 4 on CPUs.",
        valid=POSITIVE,
        requires=_under("local"),
    )
