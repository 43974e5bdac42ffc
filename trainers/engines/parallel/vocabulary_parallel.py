"""The embedding and the head, split by vocabulary among the tensor ranks. No rank ever has all of a token's logits."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from trainers import kernels
from trainers.engines.parallel.collectives import sum_over
from trainers.models.head import Scoring
from trainers.models.lora.embeddings import TOKEN_ROWS
from trainers.models.patching import replace_forward


def split_vocabulary(hf_model: Any, mesh: DeviceMesh) -> None:
    """Split both in place, as far as this stage of a pipeline has them.

    They stay whole if the ranks do not divide the vocabulary, or if single rows of them train beside LoRA.
    """
    embedding = hf_model.get_input_embeddings()
    head = hf_model.get_output_embeddings()
    if not isinstance(embedding, torch.nn.Embedding) or hasattr(embedding, TOKEN_ROWS):
        return
    if embedding.num_embeddings != head.out_features or head.out_features % mesh.size():
        return
    size = head.out_features // mesh.size()
    own_tokens = range(mesh.get_local_rank() * size, (mesh.get_local_rank() + 1) * size)
    if embedding.padding_idx is not None:
        is_own = embedding.padding_idx in own_tokens
        embedding.padding_idx = embedding.padding_idx - own_tokens.start if is_own else None

    split: dict[Tensor, torch.nn.Parameter] = {}  # A tied weight stays one.
    for module, forward in ((embedding, _embed), (head, _score)):
        parameters = dict(module.named_parameters(recurse=False))
        for name, parameter in parameters.items():
            if parameter not in split:
                distributed = distribute_tensor(parameter.data, mesh, [Shard(0)], src_data_rank=None)
                split[parameter] = torch.nn.Parameter(distributed, parameter.requires_grad)
            setattr(module, name, split[parameter])
        if parameters:
            replace_forward(module, functools.partial(forward, module, own_tokens, mesh))


def _embed(embedding: Any, own_tokens: range, mesh: DeviceMesh, ids: Tensor) -> Tensor:
    is_own = (own_tokens.start <= ids) & (ids < own_tokens.stop)
    # The family's own forward runs on this rank's rows, since it may scale them.
    distributed = embedding.weight
    embedding._parameters["weight"] = distributed.to_local()
    try:
        vectors = type(embedding).forward(embedding, (ids - own_tokens.start) * is_own)
    finally:
        embedding._parameters["weight"] = distributed
    return sum_over(vectors * is_own[..., None], mesh.get_group(), forward=True, backward=False)


def _score(head: Any, own_tokens: range, mesh: DeviceMesh, hidden: Tensor, scoring: Scoring) -> tuple[Tensor, ...]:
    """Score the targets within this rank's tokens, and weigh each rank's result by its share of the probability."""
    transform, targets = scoring
    group = mesh.get_group()
    is_own = (own_tokens.start <= targets.host_tokens) & (targets.host_tokens < own_tokens.stop)
    own_ids = np.where(is_own, targets.host_tokens - own_tokens.start, 0)
    log_probs, entropy, log_partition = kernels.log_probs(
        sum_over(hidden, group, forward=False, backward=True),
        head.weight.to_local(),
        None if head.bias is None else head.bias.to_local(),
        transform,
        kernels.Targets(targets.host_sources, own_ids, hidden.device),
    )
    owns = torch.from_numpy(is_own).to(log_probs)
    own = torch.stack([log_probs, entropy, log_partition, owns])
    by_rank = [torch.zeros_like(own)] * mesh.size()
    by_rank[mesh.get_local_rank()] = own
    gathered = sum_over(torch.stack(by_rank), group, forward=True, backward=False)
    log_probs, entropy, log_partition, owns = gathered.unbind(1)  # Each is [ranks, targets].
    log_shares = log_partition.log_softmax(0)
    return (
        (owns.detach() * (log_probs + log_shares)).sum(0),
        (log_shares.exp() * (entropy - log_shares)).sum(0),
        log_partition.logsumexp(0),
    )
