"""How a run's processes are told to end."""

import ctypes
import signal

ABORT = signal.SIGUSR2  # It tells a worker that another has failed, so that it ends without saving.
_PR_SET_PDEATHSIG = 1


def interrupt_once_on(number: int) -> None:
    """Make the signal act as Ctrl-C does, but only once.

    Slurm sends a signal twice, and a second Ctrl-C would not wait for the save.
    """

    def interrupt(*_: object) -> None:
        signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    signal.signal(number, interrupt)


def die_with_parent(by: signal.Signals = signal.SIGKILL) -> None:
    """Have Linux end this process when its parent ends, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(by))
