"""Parts that show what the engines' tests cannot see from outside."""

import json
from unittest import mock

from trainers.algorithms.supervised import Supervised
from trainers.engines import zero


class Counting(Supervised):
    """It logs how many steps this start of the run has taken, as a timing, which comparisons of runs leave out."""

    taken = 0

    def metrics(self, measured):
        self.taken += 1
        return super().metrics(measured) | {"timing/steps_of_this_start": self.taken}


class SmallPartitions(zero.ZeroEngine):
    """ZeRO as if bitsandbytes' limit on a tensor's size were one that a tiny model reaches."""

    limit = 10_000

    def parallelize(self, model, is_trained):
        with mock.patch.object(zero.ZeroModel, "max_8bit_elements", return_value=self.limit):
            holder = super().parallelize(model, is_trained)
        sizes = [master.numel() for master in holder.masters]
        (self.config.folder / f"partitions-{self.peers.rank}.json").write_text(json.dumps(sizes))
        return holder


class TinyPartitions(SmallPartitions):
    limit = 100  # Less than a rank's part of one matrix.
