"""Hydra's composition, with the slow part done once for each choice of groups.

Reading and merging the config files takes longer than training a tiny model, and tests choose few different groups.
"""

import copy
import functools
import os

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainers.config.groups import CONF_DIR, groups
from trainers.config.loading import compose

GROUPS = set(groups())


def from_files(overrides):
    """Compose as the command does, with no cache."""
    compose.register()
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        return hydra.compose("config", list(overrides))


def from_cache(overrides):
    """Return what `from_files` does. Hydra too merges the groups first, and then sets the values in their order."""
    if os.environ.get("TRAINERS_SITE") != os.devnull:  # A test may edit its site's file.
        return from_files(overrides)
    parsed = OverridesParser.create().parse_overrides(list(overrides))
    choices = tuple(override.input_line for override in parsed if not _sets_a_value(override))
    values = [override for override in parsed if _sets_a_value(override)]
    config = copy.deepcopy(_with_choices(choices))
    ConfigLoaderImpl._apply_overrides_to_config(values, config)
    return config


def to_config(composed):
    """Return what `compose.to_config` does, unless a key was forced in, which only its second merge refuses."""
    try:
        return OmegaConf.to_object(composed)
    except OmegaConfBaseException:
        return compose.to_config(composed)  # It has the message for users.


_with_choices = functools.cache(from_files)


def _sets_a_value(override):
    key = override.key_or_group
    is_group = key in GROUPS or "/" in key
    return not (is_group or override.is_hydra_override() or override.is_sweep_override())
