"""Whether ranks that no launcher of ours has surveyed were given the same run, code and libraries."""

import json
from collections.abc import Iterator, Mapping

from trainers.config import inputs
from trainers.config.loading.compose import flatten, to_dict
from trainers.config.schema import Config
from trainers.distributed.coordinator import StoreCoordinator
from trainers.run import versions

_OF_A_NODE = ("hw", "launcher", "slurm", "logger", "wandb", "output_dir")

Given = Mapping[str, Mapping[str, str]]  # values or digests, by their kind and their name


def check_consistency(config: Config, coordinator: StoreCoordinator, speaks_for_node: bool) -> None:
    """One rank reads the files for its node, and all ranks raise what any finds."""
    with coordinator.busy():
        own = _given(config) if speaks_for_node or coordinator.rank == 0 else None
    first = coordinator.run_on_main_process(lambda: own)
    coordinator.raise_if_any(next(_differences(coordinator.rank, own, first), None) if own and first else None)


def _given(config: Config) -> Given:
    values = {block: value for block, value in to_dict(config).items() if block not in _OF_A_NODE}
    return {
        "code": versions.code_digests(),
        "libraries": versions.installed(),
        "keys": {key: json.dumps(value) for key, value in flatten(values)} | {"hw.vendor": config.hw.vendor},
        "files": inputs.digests(config),
    }


def _differences(rank: int, own: Given, first: Given) -> Iterator[str]:
    for kind, compare in (("code", versions.other_code), ("libraries", versions.other_library)):
        if mistake := compare(f"Rank {rank}", own[kind], "rank 0", first.get(kind, {})):
            yield mistake
    for key in inputs.differing(own["keys"], first["keys"]):
        here, there = (given["keys"].get(key, "unset") for given in (own, first))
        yield f"{key} is {here} on rank {rank}, and {there} on rank 0. Give each the same command and site file."
    for name in inputs.differing(own["files"], first["files"]):
        is_here = name in own["files"]
        if is_here and name in first["files"]:
            yield f"{name} differs between the nodes of ranks 0 and {rank}. Copy the right one to both."
        else:
            yield f"{name} is missing on the node of rank {0 if is_here else rank}. Copy it there, to the same path."
