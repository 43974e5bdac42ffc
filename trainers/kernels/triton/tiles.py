"""The attention kernels' tile sizes. They are fixed, since tuning at run time would make results differ by run."""

from typing import NamedTuple

from torch import Tensor

from trainers.kernels.arguments import BLOCK
from trainers.kernels.triton.common import padded_width

MIN_SHARED_MEMORY = 64 * 1024  # as on an MI300
AMPLE_SHARED_MEMORY = 163 * 1024  # as on an A100; an H100 has more


class Tiling(NamedTuple):
    """A program keeps `held` tokens, and walks over the others `step` at a time."""

    held: int
    step: int
    warps: int
    stages: int  # of the pipeline that loads the next steps while one is computed

    def constants(self) -> dict[str, int]:
        return {"HELD": self.held, "STEP": self.step, "num_warps": self.warps, "num_stages": self.stages}


class PackTilings(NamedTuple):
    """A tiling for each of the three kernels of pack attention."""

    forward: Tiling
    query_grad: Tiling
    key_grad: Tiling


# Each is by the widest head that it serves. The keys' kernel has two accumulators, so longer steps would spill.
AMPLE = {
    64: PackTilings(Tiling(128, 64, 4, 3), Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3)),
    128: PackTilings(Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3)),
    256: PackTilings(Tiling(128, 32, 8, 2), Tiling(64, 32, 8, 2), Tiling(32, 32, 8, 2)),
}
SCARCE = {
    64: PackTilings(Tiling(128, 64, 4, 2), Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2)),
    128: PackTilings(Tiling(128, 32, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2)),
    256: PackTilings(Tiling(64, 16, 4, 2), Tiling(32, 16, 4, 1), Tiling(32, 16, 4, 1)),
}
# Exact fp32 products do without tensor cores, and hold their operands in registers.
FP32 = {
    64: PackTilings(Tiling(32, 32, 4, 2), Tiling(32, 16, 4, 1), Tiling(32, 16, 4, 1)),
    128: PackTilings(Tiling(32, 16, 8, 1), Tiling(16, 16, 8, 1), Tiling(32, 16, 8, 1)),
    256: PackTilings(Tiling(16, 16, 8, 1), Tiling(16, 16, 8, 1), Tiling(16, 16, 8, 1)),
}


def for_pack(query: Tensor, value: Tensor, shared_memory: int) -> PackTilings:
    """Return the tilings for these heads, on a device with this many bytes of shared memory."""
    width = max(64, padded_width(query.shape[2]), padded_width(value.shape[2]))
    if query.element_size() == 4:
        return FP32[width]
    return AMPLE[width] if shared_memory >= AMPLE_SHARED_MEMORY else SCARCE[width]


def decode_stages(query: Tensor, value: Tensor, shared_memory: int) -> int:
    """Return the depth of the decode kernel's pipeline, which leaves room for several programs on a multiprocessor."""
    block_bytes = BLOCK * (padded_width(query.shape[2]) + padded_width(value.shape[2])) * query.element_size()
    if 8 * block_bytes <= shared_memory:
        return 5  # The table's entry takes half of the stages, so this keeps two blocks on their way.
    return 2 if 2 * block_bytes <= shared_memory else 1
