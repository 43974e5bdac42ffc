"""ZeRO as if bitsandbytes' limit on a tensor's size were one that a tiny model reaches."""

import json
from unittest import mock

from trainers.engines import zero


class SmallPartitions(zero.ZeroEngine):
    limit = 10_000

    def hold(self, model, is_trained):
        with mock.patch.object(zero, "MAX_8BIT_ELEMENTS", self.limit):
            holder = super().hold(model, is_trained)
        sizes = [master.numel() for master in holder.masters]
        (self.config.folder / f"partitions-{self.peers.rank}.json").write_text(json.dumps(sizes))
        return holder


class TinyPartitions(SmallPartitions):
    limit = 100  # Less than a rank's part of one matrix.
