"""Hydra accepts a launcher only from this namespace."""

from launchers.sweep import SweepLauncher


class TrainersLauncher(SweepLauncher):
    pass
