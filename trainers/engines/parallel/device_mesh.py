"""The process groups of a `ParallelLayout`, which all roles share, and a rank's part of a tensor within one."""

import functools
import math
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainers.planning.parallel_layout import DIMENSIONS, ParallelLayout


@functools.cache
def process_groups(device_type: str, layout: ParallelLayout) -> tuple[DeviceMesh, Any]:
    """Return the mesh, and the group of the first and last stage of this rank's pipeline."""
    mesh = init_device_mesh(device_type, layout.shape, mesh_dim_names=DIMENSIONS)
    if layout.pp == 1:
        return mesh, None
    pipeline_ends, _ = dist.new_subgroups_by_enumeration(layout.pipeline_ends())
    return mesh, pipeline_ends


@functools.cache
def split_data_ranks(device_type: str, layout: ParallelLayout, dimension: str) -> DeviceMesh:
    """Return the mesh with its data dimension cut in two: `replica`, and within it `cp` or `ep`."""
    degree = getattr(layout, dimension)
    shape = (layout.pp, layout.dp // degree, degree, layout.tp)
    return init_device_mesh(device_type, shape, mesh_dim_names=("pp", "replica", dimension, "tp"))


def own_chunk(tensor: Tensor, dimension: int, mesh: DeviceMesh) -> Tensor:
    """Return this rank's chunk along a dimension. Where that does not divide, the last ranks get less, or nothing."""
    length = tensor.shape[dimension]
    chunk_length = math.ceil(length / mesh.size())
    start = min(chunk_length * mesh.get_local_rank(), length)
    return tensor.narrow(dimension, start, min(chunk_length, length - start))
