"""Models' repositories on the hub, each at one commit for the whole run."""

import functools
import glob
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

from trainers.config.errors import ConfigError, brief
from trainers.config.repo_ids import is_hub_id
from trainers.data.cache import Cache

# Calls a function on the first rank, and returns its result on every rank.
RunOnMainProcess = Callable[[Callable[[], Any]], Any]

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py"]  # The pins of `prepare` go by this list.
_RARE_VOCABULARIES = ["*.spm", "*.bpe", "*.codes", "*.tokenizer"]
# A tokenizer would load without these, and say nothing.
_TOKENIZER_SETTINGS = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*",
]
# Subfolders hold copies for other tools. These patterns spare additional_chat_templates/.
_SUBFOLDERS = ["[!a]*/*", "a[!d]*/*"]


def run_here(function: Callable[[], Any]) -> Any:
    """Serve as `RunOnMainProcess` for a process that acts alone."""
    return function()


class Hub:
    """Fetches models' files. Every rank opens the same names in the same order, and the first chooses their commits."""

    def __init__(
        self, cache: Cache, run_on_main_process: RunOnMainProcess = run_here, commits: Mapping[str, str] | None = None
    ) -> None:
        self._cache = cache
        self._run_on_main_process = run_on_main_process
        self._revisions: dict[str, str] = {}  # the branches, tags or commits that were asked for, by repository
        self.commits = dict(commits or {})  # by repository

    def open(self, label: str, name: str, revision: str | None = None, required: Sequence[str] = ()) -> Path:
        """Return the folder with a model's config and tokenizer. `name` may be a folder itself.

        A cache that lacks one of the `required` files will not do, if the repository has it.
        """
        if revision:
            self._revisions[name] = revision

        def choose_commit() -> str | None:
            if Path(name).expanduser().is_dir():
                return None
            return self.fetch(label, name, _SMALL_FILES, required).name

        if name not in self.commits:
            commit = self._run_on_main_process(choose_commit)
            if commit:
                self.commits[name] = commit
        return self.fetch(label, name, _SMALL_FILES, required)

    def fetch(self, label: str, name: str, patterns: list[str], files: Sequence[str] = ()) -> Path:
        """Return the folder, once it has what matches `patterns`, and those of the `files` that exist."""
        folder = Path(name).expanduser()
        if folder.is_dir():
            return folder
        if not is_hub_id(name):
            raise ConfigError(f"{label} is not a folder. Give a model's folder, or a hub id.")
        commit = self.commits.get(name)
        revision = self._revisions.get(name)
        cache_key = ["model", name, patterns]
        if revision:
            cache_key.append(revision)
        download = functools.partial(_download, label, name, commit or revision, patterns, files)
        folder = self._cache.fetch(cache_key, download)  # A snapshot's folder is named after its commit.
        if commit and folder.name != commit:  # `prepare` has pinned another.
            return download()
        return folder


def _download(label: str, name: str, revision: str | None, patterns: list[str], files: Sequence[str]) -> Path:
    """Return a snapshot from the hub, or from its cache if the hub cannot be reached."""
    allowed = patterns + [glob.escape(file) for file in files]
    if patterns == _SMALL_FILES:
        allowed += _RARE_VOCABULARIES
    needs_subfolder = any("/" in file for file in files)
    snapshot = functools.partial(huggingface_hub.snapshot_download, name, revision=revision)
    try:
        return Path(snapshot(allow_patterns=allowed, ignore_patterns=None if needs_subfolder else _SUBFOLDERS))
    except (LocalEntryNotFoundError, OfflineModeIsEnabled) as offline_error:
        try:
            return _cached_snapshot(snapshot, patterns, files)
        except LocalEntryNotFoundError as cache_error:
            is_partly_cached = hasattr(cache_error, "snapshot_path")  # The error then names the files that are not.
            cause = cache_error if is_partly_cached else offline_error
            raise _not_served(label, revision, cause) from offline_error
    except Exception as error:  # The hub's client and the network share no base class.
        raise _not_served(label, revision, error) from error


def _cached_snapshot(snapshot: Callable[..., Any], patterns: list[str], files: Sequence[str]) -> Path:
    """Return what `from_pretrained` has cached. That will do, though it lacks such files as the licence."""
    folder = Path(snapshot(allow_patterns=[glob.escape(file) for file in files], local_files_only=True))
    has_tokenizer = any(folder.glob("tokenizer*")) or any(folder.glob("vocab*"))
    if patterns == _SMALL_FILES and has_tokenizer:
        snapshot(allow_patterns=_TOKENIZER_SETTINGS, local_files_only=True)  # It raises if one is not cached.
    return folder


def _not_served(label: str, revision: str | None, cause: Exception) -> ConfigError:
    at_revision = f" at revision {revision}" if revision else ""
    return ConfigError(
        f"{label} is not a folder, and the hub does not serve it{at_revision} ({brief(cause)}). "
        "Check the spelling and the connection; a gated model needs HF_TOKEN, and a node with no internet "
        "needs `python -m trainers prepare` first."
    )
