"""What an optimizer's declared needs mean for a plan."""

from trainers.config.errors import ConfigError
from trainers.config.schema import Config, OptimNeeds


def state_bytes(needs: OptimNeeds, trained: float, embedding: float, head: float) -> float:
    """Return the size of the optimizer's state for `trained` parameters, of which an embedding and a head are parts."""
    others = trained - embedding - head
    return others * needs.state_bytes + embedding * needs.embedding_state_bytes + head * needs.head_state_bytes


def check_can_shard(config: Config) -> None:
    """Raise ConfigError unless the optimizer is known to give the same result on shards as on whole parameters."""
    if config.optim.needs_whole_parameters:
        raise ConfigError(
            f"optim._target_={config.optim._target_} may need whole parameters, and engine={config.engine.name} would "
            "give it shards, which could change its result. Use engine=ddp, or if it treats each element on its own, "
            "add optim.needs.whole_parameters=false."
        )
