"""The `hw` block."""

from dataclasses import dataclass
from typing import Any

from trainers.config.keys import MISSING, POSITIVE, Rule, Syntax, key, one_of


def _is_script(entry: Any) -> bool:
    """Return whether an entry of hw.setup_scripts is a path, or a list of alternatives with at least one path."""
    paths = entry if isinstance(entry, list) else [entry]
    return any(paths) and all(path is None or isinstance(path, str) for path in paths)


@dataclass
class HardwareConfig:
    vendor: str = key(
        MISSING,
        "Who makes the devices. It is `auto` until a node has found out.",
        valid=one_of("auto", "cpu", "cuda", "rocm", "dtk", "ascend"),
    )
    device: str = key(MISSING, "What torch calls such a device.", valid=one_of("auto", "cpu", "cuda", "npu"))
    backend: str | None = key(None, "The backend of torch's collectives.")
    devices: int | None = key(None, "The number of devices on each node.", valid=POSITIVE)
    micro_tokens: int = key(
        0,
        "The default of train.micro_tokens on this hardware.",
        needs="language_model",
    )
    kernels: str = key(
        "auto",
        "`auto` takes native kernels where they build and pass their check, and otherwise portable ones, with a "
        "notice. `native` stops rather than fall back. `portable` is plain torch.",
        valid=one_of("auto", "native", "portable"),
    )
    setup_scripts: list[Any] = key(
        [],
        "These are sourced on each node before Python starts. An entry may be a list of alternatives, where null "
        "makes it optional.",
        valid=Rule("a list of paths", lambda scripts: all(map(_is_script, scripts))),
        syntax=Syntax.TEXT_LIST,
    )
    env: dict[str, str] = key({}, "The workers get these environment variables.", syntax=Syntax.VARIABLE)
    network_env: dict[str, str] = key({}, "A run on several nodes also gets these.", syntax=Syntax.VARIABLE)
    interface: str | None = key(
        None, "The network interface between nodes. By default it is one that reaches the first node."
    )
    timeout_minutes: float = key(20.0, "A rank waits this long for others that show no progress.", valid=POSITIVE)
    masks: list[str] = key([], "These variables choose among a node's devices.")
    ports: list[str] = key([], "These variables end in a port that no two jobs of a node may share.")
    preload: list[str] = key([], "The workers preload these shared libraries, given by name.")
    open_files: int | None = key(None, "The workers' limit on open files is raised to this.", valid=POSITIVE)
    typical_gib: float | None = key(None, "A dry run takes a device to have this much memory.", needs="language_model")
    memory_gib: float | None = key(
        None,
        "A run may use this much of a device's memory. By default it may use all.",
        valid=POSITIVE,
        needs="language_model",
    )
    peak_tflops: float | None = key(
        None,
        "The peak for `mfu`. By default it is a known device's 16-bit peak, or else is measured at the start.",
        valid=POSITIVE,
        needs="documents",
    )
    gres: str | None = key(None, "What Slurm calls such a device.")

    @property
    def script_choices(self) -> list[list[str | None]]:
        """Each entry of `setup_scripts` as a list of alternatives."""
        return [entry if isinstance(entry, list) else [entry] for entry in self.setup_scripts]
