"""What each node reports before any worker starts, and whether the nodes can train together."""

import contextlib
import hashlib
import importlib.metadata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import launchers
import trainers
from trainers.config.errors import ConfigError
from trainers.config.inputs import differing

LIBRARIES = ("torch", "transformers", "peft", "deepspeed")


@dataclass(frozen=True)
class Survey:
    vendor: str
    devices: int
    first_device: int
    versions: dict[str, str]
    inputs: dict[str, str]  # digests, by `key=value`
    warnings: list[str]
    addresses: list[str]  # these two on the first node only
    port: int


def code_digests() -> dict[str, str]:
    roots = [Path(str(package.__file__)).parent for package in (launchers, trainers)]
    sources = ("*.py", "*.[ch]")
    files = {path.relative_to(root.parent): path for root in roots for kind in sources for path in root.rglob(kind)}
    return {str(name): hashlib.sha256(path.read_bytes()).hexdigest()[:8] for name, path in sorted(files.items())}


def versions() -> dict[str, str]:
    found = {}
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def check_code(name: str, digests: Mapping[str, str]) -> None:
    if odd := differing(code_digests(), digests):
        more = f" and {len(odd) - 1} more" if len(odd) > 1 else ""
        raise ConfigError(f"{name} has other code than this machine, in {odd[0]}{more}. Install the same on each.")


def check_alike(names: Sequence[str], surveys: Sequence[Survey], own_inputs: Mapping[str, str]) -> None:
    """The launcher's machine need not have the inputs. Those that it has must be the nodes'."""
    first = surveys[0]
    for name, survey in zip(names, surveys, strict=True):
        if survey.vendor != first.vendor:
            raise ConfigError(
                f"{name} has {survey.vendor} devices, and {names[0]} has {first.vendor}. Check its driver."
            )
        both = first.versions.keys() & survey.versions.keys()  # a missing one is named when it is needed
        if odd := [library for library in differing(first.versions, survey.versions) if library in both]:
            one, other = (s.versions[odd[0]] for s in (survey, first))
            raise ConfigError(f"{name} has {odd[0]} {one}, and {names[0]} has {other}. Install the same on each.")
        for holder, wanted in (("this machine", own_inputs), *zip(names, (s.inputs for s in surveys), strict=True)):
            for key in wanted.keys() - survey.inputs.keys():
                raise ConfigError(f"{key} is missing on {name}. Copy it from {holder}, to the same path.")
        for key, digest in survey.inputs.items():
            holder, wanted = ("this machine", own_inputs) if key in own_inputs else (names[0], first.inputs)
            if digest != wanted[key]:
                raise ConfigError(f"{key} on {name} differs from that on {holder}. Copy the right one to both.")
