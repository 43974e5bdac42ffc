"""Hydra accepts a launcher only from this namespace."""

from launchers.sweep.hydra_launcher import SweepLauncher


class TrainersLauncher(SweepLauncher):
    pass
