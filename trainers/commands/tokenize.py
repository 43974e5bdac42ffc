"""`tokenize`: text into Megatron's format."""

from collections.abc import Mapping

from trainers.checkpoint.files import replacing
from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.data.cache import Cache
from trainers.data.documents import Documents
from trainers.data.indexed import Indexed, write_indexed
from trainers.devices import Device
from trainers.models.source import ModelSource
from trainers.ranks.peers import Peers
from trainers.reporting.console import show_plan


def run(config: Config, device: Device, peers: Peers, notes: Mapping[str, str]) -> None:
    """The job's own folder is inside the one that the user has named."""
    folder, data = config.folder.parent, config.data
    if data.source == "megatron":
        raise ConfigError("data=megatron is tokenized already. Give text, with data=file data.train=FILE.")
    if isinstance(data.train, list) or isinstance(data.eval, list):
        raise ConfigError("tokenize takes one file, folder or glob. Tokenize each part of a blend by itself.")
    splits = {
        split: Documents(data, split, getattr(data, split), Cache())
        for split in ("train", "eval")
        if getattr(data, split) not in (None, "split")
    }
    for path in (folder / f"{split}.bin" for split in splits):
        if path.exists():
            raise ConfigError(f"{path} exists already. Move it away, or choose another output_dir.")
    tokenizer = ModelSource(config.model, config.seed, device, Cache()).tokenizer
    with replacing(folder / "tokenizer") as partial:
        for split, documents in splits.items():
            write_indexed(partial / split, documents.sequences(tokenizer), len(tokenizer))
        for path in sorted(partial.iterdir()):
            path.rename(folder / path.name)
        tokenizer.save_pretrained(partial)
    lines = {
        split: f"{len(Indexed.open(folder / split).tokens):,} tokens in {folder / split}.bin and .idx"
        for split in splits
    }
    keys = [f"data.{split}={folder / split}" for split in splits]
    to_train = f"algo=pretrain data=megatron {' '.join(keys)} model.tokenizer={folder / 'tokenizer'}"
    show_plan({**lines, "to train": to_train, **notes})
