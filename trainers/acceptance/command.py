"""Which parts the acceptance run has on this machine, and how each is started."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from launchers import preview, shell
from launchers.control.link import Route
from launchers.control.supervisor import Crew
from launchers.job import Job
from launchers.local import Local
from launchers.node import environment, hardware
from launchers.node.folder import make_logs
from trainers.acceptance import shapes
from trainers.acceptance.runner import Part, run_parts
from trainers.config.errors import ConfigError
from trainers.config.loading.arguments import key_of
from trainers.config.loading.words import plain
from trainers.run import run_folder
from trainers.run.handoff import Mailbox

ENGINES = ("ddp", "zero2", "zero3", "mesh")
PASSED_ON = ("hw", "launcher.python", "launcher.port", "train.precision")  # keys, and blocks of keys
OWN = ("command", "launcher", "output_dir", "dry_run")


class Check(NamedTuple):
    function: str  # MODULE.NAME in this package
    argument: str = ""
    limit_seconds: float = 300  # several times what a sound machine needs


def checks(is_cpu: bool) -> dict[str, Check]:
    """Return the parts by their names, in the order in which they run."""
    parts = {
        "doctor": Check("training.doctor"),
        "kernels": Check("native.compare", limit_seconds=480),  # Triton compiles for each shape.
        "learning": Check("training.learn"),
        **{f"engine {engine}": Check("training.agree", engine) for engine in ENGINES},
        "resume": Check("training.resume"),
    }
    for model in shapes.ON_A_CPU if is_cpu else shapes.ON_AN_ACCELERATOR:
        parts[f"decoding {model}"] = Check("speed.decoding", model)
        parts[f"update {model}"] = Check("speed.update", model)
    return parts


def run(job: Job, overrides: Sequence[str]) -> None:
    """Accept the machine that `job`, a `doctor`'s, would run on. `overrides` are as they were typed."""
    words = [*job.flags, *_settings_to_pass_on(job, overrides)]
    if job.config.dry_run:
        print(f"# parts: {', '.join(checks(job.config.hw.vendor == 'cpu'))}")
        preview.show(Local(job))
        return
    (node,) = Crew(job, [Route.here(job)], print).look()
    hw = job.config.hw
    if hw.vendor == "auto":
        hardware.apply_profile(job.config, node.vendor)
    hw.devices = node.devices

    # Given an output_dir, `doctor` works in a folder within it.
    root = job.folder.parent if job.folder.name == job.config.command else job.folder
    job.config.output_dir = str(root)
    work = Path(tempfile.mkdtemp(prefix="acceptance-", dir=make_logs(root)))  # A run of an earlier one would resume.
    Mailbox(work).write_job(job.config, {})
    parts = []
    for name, check in checks(hw.device == "cpu").items():
        folder = work / name.replace(" ", "-")
        argv = ["-m", "trainers.acceptance.part", check.function, check.argument, str(folder), *words]
        script = "\n".join(["{", *shell.boot(job, shell.join(argv)), "}", ""])
        parts.append(Part(name, script, folder, check.limit_seconds))

    env = job.environment()
    env |= environment.additions(job, env, nodes=1) | {"HF_HUB_OFFLINE": "1"}
    print(f"Accepting {node.devices} x {node.vendor}, in {len(parts)} parts.", flush=True)
    facts = {"vendor": node.vendor, "devices": node.devices, "versions": node.versions}
    run_folder.set_aside(root, "acceptance", [root / "acceptance.json"])
    run_parts(parts, env, root / "acceptance.json", facts)


def _settings_to_pass_on(job: Job, overrides: Sequence[str]) -> list[str]:
    if job.config.launcher.name != "local":
        raise ConfigError("--acceptance tests the machine that it is typed on. Run it on a node, without launcher=.")
    words = ["launcher=local"]  # The site's file may name another.
    for override in overrides:
        key = key_of(override)
        if key in PASSED_ON or key.partition(".")[0] in PASSED_ON:
            words.append(plain(override))
        elif key not in OWN:
            raise ConfigError(f"{key} has no effect with --acceptance, which brings its own runs. Leave it out.")
    return words
