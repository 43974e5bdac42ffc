"""engine=ddp: a whole replica on each rank, and gradients summed once for each update, during its last pass.

torch's DistributedDataParallel is not used: it averages, and wants a backward pass from every rank.
"""

from trainers.engines.parallel_engine import ParallelEngine
from trainers.engines.parallel_model import ParallelModel
from trainers.engines.replicated import ReplicatedModel
from trainers.models.base import Model


class DDPEngine(ParallelEngine):
    """Data parallelism with nothing sharded."""

    def parallelize(self, model: Model, is_trained: bool) -> ParallelModel:
        return ReplicatedModel(self, model, self.optimizer_spec)

    def describe_layout(self) -> str:
        return "engine=ddp"
