"""What the estimate of memory is given. All sizes are in bytes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from trainers.config.schema import Config, EngineConfig
from trainers.planning.shape import Shape

FP32 = 4
NF4 = 0.56  # for each weight, with its share of the scales


@dataclass(frozen=True)
class RunSetup:
    """What is to run, on what."""

    config: Config
    shape: Shape
    longest: int  # tokens in a sample, or in a pair
    devices: int  # of all nodes
    precision: str
    capacity: float  # of each device
    host_capacity: float = math.inf  # for each device
    other_shapes: Mapping[str, Shape] = field(default_factory=dict)  # of the frozen roles with files of their own

    @property
    def value_bytes(self) -> int:
        """The size of a number that the model computes with."""
        return FP32 if self.precision == "fp32" else 2

    @property
    def model_bytes(self) -> float:
        """The size of one whole model, as it computes."""
        shape = self.shape
        layer_weight_bytes = NF4 if self.config.model.quantize else self.value_bytes
        layers = shape.num_layers * shape.layer_parameters * layer_weight_bytes
        return layers + shape.both_tables_parameters * self.value_bytes

    def sampler_model_bytes(self, engine: EngineConfig) -> float:
        """Return the size of the model that samples. An engine that shards nf4 weights gathers them dequantized."""
        if engine.shards_weights and self.config.model.quantize:
            return self.shape.parameters * self.value_bytes
        return self.model_bytes
