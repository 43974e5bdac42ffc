"""Digests of the files that a config names. Every node must have the same, and a resume notices an edit."""

from collections.abc import Iterator, Mapping

from trainers.config.blend import weighted_names, weighted_prefixes
from trainers.config.corpus_files import corpus_tokenizer
from trainers.config.eval_sets import named_sets
from trainers.config.files import digest_of
from trainers.config.keys import Names
from trainers.config.schema import Config, DataConfig, find_key
from trainers.config.stored import flatten, to_dict

_CODE_IN_MAPS = ("_target_", "function", "environment")  # Within an open map, entries of these names may be code.


def digests(config: Config) -> dict[str, str]:
    """Return a digest of each file or folder that the config names and this machine has, by `key=value`."""
    found: dict[str, str | None] = {}
    for data in (config.data, *named_sets(config)):
        found |= {label: digest_of(name, is_deep=data.source == "file") for label, name in _data_files(data)}
    tokenizer = corpus_tokenizer(config)
    if tokenizer:
        found[f"the corpus's tokenizer {tokenizer}"] = digest_of(tokenizer)
    for key, value, names in paths_and_code(config):
        if names is Names.PATH:
            found[f"{key}={value}"] = digest_of(value)
        elif ".py:" in value:
            found[f"{key}={value}"] = digest_of(value.rpartition(":")[0])
    return {label: digest for label, digest in found.items() if digest}


def _data_files(data: DataConfig) -> Iterator[tuple[str, str]]:
    """Yield the label and the name of each source that may be on disk."""
    for split in ("train", "eval"):
        if data.source == "megatron":
            for _, prefix in weighted_prefixes(data, split):
                for name in (f"{prefix}.bin", f"{prefix}.idx"):
                    yield f"{data.key_of(split)}={name}", name
        elif data.source == "file":
            for _, name in weighted_names(data, split):
                yield f"{data.key_of(split)}={name}", name


def paths_and_code(config: Config) -> Iterator[tuple[str, str, Names]]:
    """Yield each key that may name a path or code, with one of its values and with which of the two that is."""
    for key, value in flatten(to_dict(config)):
        is_of_reward = key.startswith("eval.reward.")
        declared = find_key(key.removeprefix("eval.") if is_of_reward else key)
        assert declared
        names = declared.names
        if declared.is_map and key.rpartition(".")[2] in _CODE_IN_MAPS:
            names = Names.CODE
        for item in value if isinstance(value, list) else [value]:
            if item and isinstance(item, str) and names in (Names.PATH, Names.CODE):
                yield key, item, names


def differing(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    """Return the labels under which two machines' digests or versions differ, or which only one of them has."""
    return sorted(label for label in one.keys() | other.keys() if one.get(label) != other.get(label))
