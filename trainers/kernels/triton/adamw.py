"""A step of AdamW in one pass over a parameter."""

import triton
import triton.language as tl

from trainers.kernels.arguments import AdamTensors
from trainers.kernels.native import AdamFactors
from trainers.kernels.sizes import ceil_div
from trainers.kernels.triton.common import Launch

TILE = 1024


def step(launch: Launch, tensors: AdamTensors, factors: AdamFactors) -> None:
    master, grad, exp_avg, exp_avg_sq, _, copy = tensors
    count = master.numel()
    has_copy = copy is not None
    copy_or_unused = copy if has_copy else master  # None would need another version of the kernel.
    arguments = (master, grad, exp_avg, exp_avg_sq, copy_or_unused, count, int(has_copy), *factors)
    launch(adamw_kernel, (ceil_div(count, TILE),), *arguments, TILE=TILE, num_warps=4)


# Views of a flat buffer start anywhere. A warp's fp32 loads fill whole memory transactions even without vectors.
@triton.jit(do_not_specialize=["masters", "grads", "exp_avgs", "exp_avg_sqs", "copies", "count", "has_copy"])
def adamw_kernel(
    masters: tl.tensor,
    grads: tl.tensor,
    exp_avgs: tl.tensor,
    exp_avg_sqs: tl.tensor,
    copies: tl.tensor,
    count: tl.int64,
    has_copy: tl.int32,
    grad_factor: tl.float32,
    rate1: tl.float32,
    rate2: tl.float32,
    decay: tl.float32,
    step_size: tl.float32,
    correction: tl.float32,
    eps: tl.float32,
    TILE: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = offsets < count
    master = tl.load(masters + offsets, inside)
    grad = tl.load(grads + offsets, inside) * grad_factor
    exp_avg = tl.load(exp_avgs + offsets, inside)
    exp_avg_sq = tl.load(exp_avg_sqs + offsets, inside)

    exp_avg += (grad - exp_avg) * rate1
    exp_avg_sq += (grad * grad - exp_avg_sq) * rate2
    master = master * decay - step_size * exp_avg / (tl.sqrt_rn(exp_avg_sq) * correction + eps)

    tl.store(masters + offsets, master, inside)
    tl.store(exp_avgs + offsets, exp_avg, inside)
    tl.store(exp_avg_sqs + offsets, exp_avg_sq, inside)
    if has_copy != 0:
        tl.store(copies + offsets, master, inside)
