"""What each node reports before any worker starts, and whether the nodes can train together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainers.config.errors import ConfigError
from trainers.run import versions


@dataclass(frozen=True)
class NodeInfo:
    vendor: str
    devices: int
    first_device: int
    versions: dict[str, str]
    inputs: dict[str, str]  # digests, by `key=value`
    warnings: list[str]
    addresses: list[str]  # these two on the first node only
    port: int


def check_code(name: str, digests: Mapping[str, str]) -> None:
    if mistake := versions.other_code(name, digests, "this machine", versions.code_digests()):
        raise ConfigError(mistake)


def check_consistency(names: Sequence[str], surveys: Sequence[NodeInfo], own_inputs: Mapping[str, str]) -> None:
    """The launcher's machine need not have the inputs. Those that it has must be the nodes'."""
    first = surveys[0]
    for name, survey in zip(names, surveys, strict=True):
        if survey.vendor != first.vendor:
            raise ConfigError(
                f"{name} has {survey.vendor} devices, and {names[0]} has {first.vendor}. Check its driver."
            )
        if mistake := versions.other_library(name, survey.versions, names[0], first.versions):
            raise ConfigError(mistake)
        for holder, wanted in (("this machine", own_inputs), *zip(names, (s.inputs for s in surveys), strict=True)):
            for key in wanted.keys() - survey.inputs.keys():
                raise ConfigError(f"{key} is missing on {name}. Copy it from {holder}, to the same path.")
        for key, digest in survey.inputs.items():
            holder, wanted = ("this machine", own_inputs) if key in own_inputs else (names[0], first.inputs)
            if digest != wanted[key]:
                raise ConfigError(f"{key} on {name} differs from that on {holder}. Copy the right one to both.")
