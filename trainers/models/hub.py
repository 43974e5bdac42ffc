"""Models' repositories on the hub, each at one commit for the whole run."""

import functools
import glob
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

from trainers.config.errors import ConfigError, brief
from trainers.config.shape import is_hub_id
from trainers.data.cache import Cache

AskFirst = Callable[[Callable[[], Any]], Any]

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py"]  # The pins of `prepare` go by this list.
_RARE_VOCABULARIES = ["*.spm", "*.bpe", "*.codes", "*.tokenizer"]
# Subfolders hold copies for other tools. These patterns spare additional_chat_templates/.
_SUBFOLDERS = ["[!a]*/*", "a[!d]*/*"]


class Hub:
    """Every rank opens the same names in the same order, and the first rank chooses their commits."""

    def __init__(
        self, cache: Cache, ask_first: AskFirst | None = None, commits: Mapping[str, str] | None = None
    ) -> None:
        self._cache = cache
        self._ask_first = ask_first or (lambda question: question())
        self._revisions: dict[str, str] = {}
        self.commits = dict(commits or {})  # by repository

    def open(self, label: str, name: str, revision: str | None = None) -> Path:
        """Return the folder with a model's config and tokenizer. `name` may be a folder itself."""
        if revision:
            self._revisions[name] = revision

        def newest() -> str | None:
            if Path(name).expanduser().is_dir():
                return None
            return self.fetch(label, name, _SMALL_FILES).name

        if name not in self.commits:
            commit = self._ask_first(newest)
            if commit:
                self.commits[name] = commit
        return self.fetch(label, name, _SMALL_FILES)

    def fetch(self, label: str, name: str, patterns: list[str], files: Sequence[str] = ()) -> Path:
        """Return the folder, once it has what matches `patterns` and those of the `files` that exist."""
        folder = Path(name).expanduser()
        if folder.is_dir():
            return folder
        if not is_hub_id(name):
            raise ConfigError(f"{label} is not a folder. Give a model's folder, or a hub id.")
        commit, revision = self.commits.get(name), self._revisions.get(name)
        key = ["model", name, patterns, revision] if revision else ["model", name, patterns]
        download = functools.partial(_download, label, name, commit or revision, patterns, files)
        folder = self._cache.fetch(key, download)
        if commit and folder.name != commit:  # `prepare` has pinned another.
            return download()
        return folder


def _download(label: str, name: str, revision: str | None, patterns: list[str], files: Sequence[str]) -> Path:
    wanted = [*patterns, *map(glob.escape, files)]
    if patterns == _SMALL_FILES:
        wanted += _RARE_VOCABULARIES
    ignored = None if any("/" in file for file in files) else _SUBFOLDERS
    snapshot = functools.partial(huggingface_hub.snapshot_download, name, revision=revision)
    try:
        try:
            return Path(snapshot(allow_patterns=wanted, ignore_patterns=ignored))
        except (LocalEntryNotFoundError, OfflineModeIsEnabled):
            return _cached(snapshot, patterns, files)
    except Exception as error:  # the hub's client and the network share no base class
        at = f" at revision {revision}" if revision else ""
        raise ConfigError(
            f"{label} is not a folder, and the hub does not serve it{at} ({brief(error)}). "
            "Check the spelling and the connection; a gated model needs HF_TOKEN, and a node with no internet "
            "needs `python -m trainers prepare` first."
        ) from error


def _cached(snapshot: Callable[..., Any], patterns: list[str], files: Sequence[str]) -> Path:
    """Without the hub, what `from_pretrained` has cached will do. It lacks such files as the licence."""
    folder = Path(snapshot(allow_patterns=list(map(glob.escape, files)), local_files_only=True))
    if patterns == _SMALL_FILES and (folder / "tokenizer_config.json").exists():
        # A tokenizer would load without its template, and say nothing.
        snapshot(allow_patterns=["chat_template.jinja", "additional_chat_templates/*"], local_files_only=True)
    return folder
