"""The held-out data of a run: `data.eval`, and each entry of `eval.sets`."""

from dataclasses import dataclass, replace
from typing import Any

from trainers.config.blend import weighted_names
from trainers.config.schema import Config, DataConfig


@dataclass
class NamedSet(DataConfig):
    """The `data` block as it would be if one of eval.sets were `data.eval`, with nothing to train on."""

    name: str = ""

    def key_of(self, split: str) -> str:
        return f"eval.sets.{self.name}"


def held_out_data(config: Config) -> dict[str | None, DataConfig]:
    """Return what to read as the split `eval` for each set, by its name. `data.eval` comes first, and has none."""
    main: dict[str | None, DataConfig] = {None: config.data} if config.data.eval else {}
    return main | {named.name: named for named in named_sets(config)}


def named_sets(config: Config) -> list[NamedSet]:
    return [_named_set(config.data, name, sources) for name, sources in config.eval.sets.items()]


def _named_set(data: DataConfig, name: str, sources: Any) -> NamedSet:
    """A set is files or a hub id whatever the run trains on, unless that is a Megatron corpus."""
    source = "megatron" if data.source == "megatron" else "file"
    named = replace(NamedSet(**vars(data)), name=name, source=source, train="", eval=sources, split=None)
    own_repos = {data.repo} | _repos(data, "train") | _repos(data, "eval")
    if own_repos.isdisjoint(_repos(named, "eval")):
        named.subset = None  # It is another data set's.
    return named


def _repos(data: DataConfig, split: str) -> set[str]:
    """Return the split's names without what follows a colon, which for a hub data set leaves its id."""
    return {name.partition(":")[0] for _, name in weighted_names(data, split)}
