"""The files that a config names, and digests by which to tell whether two machines have the same."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainers.config.blend import weighted_prefixes
from trainers.config.compose import to_dict
from trainers.config.schema import Config

WHOLE_BYTES = 2**28  # a larger file is known by its size and by samples
SAMPLES, SAMPLE_BYTES = 256, 2**14

_DATA_KEYS = ("data.train", "data.eval")
_PATH_KEYS = ("data.repo", "data.chat_template", "model.path", "model.tokenizer", "model.lora.init", "algo.critic_path")


def digests(config: Config) -> dict[str, str]:
    """By `key=value`, for each key whose value is a file or a folder here."""
    found: dict[str, str] = {}
    for split in ("train", "eval") if config.data.source == "megatron" else ():
        for name in (prefix + end for _, prefix in weighted_prefixes(config.data, split) for end in (".bin", ".idx")):
            found |= {f"data.{split}={name}": digest} if (digest := digest_of(name)) else {}
    for key, value in _leaves(to_dict(config)):
        is_data = key in _DATA_KEYS and config.data.source == "file"
        is_path = is_data or key in _PATH_KEYS or (key.startswith("reward.") and key.endswith(".path"))
        is_code = key.endswith(("._target_", ".function")) and ".py:" in value
        if (is_path or is_code) and (digest := digest_of(value.rpartition(":")[0] if is_code else value)):
            found[f"{key}={value}"] = digest
    return found


def digest_of(name: str | Path) -> str | None:
    """Of a file, or of the files at the top of a folder. None if there is no such thing."""
    try:
        path = Path(name).expanduser()
        if not path.is_dir():
            return _file_digest(path)
        files = sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
        return hashlib.sha256(repr([(file.name, _file_digest(file, 2**24)) for file in files]).encode()).hexdigest()[
            :16
        ]
    except (OSError, RuntimeError):
        return None


def _file_digest(path: Path, whole_bytes: int = WHOLE_BYTES) -> str:
    if not path.is_file():  # reading a pipe would use it up
        raise FileNotFoundError(path)
    with path.open("rb") as file:
        if (size := path.stat().st_size) <= whole_bytes:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
        digest = hashlib.sha256(str(size).encode())
        for index in range(SAMPLES):
            file.seek((size - SAMPLE_BYTES) * index // (SAMPLES - 1))
            digest.update(file.read(SAMPLE_BYTES))
        return digest.hexdigest()[:16]


def _leaves(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(node, dict):
        for name, value in node.items():
            yield from _leaves(value, f"{key}.{name}".lstrip("."))
    elif isinstance(node, str) and node:
        yield key, node
