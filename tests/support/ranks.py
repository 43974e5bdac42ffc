"""A worker that trains several prepared folders in turn, since starting workers takes longer than training."""

import sys
from pathlib import Path

from trainers.config import handoff
from trainers.config.errors import RunError
from trainers.devices import Device
from trainers.peers import Peers
from trainers.run import train

if __name__ == "__main__":
    folders = [Path(name) for name in sys.argv[1:]]
    peers = Peers.join(handoff.read_job(folders[0])[0].hw)
    for folder in folders:
        try:
            train(handoff.read_job(folder)[0], folder, Device.open("cpu", peers.rank, peers.size), peers)
        except RunError as error:
            (folder / f"error-{peers.rank}.txt").write_text(str(error))
    peers.leave()
