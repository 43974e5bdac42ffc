"""dry_run=true: shows what a launcher would start, and starts nothing."""

import os

from launchers import shell
from launchers.base import Launcher
from launchers.job import Job
from launchers.node import environment, folder, torchrun
from launchers.protocol import network
from trainers.config.secrets.redaction import hide
from trainers.config.secrets.scrubbing import scrub
from trainers.config.stored import secrets_of
from trainers.planning import fit


def show(launcher: Launcher) -> None:
    """Print the plan and the launcher's scripts, as shell code without secrets."""
    secrets = secrets_of(launcher.job.config)
    for label, text in _plan(launcher):
        shown = scrub(text, secrets)
        if not shown.isprintable():
            shown = shell.quote(shown)
        launcher.say(f"# {label}: {shown}")
    for title, text in launcher.preview().items():
        launcher.say("")
        for line in [f"# --- {title}", *text.splitlines()]:
            launcher.say(scrub(line, secrets))


def on_each_node(job: Job, nodes: int) -> dict[str, str]:
    """Return the sections on what a node gives its workers. In angle brackets is what only the nodes can tell."""
    argv = torchrun.command(
        job.python,
        nodes=nodes,
        index="<node>" if nodes > 1 else 0,
        devices=job.config.hw.devices or "<all>",
        address="<first node>" if nodes > 1 else network.LOOPBACK,
        port=job.config.launcher.port or "<free port>",
    )
    if not torchrun.is_needed(nodes, job.config.hw.devices):
        argv = [job.python, *torchrun.WORKER]
    return {"Environment of the workers": variables(job, nodes), "Command on each node": f"{shell.join(argv)} <job>"}


def variables(job: Job, nodes: int) -> str:
    """Return shell lines for the variables and limits that the profile would give the workers."""
    hw = job.config.hw
    present = {name: value for name, value in os.environ.items() if name not in environment.PATH_LISTS}
    added = environment.additions(job, present, nodes)
    kept = {name: present[name] for name in hw.env | hw.network_env if name in present and name not in added}
    masked, _ = hide({"hw": {"env": added | kept}}, secrets_of(job.config))
    lines = shell.exports(masked["hw"]["env"], prepended=environment.PATH_LISTS)
    lines += [f"# {library} is looked up and preloaded" for library in hw.preload]
    if hw.open_files:
        lines.append(f"ulimit -n {hw.open_files}")
    if hw.vendor == "auto":
        lines.append("# hw=auto adds the profile of the devices that each node finds")
    return "\n".join(lines)


def _plan(launcher: Launcher) -> list[tuple[str, str]]:
    """Return the lines of the plan, each with its label."""
    job = launcher.job
    config = job.config
    facts = {"algorithm": config.algo.name} if config.command == "train" else {"command": config.command}
    facts["folder"] = str(job.folder)
    saved_step = folder.last_saved_step(job.folder)
    if saved_step is not None:
        facts["folder"] += f", to resume after step {saved_step}"
    facts |= job.notes
    facts |= fit.forecast(config, launcher.devices)
    warnings = [("warning", text) for text in launcher.warnings]
    return [*facts.items(), *warnings]
