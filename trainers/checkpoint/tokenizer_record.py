"""What an algorithm has made of the tokenizer, from its data and its tools. With this, an export needs neither."""

from typing import Any

from trainers.config.errors import ConfigError
from trainers.models.source import ModelSource
from trainers.run.checkpoint_record import checksum


def of(source: ModelSource) -> dict[str, Any]:
    """Return the record, once the algorithm has been built."""
    tokenizer = source.tokenizer
    return {
        "vocabulary": checksum(tokenizer.get_vocab()),
        "chat_template": tokenizer.chat_template,
        "eos_token": tokenizer.eos_token,
        "stop_ids": sorted(source.stop_ids),
    }


def restore(source: ModelSource, record: dict[str, Any]) -> None:
    """Leave a model that has just been opened as its run's algorithm did."""
    tokenizer = source.tokenizer
    if checksum(tokenizer.get_vocab()) != record["vocabulary"]:
        raise ConfigError(
            f"The tokenizer {tokenizer.name_or_path} is not the one that the run was trained with. Say where that is "
            "now: in model.tokenizer, or if it came with a corpus, in data.train."
        )
    tokenizer.chat_template = record["chat_template"]
    if tokenizer.eos_token != record["eos_token"]:
        tokenizer.eos_token = record["eos_token"]
    source.stop_ids = frozenset(record["stop_ids"])
