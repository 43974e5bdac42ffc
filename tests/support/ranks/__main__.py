"""A worker that trains several prepared folders in turn, since starting workers takes longer than training.

It is a package's `__main__`, since the forked rewards would each import any other main module again.
"""

import contextlib
import faulthandler
import gc
import logging
import os
import sys
from pathlib import Path

from torch.distributed import PrefixStore

from tests.support import forked_reward, hccl, parsers
from trainers.commands import train
from trainers.config.errors import RunError
from trainers.devices import init_device
from trainers.distributed.coordinator import PeerFailed, StoreCoordinator
from trainers.distributed.peers import Peers
from trainers.run.handoff import Mailbox

STALL_SECONDS = 180  # A run takes a few. After these, each rank shows the stacks of its threads, and ends.

if __name__ == "__main__":
    hccl.refuse_what_it_lacks()
    parsers.remember_results()
    configs = [Mailbox(Path(name)).read_job()[0] for name in sys.argv[1:]]
    joined = StoreCoordinator.connect(configs[0].hw.timeout_minutes * 60)
    built = Path(os.environ["TRAINERS_CACHE"], "kernels")
    built.mkdir(exist_ok=True)
    for config, box in zip(configs, sys.argv[1:], strict=True):
        faulthandler.dump_traceback_later(STALL_SECONDS, exit=True)
        store = PrefixStore(box, joined.store)  # A run that fails leaves a request to stop in its own.
        peers = Peers(StoreCoordinator(joined.rank, joined.size, store, joined.timeout))
        with contextlib.suppress(FileExistsError):
            Path(box, "kernels").symlink_to(built)
        os.environ["TRAINERS_CACHE"] = box  # an empty one, so that one rank tokenizes and the others do not
        print(folder := Path(config.output_dir), flush=True)
        logging.getLogger("trainers").handlers = [logging.FileHandler(folder / f"log-{peers.rank}.txt")]
        try:
            with forked_reward.where_plain(config):
                train.run(config, init_device("cpu", peers.rank, peers.size), peers, {})
        except (RunError, PeerFailed) as error:
            (folder / f"error-{peers.rank}.txt").write_text(str(error))
        gc.freeze()  # DeepSpeed asks for many full collections, which need not visit what earlier runs have left.
    peers.destroy_process_group()
