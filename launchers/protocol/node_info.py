"""What each node reports before any worker starts, and whether the nodes can train together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainers.config.errors import ConfigError
from trainers.run import versions

_HERE = "this machine"


@dataclass(frozen=True)
class NodeInfo:
    """A node's answer to `inspect`."""

    vendor: str
    devices: int
    first_device: int  # It sets the job's ports apart from those of other jobs on the node.
    versions: dict[str, str]
    inputs: dict[str, str]  # The digests of the job's files, by `key=value`.
    warnings: list[str]
    addresses: list[str]  # Where the other nodes may reach this one.
    port: int  # The port of the rendezvous, which only the first node has.


def check_code(name: str, digests: Mapping[str, str]) -> None:
    """Raise ConfigError if a node has other code of ours than this machine."""
    message = versions.other_code(name, digests, _HERE, versions.code_digests())
    if message:
        raise ConfigError(message)


def check_consistency(names: Sequence[str], infos: Sequence[NodeInfo], own_inputs: Mapping[str, str]) -> None:
    """Raise ConfigError if the nodes differ in their vendor, libraries or input files.

    The launcher's machine need not have the inputs. Those that it has must be the same as the nodes'.
    """
    first_name = names[0]
    first = infos[0]
    inputs_by_machine = [(_HERE, own_inputs)]
    inputs_by_machine += [(name, info.inputs) for name, info in zip(names, infos, strict=True)]

    for name, info in zip(names, infos, strict=True):
        if info.vendor != first.vendor:
            raise ConfigError(
                f"{name} has {info.vendor} devices, and {first_name} has {first.vendor}. Check its driver."
            )
        message = versions.other_library(name, info.versions, first_name, first.versions)
        if message:
            raise ConfigError(message)
        for machine, inputs in inputs_by_machine:
            for key in inputs:
                if key not in info.inputs:
                    raise ConfigError(f"{key} is missing on {name}. Copy it from {machine}, to the same path.")
        for key, digest in info.inputs.items():
            machine, inputs = (_HERE, own_inputs) if key in own_inputs else (first_name, first.inputs)
            if digest != inputs[key]:
                raise ConfigError(f"{key} on {name} differs from that on {machine}. Copy the right one to both.")
