"""Hydra accepts a launcher only from this namespace."""

from launchers.sweep.hydra_launcher import SweepLauncher


class TrainersLauncher(SweepLauncher):
    """Our launcher of sweeps, under the name by which Hydra finds it."""
