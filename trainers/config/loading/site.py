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

# Values under these keys are read as they are written. YAML would take the time 72:00:00 for 259200, 1.10 for 1.1,
# and off for False.
_TEXT_BLOCKS = ("hw.env.", "hw.network_env.", "slurm.")


def path() -> Path | None:
    """Return the site's file, if this machine has one."""
    named = os.environ.get("TRAINERS_SITE")
    if named:
        return Path(named).expanduser()
    config_home = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser()
    usual = config_home / "hydra-trainers" / "site.yaml"
    return usual if usual.exists() else None


def register() -> None:
    """Give Hydra the site's settings, as the option `site: file` of conf/config.yaml."""
    file = path()
    node = _as_option(file) if file else {}
    ConfigStore.instance().store(group="site", name="file", node=node, package="_global_")


def _as_option(file: Path) -> dict[str, Any]:
    """Return the file's checked settings, with its `use` turned into a defaults list."""
    settings, as_written = _load(file)
    if settings == {}:
        return {}
    chosen = settings.pop("use", {}) if isinstance(settings, dict) else None
    if not isinstance(chosen, dict) or chosen.keys() - groups().keys():
        raise ConfigError(f"{file} must map config keys to values, and `use` must map groups to options.")
    _refuse_command_line_forms(file, settings)
    settings = _with_text_as_written(settings, as_written, key="")
    try:
        OmegaConf.merge(OmegaConf.structured(Config), settings)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{file}: {explain(error)}") from None
    overrides = [{f"override /{group}": option} for group, option in chosen.items()]
    return {"defaults": ["_self_", *overrides], **settings}


def _load(file: Path) -> tuple[Any, Any]:
    """Return the file's content twice: as YAML types it, and with every value left as text."""
    try:
        content = file.read_bytes()
        return yaml.safe_load(content) or {}, yaml.load(content, yaml.BaseLoader)
    except OSError as error:
        raise ConfigError(f"Cannot read the site's file {file}: {error.strerror}. Correct TRAINERS_SITE.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)  # The error's own text quotes the line, which may hold a secret.
        where = f", at line {mark.line + 1} ({getattr(error, 'problem', '')})" if mark else ""
        raise ConfigError(f"{file} is not valid YAML{where}.") from None


def _refuse_command_line_forms(file: Path, settings: dict[str, Any]) -> None:
    for group in groups():
        if not isinstance(settings.get(group, {}), dict):
            raise ConfigError(f"{file}: to choose an option, write `use: {{{group}: {settings[group]}}}`.")
    for name in map(str, settings):
        block, dot, key = name.partition(".")
        if dot:
            raise ConfigError(f"{file}: keys are nested there, as in `{block}: {{{key}: ...}}`.")


def _with_text_as_written(node: Any, as_written: Any, key: str) -> Any:
    """Return the node at `key`, which is empty or ends in a dot, with the values of _TEXT_BLOCKS left as text."""
    if isinstance(node, dict):
        return {name: _with_text_as_written(node[name], as_written.get(name), f"{key}{name}.") for name in node}
    is_text = node is not None and isinstance(as_written, str) and key.startswith(_TEXT_BLOCKS)
    return as_written if is_text else node
