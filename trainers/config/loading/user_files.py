"""The files of --config-dir. They come before the built-in ones, which Hydra by itself would prefer."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin

from trainers.config.loading.arguments import config_flags


def folder(flags: Sequence[str]) -> Path | None:
    """Return the command's --config-dir. As in Hydra, the last one counts."""
    named = [value for flag, value in config_flags(flags) if flag in ("--config-dir", "-cd")]
    return Path(named[-1]).absolute() if named else None


def put_first(search_path: ConfigSearchPath, config_dir: Path) -> None:
    search_path.prepend("user", f"{UserFiles.scheme()}://{config_dir}", anchor="main")


class UserFilesFirst(SearchPathPlugin):
    """Puts the command's --config-dir at the front of Hydra's search path."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        config_dir = folder(sys.argv)  # Hydra builds its plugins itself, and hands them no flags.
        if config_dir:
            put_first(search_path, config_dir)


class UserFiles(FileConfigSource):
    """A folder of the user's config files."""

    @staticmethod
    def scheme() -> str:
        return "user"

    def is_config(self, config_path: str) -> bool:
        """Runs and other programs have a config.yaml too. Only a copy of ours, which names the schema, replaces it."""
        if not super().is_config(config_path):
            return False
        if config_path not in ("config", "config.yaml"):
            return True
        return bool(re.search(rb"(?m)^ *- *schema\b", (Path(self.path) / "config.yaml").read_bytes()))
