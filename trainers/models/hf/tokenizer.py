"""Which tokenizer a run uses, and which tokens end a sequence."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import LlamaTokenizer

from trainers.config.errors import ConfigError, brief
from trainers.models.hf.files import ModelFiles

DEFAULT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for a model from scratch


def open_tokenizer(
    name: str | None,
    adapter_files: ModelFiles | None,
    model_files: ModelFiles | None,
    open_files: Callable[[str, str], ModelFiles],
) -> Any:
    """Return the tokenizer of that name, or else the one that the adapter was trained with, or else the model's."""
    if name:
        path = Path(name).expanduser()
        if path.is_file():
            return sentencepiece_tokenizer(path)
        return open_files("model.tokenizer", name).tokenizer()
    if adapter_files and adapter_files.has("tokenizer_config.json"):
        return adapter_files.tokenizer()
    if model_files:
        return model_files.tokenizer()
    return open_files("model.tokenizer", DEFAULT_TOKENIZER).tokenizer()


def sentencepiece_tokenizer(path: Path) -> Any:
    """Return the tokenizer of a bare tokenizer.model, as Llama reads it."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            shutil.copy(path, Path(folder) / "tokenizer.model")
            tokenizer = LlamaTokenizer.from_pretrained(folder)
        except Exception as error:  # The tokenizers library raises bare Exceptions.
            raise ConfigError(f"model.tokenizer={path} is no SentencePiece model ({brief(error)}).") from error
    tokenizer.vocab_file = None  # Saving would look for it in the temporary folder.
    return tokenizer


def eos_ids(*tokenizers_or_configs: Any) -> frozenset[int]:
    """Return the tokens that any of these calls an end of sequence."""
    found: set[int] = set()
    for owner in tokenizers_or_configs:
        eos = getattr(owner, "eos_token_id", None)
        if isinstance(eos, list):
            found.update(eos)
        elif eos is not None:
            found.add(eos)
    return frozenset(found)
