"""Which parts the acceptance run has on this machine, and how each is started."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from launchers import preview, shell
from launchers.control.supervisor import Supervisor
from launchers.control.transport import NodeCommand
from launchers.job import Job
from launchers.local import Local
from launchers.node import environment, hardware
from launchers.node.folder import make_logs
from trainers.acceptance import shapes
from trainers.acceptance.runner import Part, run_parts
from trainers.config.errors import ConfigError
from trainers.config.loading.grammar import key_of
from trainers.config.loading.override_text import plain
from trainers.run import run_folder
from trainers.run.handoff import Mailbox

ENGINES = ("ddp", "zero2", "zero3", "mesh")
FORWARDED_KEYS = ("hw", "launcher.python", "launcher.port", "train.precision")  # Each part's commands get these.
COMMAND_KEYS = ("command", "launcher", "output_dir", "dry_run")  # The acceptance run reads these itself.


class Check(NamedTuple):
    """The function that a part's process calls."""

    function: str  # MODULE.NAME, within this package.
    argument: str = ""
    limit_seconds: float = 300  # Several times what a sound machine needs.


def checks(is_cpu: bool) -> dict[str, Check]:
    """Return the parts by their names, in the order in which they run."""
    parts = {
        "doctor": Check("training.doctor"),
        "kernels": Check("native.compare", limit_seconds=480),  # Triton compiles for each shape.
        "learning": Check("training.learn"),
    }
    for engine in ENGINES:
        parts[f"engine {engine}"] = Check("training.agree", engine)
    parts["resume"] = Check("training.resume")
    models = shapes.CPU_MODELS if is_cpu else shapes.ACCELERATOR_MODELS
    for model in models:
        parts[f"decoding {model}"] = Check("speed.decoding", model)
        parts[f"update {model}"] = Check("speed.update", model)
    return parts


def run(job: Job, overrides: Sequence[str]) -> None:
    """Run all parts on this machine. `job` is that of `doctor`, and `overrides` are as they were typed."""
    arguments = job.flags + _forwarded_overrides(job, overrides)
    if job.config.dry_run:
        print(f"# parts: {', '.join(checks(job.config.hw.vendor == 'cpu'))}")
        preview.show(Local(job))
        return
    (node,) = Supervisor(job, [NodeCommand.local(job)], print).inspect_nodes()
    hw = job.config.hw
    if hw.vendor == "auto":
        hardware.apply_profile(job.config, node.vendor)
    hw.devices = node.devices

    # Given an output_dir, `doctor` works in a folder within it.
    root = job.folder.parent if job.folder.name == job.config.command else job.folder
    job.config.output_dir = str(root)
    # The folder is new each time, since the runs of an earlier acceptance would resume.
    work = Path(tempfile.mkdtemp(prefix="acceptance-", dir=make_logs(root)))
    Mailbox(work).write_job(job.config, {})
    parts = [_part(job, name, check, work, arguments) for name, check in checks(hw.device == "cpu").items()]

    env = job.environment()
    env |= environment.additions(job, env, nodes=1)
    env["HF_HUB_OFFLINE"] = "1"
    print(f"Accepting {node.devices} x {node.vendor}, in {len(parts)} parts.", flush=True)
    facts = {"vendor": node.vendor, "devices": node.devices, "versions": node.versions}
    report = root / "acceptance.json"
    run_folder.set_aside(root, "acceptance", [report])
    run_parts(parts, env, report, facts)


def _part(job: Job, name: str, check: Check, work: Path, arguments: list[str]) -> Part:
    folder = work / name.replace(" ", "-")
    argv = ["-m", "trainers.acceptance.part", check.function, check.argument, str(folder), *arguments]
    script = shell.as_block(shell.boot(job, shell.join(argv)))
    return Part(name, script, folder, check.limit_seconds)


def _forwarded_overrides(job: Job, overrides: Sequence[str]) -> list[str]:
    """Return the overrides for the parts' commands. Raise ConfigError for one that nothing would read."""
    if job.config.launcher.name != "local":
        raise ConfigError("--acceptance tests the machine that it is typed on. Run it on a node, without launcher=.")
    forwarded = ["launcher=local"]  # The site's file may name another.
    for override in overrides:
        key = key_of(override)
        block = key.partition(".")[0]
        if key in FORWARDED_KEYS or block in FORWARDED_KEYS:
            forwarded.append(plain(override))
        elif key not in COMMAND_KEYS:
            raise ConfigError(f"{key} has no effect with --acceptance, which brings its own runs. Leave it out.")
    return forwarded
