"""Holds gloo to the collectives that HCCL has. Every test on several ranks runs under it."""

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

MISSING = ("gather",)
REDUCING = ("allreduce", "allreduce_coalesced", "reduce", "reduce_scatter", "_reduce_scatter_base")
MOVING = ("broadcast", "allgather", "_allgather_base", "scatter", "alltoall", "alltoall_base", "send", "recv")
OPERATIONS = (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.MIN)
SUMMED = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.int8)
MOVED = (*SUMMED, torch.uint8)


def refuse_what_it_lacks(put=setattr):
    for name in (*MISSING, *REDUCING, *MOVING):
        put(dist.ProcessGroup, name, _checked(name, getattr(dist.ProcessGroup, name)))


def _checked(name, call):
    def checked(group, *args, **kwargs):
        assert name not in MISSING, f"HCCL has no {name}"
        for leaf in tree_leaves([args, kwargs]):
            if isinstance(leaf, torch.Tensor):
                assert leaf.dtype in (SUMMED if name in REDUCING else MOVED), f"HCCL has no {name} of {leaf.dtype}"
            elif hasattr(leaf, "reduceOp"):
                assert any(leaf.reduceOp == known for known in OPERATIONS), f"HCCL has no such {name}"
        return call(group, *args, **kwargs)

    return checked
