"""The products of a mixture's experts in decoding.

torch's own grouped product asks the host for the groups' sizes, unless it runs in bf16 on one of the latest GPUs. Here
the grid depends on shapes alone, and the programs of an expert that has no row end at once.
"""

import triton
import triton.language as tl
from torch import Tensor

from trainers.kernels.native import contiguous
from trainers.kernels.sizes import ceil_div
from trainers.kernels.triton.common import SMALLEST_PRODUCT, Launch, aligned

TILE = 64  # of a matrix, both ways


def multiply(launch: Launch, rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    groups, width, outputs = matrices.shape
    is_plain = matrices.is_contiguous()
    output = rows.new_empty(len(rows), outputs)
    launch(
        grouped_product_kernel,
        (groups, ceil_div(outputs, TILE)),
        output,
        aligned(rows),
        aligned(matrices if is_plain else matrices.mT),
        contiguous(ends),
        WIDTH=width,
        OUTPUTS=outputs,
        INPUT_STRIDE=outputs if is_plain else 1,
        OUTPUT_STRIDE=1 if is_plain else width,
        ROWS=SMALLEST_PRODUCT,
        TILE=TILE,
    )
    return output


@triton.jit(do_not_specialize=["ends"])
def grouped_product_kernel(
    output: tl.tensor,
    inputs: tl.tensor,
    matrices: tl.tensor,
    ends: tl.tensor,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    group = tl.program_id(0)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    matrix = matrices + group.to(tl.int64) * (WIDTH * OUTPUTS) + columns * OUTPUT_STRIDE
    end = tl.load(ends + group)
    for first in range(tl.load(ends + group - 1, group > 0, 0), end, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        total = tl.zeros([ROWS, TILE], tl.float32)
        for start in range(0, WIDTH, TILE):
            inner = start + tl.arange(0, TILE)
            left = tl.load(inputs + rows * WIDTH + inner[None, :], (rows < end) & (inner[None, :] < WIDTH), 0.0)
            right = tl.load(matrix + inner[:, None] * INPUT_STRIDE, (inner[:, None] < WIDTH) & (columns < OUTPUTS), 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        tl.store(output + rows * OUTPUTS + columns, total, (rows < end) & (columns < OUTPUTS))
