"""dry_run=true."""

import copy
import os

import psutil

from launchers import environment, shell, torchrun
from launchers.base import Launcher
from launchers.job import Job
from trainers.config import memory
from trainers.config.hidden import HIDDEN, is_secret
from trainers.config.layout import check_mesh, describe
from trainers.config.relevance import ONLINE
from trainers.config.shape import find_shape


def show(launcher: Launcher) -> None:
    job = launcher.job
    facts = {"algorithm": job.config.algo.name, "folder": str(job.folder), **job.notes, **memory_facts(launcher)}
    for label, text in facts.items():
        launcher.say(f"# {label}: {shell.quote(text) if not text.isprintable() else text}")
    for title, text in launcher.preview().items():
        launcher.say("")
        for line in [f"# --- {title}", *text.splitlines()]:
            launcher.say(line)


def memory_facts(launcher: Launcher) -> dict[str, str]:
    """By the profile's typical device, and by the keys where the data would tell the lengths."""
    config = copy.deepcopy(launcher.job.config)
    hw, data = config.hw, config.data
    if config.command != "train" or config.algo.kind == "custom":
        return {}
    if hw.vendor == "auto":
        return {"memory": "not estimated under hw=auto; name a profile, such as hw=cuda8"}
    if not (shape := find_shape(config.model, may_ask_hub=True)):
        return {"memory": "not estimated, since the model's config.json cannot be had"}
    devices = launcher.devices or hw.devices or 1
    check_mesh(config.engine, launcher.devices, shape)
    gib = hw.memory_gib or hw.typical_gib or psutil.virtual_memory().total / (hw.devices or 1) / memory.GIB
    is_online = config.algo.kind in ONLINE
    longest = (
        (data.max_length or 512) + config.rollout.max_new_tokens
        if is_online
        else data.max_length or min(shape.context or 4096, 4096)
    )
    precision = config.train.precision.replace("auto", "fp32" if hw.device == "cpu" else "bf16")
    line, warning = memory.settle(
        memory.Load(
            config, shape, longest, max(devices, config.engine.tp * config.engine.pp), precision, gib * memory.GIB
        )
    )
    facts = {
        "engine": f"{describe(config.engine)} on {devices} x {hw.vendor}",
        "memory": f"{line}, for sequences of {longest} tokens",
    }
    return facts | ({"warning": warning} if warning else {})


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
    shown = {name: HIDDEN if is_secret(["hw", "env", name], value) else value for name, value in (added | kept).items()}
    lines = shell.exports(shown, environment.PATH_LISTS)
    lines += [f"# {library} is looked up and preloaded" for library in hw.preload]
    lines += [f"ulimit -n {hw.open_files}"] if hw.open_files else []
    lines += ["# hw=auto adds the profile of the devices that each node finds"] if hw.vendor == "auto" else []
    return "\n".join(lines)
