"""How the ranks of a run are arranged along the dimensions of parallelism."""

import math
from dataclasses import dataclass

# From the outermost to the innermost. The more that a dimension communicates, the closer its ranks are.
DIMENSIONS = ("pp", "dp", "tp")


@dataclass(frozen=True)
class ParallelLayout:
    """The degree of each dimension. Ranks fill a grid of shape [pp, dp, tp] in row-major order.

    Attributes:
        pp: Pipeline parallelism. Each stage has a run of the layers, and sends hidden states only to the next.
        dp: Data parallelism. These ranks have the same part of the model and different samples, and sum their
            gradients. ZeRO and FSDP shard over this dimension, and it is the only one that an algorithm sees.
        tp: Tensor parallelism. These ranks have the same samples and a slice of each projection. They communicate
            within every layer, so they are neighbours. Sequence parallelism uses the same ranks.
        cp: Context parallelism. Runs of this many data-parallel ranks share the tokens of each other's packs.
        ep: Expert parallelism. Runs of this many data-parallel ranks share each layer's experts.
    """

    pp: int
    dp: int
    tp: int
    cp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, world_size: int, *, tp: int, pp: int, cp: int = 1, ep: int = 1) -> "ParallelLayout":
        """Return the layout in which data parallelism takes all the ranks that `tp` and `pp` leave."""
        return cls(pp=pp, dp=world_size // (tp * pp), tp=tp, cp=cp, ep=ep)

    @property
    def shape(self) -> tuple[int, ...]:
        """The degrees, in the order of DIMENSIONS."""
        return tuple(getattr(self, dimension) for dimension in DIMENSIONS)

    @property
    def world_size(self) -> int:
        return math.prod(self.shape)

    def group(self, dimension: str, rank: int) -> range:
        """Return the ranks that differ from `rank` along that dimension alone, with `rank` among them."""
        axis = DIMENSIONS.index(dimension)
        degree = self.shape[axis]
        stride = math.prod(self.shape[axis + 1 :])
        first = rank - (rank // stride % degree) * stride
        return range(first, first + degree * stride, stride)

    def pipeline_ends(self) -> list[list[int]]:
        """Return the first and the last rank of each pipeline. Both hold an embedding that is tied to the head."""
        pipelines = [self.group("pp", rank) for rank in range(self.dp * self.tp)]
        return [[pipeline[0], pipeline[-1]] for pipeline in pipelines]
