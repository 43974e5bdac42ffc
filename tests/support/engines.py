"""Parts that show what the engines' tests cannot see from outside."""

import json
from unittest import mock

from trainers.algorithms.supervised import Supervised
from trainers.config.errors import RunError
from trainers.engines import zero


class Counting(Supervised):
    """It logs how many steps this start of the run has taken, as a timing, which comparisons of runs leave out."""

    taken = 0

    def metrics(self, measured):
        self.taken += 1
        return super().metrics(measured) | {"timing/steps_of_this_start": self.taken}


class FailingLoss(Counting):
    """The last rank's loss raises an error in the second pack of a start's third step, with a gradient half made."""

    packs = 0

    def loss(self, scores, pack):
        world = self.context.peers.world
        if self.taken == 2 and world.rank == world.size - 1:
            self.packs += 1
            if self.packs == 2:
                raise RunError("The loss has a bug.")
        return super().loss(scores, pack)


class SmallPartitions(zero.ZeroEngine):
    """ZeRO as if bitsandbytes' limit on a tensor's size were one that a tiny model reaches."""

    limit = 10_000

    def parallelize(self, model, is_trained):
        with mock.patch.object(zero.ZeroModel, "max_partition_elements", return_value=self.limit):
            model = super().parallelize(model, is_trained)
        sizes = [master.numel() for master in model.optimizers.masters]
        (self.config.folder / f"partitions-{self.peers.rank}.json").write_text(json.dumps(sizes))
        return model


class TinyPartitions(SmallPartitions):
    limit = 100  # Less than a rank's part of one matrix.
