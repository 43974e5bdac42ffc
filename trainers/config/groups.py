"""The built-in groups in conf/ and their options, read without Hydra."""

import functools
from pathlib import Path
from typing import Any

import yaml

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds conf/ inside the package, and a checkout holds it alongside.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


@functools.cache
def groups() -> dict[str, list[str]]:
    """Return the options of each group that a user chooses from, the default first. `null` stands for none."""
    found = {}
    for group, default in sorted(_default_options().items()):
        others = [option for option in options_of(group) if option != default]
        found[group] = [default, *others]
    return found


def options_of(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF_DIR / group).glob("*.yaml"))


def option_values(group: str, option: str) -> dict[str, Any]:
    """Return what an option's file says. Its references and its own defaults list are not resolved."""
    return yaml.safe_load((CONF_DIR / group / f"{option}.yaml").read_bytes())


def _default_options() -> dict[str, str]:
    defaults = {}
    for entry in yaml.safe_load((CONF_DIR / "config.yaml").read_bytes())["defaults"]:
        if not isinstance(entry, dict):
            continue
        ((group, option),) = entry.items()
        if group.startswith(("optional ", "override ")):  # A user does not choose these.
            continue
        defaults[group] = option[0] if isinstance(option, list) else option or "null"
    return defaults
