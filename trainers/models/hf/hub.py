"""Models' repositories on the hub, each at one commit for the whole run."""

import functools
import glob
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

from trainers.config.errors import ConfigError, brief
from trainers.data.cache import Cache
from trainers.planning.shape import is_hub_id

AskFirst = Callable[[Callable[[], Any]], Any]

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py"]  # The pins of `prepare` go by this list.
_RARE_VOCABULARIES = ["*.spm", "*.bpe", "*.codes", "*.tokenizer"]
# A tokenizer would load without these, and say nothing.
_TOKENIZER_SETTINGS = [
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*"),
]
# Subfolders hold copies for other tools. These patterns spare additional_chat_templates/.
_SUBFOLDERS = ["[!a]*/*", "a[!d]*/*"]


def ask_alone(question: Callable[[], Any]) -> Any:
    return question()


class Hub:
    """Every rank opens the same names in the same order, and the first rank chooses their commits."""

    def __init__(
        self, cache: Cache, run_on_main_process: AskFirst = ask_alone, commits: Mapping[str, str] | None = None
    ) -> None:
        self._cache, self._ask_first = cache, run_on_main_process
        self._revisions: dict[str, str] = {}
        self.commits = dict(commits or {})  # by repository

    def open(self, label: str, name: str, revision: str | None = None, needed: Sequence[str] = ()) -> Path:
        """Return the folder with a model's config and tokenizer. `name` may be a folder itself.

        A cache that lacks one of the `needed` files will not do, if the repository has it.
        """
        if revision:
            self._revisions[name] = revision

        def choose_commit() -> str | None:
            if Path(name).expanduser().is_dir():
                return None
            return self.fetch(label, name, _SMALL_FILES, needed).name

        if name not in self.commits:
            commit = self._ask_first(choose_commit)
            if commit:
                self.commits[name] = commit
        return self.fetch(label, name, _SMALL_FILES, needed)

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
        folder = self._cache.fetch(key, download)  # A snapshot's folder is named after its commit.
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
        return Path(snapshot(allow_patterns=wanted, ignore_patterns=ignored))
    except Exception as error:  # the hub's client and the network share no base class
        cause = error
        if isinstance(error, LocalEntryNotFoundError | OfflineModeIsEnabled):
            try:
                return _cached(snapshot, patterns, files)
            except LocalEntryNotFoundError as lack:
                if hasattr(lack, "snapshot_path"):  # Some of it is cached, and this names the files that are not.
                    cause = lack
        at = f" at revision {revision}" if revision else ""
        raise ConfigError(
            f"{label} is not a folder, and the hub does not serve it{at} ({brief(cause)}). "
            "Check the spelling and the connection; a gated model needs HF_TOKEN, and a node with no internet "
            "needs `python -m trainers prepare` first."
        ) from error


def _cached(snapshot: Callable[..., Any], patterns: list[str], files: Sequence[str]) -> Path:
    """Without the hub, what `from_pretrained` has cached will do. It lacks such files as the licence."""
    folder = Path(snapshot(allow_patterns=list(map(glob.escape, files)), local_files_only=True))
    has_tokenizer = any(folder.glob("tokenizer*")) or any(folder.glob("vocab*"))
    if patterns == _SMALL_FILES and has_tokenizer:
        snapshot(allow_patterns=_TOKENIZER_SETTINGS, local_files_only=True)
    return folder
