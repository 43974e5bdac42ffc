"""From `optim=` to the file that implements it."""

from trainers.config.schema import Config
from trainers.devices import Device
from trainers.optim.adamw import AdamWSpec
from trainers.optim.adamw_8bit import AdamW8bitSpec
from trainers.optim.base import OptimizerSpec
from trainers.optim.custom import CustomSpec
from trainers.optim.muon import MuonSpec

SPECS: dict[str, type[OptimizerSpec]] = {
    "adamw": AdamWSpec,
    "adamw_8bit": AdamW8bitSpec,
    "muon": MuonSpec,
    "custom": CustomSpec,
}


def choose_optimizer(config: Config, device: Device) -> OptimizerSpec:
    """Return the config's optimizer, or raise ConfigError if it cannot work. This needs no model."""
    return SPECS[config.optim.name](config, device)
