"""A site's own settings. They beat the groups and recipes, and yield to variables and the command line."""

import os
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore

from trainers.config.errors import ConfigError
from trainers.config.usage import groups


class _Loader(yaml.SafeLoader):
    """Leaves odd numbers as text. YAML would read the time 72:00:00 as 259200, and 007 as 7."""


def _number(loader: yaml.SafeLoader, node: Any) -> Any:
    return node.value if ":" in node.value or str(number := yaml.safe_load(node.value)) != node.value else number


_Loader.add_constructor("tag:yaml.org,2002:int", _number)


def path() -> Path | None:
    if named := os.environ.get("TRAINERS_SITE"):
        return Path(named).expanduser()
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "hydra-trainers" / "site.yaml"
    return usual if usual.exists() else None


def register() -> None:
    file = path()
    ConfigStore.instance().store(group="site", name="file", node=_read(file) if file else {}, package="_global_")


def _read(file: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(file.read_bytes(), _Loader) or {}
    except OSError as error:
        raise ConfigError(f"Cannot read the site's file {file}: {error.strerror}. Correct TRAINERS_SITE.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)  # the error's own text quotes the line, which may hold a secret
        raise ConfigError(f"{file} is not valid YAML{f', at line {mark.line + 1}' if mark else ''}.") from None
    chosen = settings.pop("use", {}) if isinstance(settings, dict) else None
    if not isinstance(chosen, dict) or chosen.keys() - groups().keys():
        raise ConfigError(f"{file} must map config keys to values, and `use` must map groups to options.")
    return {"defaults": ["_self_", *({f"override /{group}": name} for group, name in chosen.items())], **settings}
