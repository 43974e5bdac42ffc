"""A site's own settings. They beat the groups and recipes, and yield to variables and the command line."""

import os
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainers.config.errors import ConfigError
from trainers.config.groups import groups
from trainers.config.loading.explain import explain
from trainers.config.schema import Config

# Read as they are written. YAML would take the time 72:00:00 for 259200, 1.10 for 1.1, and off for False.
_TEXT = (("hw", "env"), ("hw", "network_env"), ("slurm",))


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
        content = file.read_bytes()
        settings, written = yaml.safe_load(content) or {}, yaml.load(content, yaml.BaseLoader)
    except OSError as error:
        raise ConfigError(f"Cannot read the site's file {file}: {error.strerror}. Correct TRAINERS_SITE.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)  # the error's own text quotes the line, which may hold a secret
        where = f", at line {mark.line + 1} ({getattr(error, 'problem', '')})" if mark else ""
        raise ConfigError(f"{file} is not valid YAML{where}.") from None
    if settings == {}:
        return {}
    chosen = settings.pop("use", {}) if isinstance(settings, dict) else None
    if not isinstance(chosen, dict) or chosen.keys() - groups().keys():
        raise ConfigError(f"{file} must map config keys to values, and `use` must map groups to options.")
    for group in (key for key in groups() if not isinstance(settings.get(key, {}), dict)):
        raise ConfigError(f"{file}: to choose an option, write `use: {{{group}: {settings[group]}}}`.")
    for block, _, key in (str(name).partition(".") for name in settings if "." in str(name)):
        raise ConfigError(f"{file}: keys are nested there, as in `{block}: {{{key}: ...}}`.")
    settings = _with_text(settings, written, ())
    try:
        OmegaConf.merge(OmegaConf.structured(Config), settings)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{file}: {explain(error)}") from None
    return {"defaults": ["_self_", *({f"override /{group}": name} for group, name in chosen.items())], **settings}


def _with_text(node: Any, written: Any, way: tuple[str, ...]) -> Any:
    if isinstance(node, dict):
        return {key: _with_text(value, written.get(key), (*way, key)) for key, value in node.items()}
    is_text = node is not None and isinstance(written, str) and any(way[: len(start)] == start for start in _TEXT)
    return written if is_text else node
