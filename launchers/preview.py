"""dry_run=true."""

import os

from launchers import shell
from launchers.base import Launcher
from launchers.job import Job
from launchers.node import environment, torchrun
from trainers.config.hidden import hide, scrub
from trainers.config.loading.compose import secrets_of
from trainers.planning import fit
from trainers.run import run_files


def show(launcher: Launcher) -> None:
    job, estimate = launcher.job, fit.forecast(launcher.job.config, launcher.devices)
    config, saved = job.config, run_files.saved_steps(job.folder)
    secrets = secrets_of(config)
    facts = {"algorithm": config.algo.name} if config.command == "train" else {"command": config.command}
    facts["folder"] = str(job.folder) + (f", to resume after step {saved[-1]}" if saved else "")
    for label, text in [*(facts | job.notes | estimate).items(), *(("warning", text) for text in launcher.warnings)]:
        shown = scrub(text, secrets)
        launcher.say(f"# {label}: {shown if shown.isprintable() else shell.quote(shown)}")
    for title, text in launcher.preview().items():
        launcher.say("")
        for line in [f"# --- {title}", *text.splitlines()]:
            launcher.say(scrub(line, secrets))


def on_each_node(job: Job, nodes: int) -> dict[str, str]:
    """What a node gives its workers. In angle brackets is what only the nodes can tell."""
    hw = job.config.hw
    index, address = ("<node>", "<first node>") if nodes > 1 else (0, "127.0.0.1")
    argv = torchrun.command(
        job.python, nodes, index, hw.devices or "<all>", address, job.config.launcher.port or "<free port>"
    )
    return {"Environment of the workers": variables(job, nodes), "Command on each node": f"{shell.join(argv)} <job>"}


def variables(job: Job, nodes: int) -> str:
    hw = job.config.hw
    present = {name: value for name, value in os.environ.items() if name not in environment.PATH_LISTS}
    added = environment.additions(job, present, nodes)
    kept = {name: present[name] for name in hw.env | hw.network_env if name in present and name not in added}
    shown = hide({"hw": {"env": added | kept}}, secrets_of(job.config))[0]["hw"]["env"]
    lines = shell.exports(shown, environment.PATH_LISTS)
    lines += [f"# {library} is looked up and preloaded" for library in hw.preload]
    lines += [f"ulimit -n {hw.open_files}"] if hw.open_files else []
    lines += ["# hw=auto adds the profile of the devices that each node finds"] if hw.vendor == "auto" else []
    return "\n".join(lines)
