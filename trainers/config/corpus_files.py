"""What `tokenize` writes beside a corpus. A launcher looks for it too, so that each node is known to have it."""

from pathlib import Path

from trainers.config.blend import weighted_prefixes
from trainers.config.schema import Config

TOKENIZER_FOLDER = "tokenizer"


def corpus_tokenizer(config: Config) -> str | None:
    """Return the folder of the tokenizer that a new model takes from its corpus, where none is named."""
    if config.data.source != "megatron" or config.model.path or config.model.tokenizer:
        return None
    for _, prefix in weighted_prefixes(config.data, "train"):
        folder = tokenizer_beside(Path(f"{prefix}.bin"))
        if folder:
            return str(folder)
    return None


def tokenizer_beside(tokens: Path) -> Path | None:
    """Return the tokenizer's folder that `tokenize` wrote with this .bin, if it is still there."""
    folder = tokens.resolve().with_name(TOKENIZER_FOLDER)
    # Version 0.1.0 wrote no vocabulary. Its corpora are told from Megatron's own by their names.
    is_ours = vocabulary_file(tokens).exists() or tokens.resolve().stem in ("train", "eval")
    return folder if is_ours and (folder / "tokenizer_config.json").exists() else None


def vocabulary_file(tokens: Path) -> Path:
    """Return where `tokenize` records the token that each id of this .bin stands for."""
    return tokens.resolve().with_suffix(".vocab.json")
