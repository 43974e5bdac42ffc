"""Checks that the ranks which a platform has started were given the same keys, files, code and libraries.

Our own launchers compare their nodes before any worker starts.
"""

import json
from collections.abc import Iterator, Mapping

from trainers.config import inputs
from trainers.config.schema import Config
from trainers.config.stored import flatten, to_dict
from trainers.distributed.coordinator import StoreCoordinator
from trainers.run import versions

_MAY_DIFFER = ("hw", "launcher", "slurm", "logger", "wandb", "output_dir")

Fingerprint = Mapping[str, Mapping[str, str]]  # Values or digests, by their kind and then by their name.


def check_consistency(config: Config, coordinator: StoreCoordinator, speaks_for_node: bool) -> None:
    """Raise ConfigError on all ranks if a node differs from that of rank 0. One rank reads the files for its node."""
    own = None
    if speaks_for_node or coordinator.rank == 0:
        with coordinator.busy():
            own = _fingerprint(config)
    main = coordinator.run_on_main_process(lambda: own)
    difference = None
    if own and main:
        difference = next(_differences(coordinator.rank, own, main), None)
    coordinator.raise_if_any(difference)


def _fingerprint(config: Config) -> Fingerprint:
    blocks = {name: block for name, block in to_dict(config).items() if name not in _MAY_DIFFER}
    keys = {key: json.dumps(value) for key, value in flatten(blocks)}
    keys["hw.vendor"] = config.hw.vendor
    return {
        "code": versions.code_digests(),
        "libraries": versions.installed(),
        "keys": keys,
        "files": inputs.digests(config),
    }


def _differences(rank: int, own: Fingerprint, main: Fingerprint) -> Iterator[str]:
    """Yield a message for each way in which this rank differs from rank 0."""
    for kind, compare in (("code", versions.other_code), ("libraries", versions.other_library)):
        message = compare(f"Rank {rank}", own[kind], "rank 0", main.get(kind, {}))
        if message:
            yield message
    for key in inputs.differing(own["keys"], main["keys"]):
        here = own["keys"].get(key, "unset")
        there = main["keys"].get(key, "unset")
        yield f"{key} is {here} on rank {rank}, and {there} on rank 0. Give each the same command and site file."
    for name in inputs.differing(own["files"], main["files"]):
        if name not in own["files"]:
            yield f"{name} is missing on the node of rank {rank}. Copy it there, to the same path."
        elif name not in main["files"]:
            yield f"{name} is missing on the node of rank 0. Copy it there, to the same path."
        else:
            yield f"{name} differs between the nodes of ranks 0 and {rank}. Copy the right one to both."
