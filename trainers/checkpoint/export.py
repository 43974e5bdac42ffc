"""final/: the trained model."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from trainers.checkpoint.files import replacing
from trainers.ranks.peers import Peers


def export(folder: Path, peers: Peers, gathered: AbstractContextManager[Callable[[Path], None]]) -> None:
    """Every rank takes part in gathering the model. The first is given an empty folder to write it to."""
    with gathered as write:
        if peers.is_first:
            with peers.busy(), replacing(folder) as partial:
                write(partial)
    peers.wait()
