"""engine=ddp: a whole replica on each rank, and gradients summed once for each update, during its last pass.

torch's DistributedDataParallel is not used: it averages, and wants a backward pass from every rank.
"""

from trainers.engines.parallel_model import ParallelEngine, ParallelModel
from trainers.engines.replicated import ReplicatedModel
from trainers.models.base import Model


class DDPEngine(ParallelEngine):
    def parallelize(self, model: Model, is_trained: bool) -> ParallelModel:
        if self.config.optim.name == "adamw_8bit":
            self.layout = "engine=ddp"
        return ReplicatedModel(self, model)
