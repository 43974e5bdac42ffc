"""The files that a config names, and digests by which to tell whether two machines have the same."""

import glob
import hashlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from trainers.config.blend import weighted_names, weighted_prefixes
from trainers.config.keys import Names
from trainers.config.schema import Config, DataConfig, find_key
from trainers.config.stored import flatten, to_dict

WHOLE_BYTES = 2**28  # a larger file is known by its size and by samples
SAMPLES, SAMPLE_BYTES = 256, 2**14
TOKENIZER_FOLDER = "tokenizer"  # beside the corpora that `tokenize` writes

_IS_NOTE = re.compile(r"\..*|.*\.md")
_CODE_IN_MAPS = ("_target_", "function", "environment")  # Within an open map, entries of these names may be code.


def digests(config: Config) -> dict[str, str]:
    """Return a digest of each file or folder that the config names and this machine has, by `key=value`."""
    is_deep = config.data.source == "file"
    found = {label: digest_of(name, is_deep) for label, name in _data_files(config.data)}
    tokenizer = corpus_tokenizer(config)
    if tokenizer:
        found[f"the corpus's tokenizer {tokenizer}"] = digest_of(tokenizer)
    for label, name in _models_and_code(config):
        found[label] = digest_of(name)
    return {label: digest for label, digest in found.items() if digest}


def _data_files(data: DataConfig) -> Iterator[tuple[str, str]]:
    """Yield the label and the name of each source that may be on disk."""
    for split in ("train", "eval"):
        if data.source == "megatron":
            for _, prefix in weighted_prefixes(data, split):
                for name in (f"{prefix}.bin", f"{prefix}.idx"):
                    yield f"data.{split}={name}", name
        elif data.source == "file":
            for _, name in weighted_names(data, split):
                yield f"data.{split}={name}", name


def _models_and_code(config: Config) -> Iterator[tuple[str, str]]:
    """Yield the label and the path of all else that the config may name on disk."""
    for key, value in flatten(to_dict(config)):
        declared = find_key(key)
        assert declared
        names = declared.names
        if declared.is_map and key.rpartition(".")[2] in _CODE_IN_MAPS:
            names = Names.CODE
        for item in value if isinstance(value, list) else [value]:
            if not (item and isinstance(item, str)):
                continue
            if names is Names.PATH:
                yield f"{key}={item}", item
            elif names is Names.CODE and ".py:" in item:
                yield f"{key}={item}", item.rpartition(":")[0]


def are_sources_local(data: DataConfig) -> bool:
    """Return whether each source of the training and held-out data has files here."""
    sources = [*weighted_names(data, "train"), *weighted_names(data, "eval")]
    return all(files_of(name) for _, name in sources)


def differing(a: Mapping[str, str], b: Mapping[str, str]) -> list[str]:
    return sorted(key for key in a.keys() | b.keys() if a.get(key) != b.get(key))


def digest_of(name: str, is_deep: bool = False) -> str | None:
    """Of a file, a glob or a folder, whose inner folders and notes count only if `is_deep`. None if there is none."""
    try:
        path = Path(name).expanduser()
        if path.is_file():
            return _file_digest(path)
        if not (files := files_of(name) if is_deep else sorted(path.iterdir())):
            return None
        kept = [file for file in files if file.is_file() and (is_deep or not _IS_NOTE.fullmatch(file.name))]
        listing = [(file.name, _file_digest(file, 2**24)) for file in kept]
        return hashlib.sha256(repr(listing).encode()).hexdigest()[:16]
    except (OSError, RuntimeError):
        return None


def files_of(pattern: str) -> list[Path]:
    """A file, all files under a folder that are not hidden, or the matches of a glob."""
    path = Path(pattern).expanduser()
    if path.is_dir():
        files = (one for one in path.rglob("*") if one.is_file())
        return sorted(one for one in files if not any(part.startswith(".") for part in one.relative_to(path).parts))
    return [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207


def row_files_of(pattern: str) -> list[Path]:
    """Return the same files, without the notes and licences in a folder of rows."""
    files = files_of(pattern)
    if not Path(pattern).expanduser().is_dir():
        return files
    return [file for file in files if file.suffix.lower() != ".md" and not file.name.startswith("LICENSE")]


def corpus_tokenizer(config: Config) -> str | None:
    """Return the folder of the tokenizer that a new model takes from its corpus, where none is named."""
    if config.data.source != "megatron" or config.model.path or config.model.tokenizer:
        return None
    folders = (tokenizer_beside(Path(f"{prefix}.bin")) for _, prefix in weighted_prefixes(config.data, "train"))
    return next((str(folder) for folder in folders if folder), None)


def tokenizer_beside(tokens: Path) -> Path | None:
    """Return the tokenizer's folder that `tokenize` wrote with this .bin, if it is still there."""
    folder = tokens.resolve().with_name(TOKENIZER_FOLDER)
    # Version 0.1.0 wrote no vocabulary. Its corpora are told from Megatron's own by their names.
    is_ours = vocabulary_file(tokens).exists() or tokens.resolve().stem in ("train", "eval")
    return folder if is_ours and (folder / "tokenizer_config.json").exists() else None


def vocabulary_file(tokens: Path) -> Path:
    """Return where `tokenize` records the token that each id of this .bin stands for."""
    return tokens.resolve().with_suffix(".vocab.json")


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
