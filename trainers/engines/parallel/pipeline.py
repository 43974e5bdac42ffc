"""Pipeline parallelism over a stock model's layers, on torch's 1F1B schedule.

Each stage runs the stock body, which knows the positions and masks. The layers of other stages are emptied out.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from trainers.config.errors import ConfigError
from trainers.data.pack import Pack
from trainers.engines.lockstep import Pass
from trainers.models.causal_lm import PackedLM, PolicyOutput
from trainers.planning.memory import PASSES_PER_STAGE

Forward = Callable[[Pack], Any]
SPARE = 64  # tokens on the wire beyond a pack's own, for those that sequence parallelism adds


class Pipeline:
    def __init__(self, model: PackedLM, mesh: DeviceMesh, dtype: torch.dtype) -> None:
        self._mesh, self._index, self._count = mesh, mesh.get_local_rank(), mesh.size()
        self._is_first, self._is_last = self._index == 0, self._index == self._count - 1
        self._place, self._dtype = model.device, dtype
        body, layers = model.body(), model.layers()
        embedding, head = body.get_input_embeddings(), model.hf_model.get_output_embeddings()
        self._width = embedding.embedding_dim
        known = {id(p) for part in (embedding, getattr(body, "norm", head), *layers) for p in part.parameters()}
        if not hasattr(body, "norm") or any(id(parameter) not in known for parameter in body.parameters()):
            kind = model.hf_model.config.model_type
            raise ConfigError(f"engine.pp cannot cut a {kind}, which has more than an embedding, layers and a norm.")
        share = len(layers) // self._count
        self.layers = layers[self._index * share :][:share]
        for layer in set(layers) - set(self.layers):
            _empty(layer, lambda hidden, *_, **__: hidden)
        self._received: Tensor | None = None
        if not self._is_first:
            _empty(embedding, lambda ids: torch.zeros(*ids.shape, self._width, device=ids.device, dtype=dtype))
            self.layers[0].register_forward_pre_hook(self._receive)
        if not self._is_last:
            _empty(body.norm, lambda hidden: hidden)
            _empty(head, lambda hidden, _: (hidden, hidden.new_empty(0)))  # so `log_probs` holds the hidden states

    def train(self, passes: Sequence[Pass], forward: Forward, loss: Callable[[Any, Pass], Tensor]) -> None:
        """In rounds, since a stage keeps buffers for every pass of a schedule."""
        rounds = math.ceil(len(passes) / (PASSES_PER_STAGE * self._count))
        for index in range(rounds):
            self._round(passes[index::rounds], forward, loss)

    def _round(self, passes: Sequence[Pass], forward: Forward, loss: Callable[[Any, Pass], Tensor]) -> None:
        """The schedule wants one shape, so hidden states are padded on the wire, and only there."""
        length = max(len(pack.tree.tokens) for pack, _ in passes) + SPARE

        def run(incoming: Tensor, number: Tensor) -> Tensor:
            one = passes[int(number)]
            output = self._run(incoming, one[0], forward, length)
            return loss(output, one)[None] if self._is_last else output

        wire = torch.empty(1, length, self._width, dtype=self._dtype, device="meta", requires_grad=True)
        nothing, number = torch.zeros(len(passes), device=self._place), torch.arange(len(passes))
        stage = PipelineStage(
            _Calling(run),
            *(self._index, self._count, self._place),
            input_args=(nothing[:1] if self._is_first else wire,),
            output_args=(torch.empty(1, device="meta", requires_grad=True) if self._is_last else wire,),
            group=self._mesh.get_group(),
        )
        if self._place.type == "cpu":  # only NCCL needs this greeting, and in torch 2.9 its two ends differ in size
            vars(stage)["_get_init_p2p_neighbors_ops"] = list
        schedule = Schedule1F1B(stage, len(passes), lambda value, _: value[0], scale_grads=False)
        schedule.step(*[nothing] * self._is_first, number=number, target=nothing if self._is_last else None)

    def infer(self, pack: Pack, forward: Forward) -> PolicyOutput:
        """On every stage."""
        group, length = self._mesh.get_group(), len(pack.tree.tokens) + SPARE
        incoming = torch.empty(1, length, self._width, dtype=self._dtype, device=self._place)
        if not self._is_first:
            dist.recv(incoming, group=group, group_src=self._index - 1)
        output = self._run(incoming, pack, forward, length)
        if not self._is_last:
            dist.send(output, group=group, group_dst=self._index + 1)
        scores = torch.stack(output) if self._is_last else torch.empty(2, sum(pack.target_counts), device=self._place)
        dist.broadcast(scores, group=group, group_src=self._count - 1)
        return PolicyOutput(*scores)

    def _run(self, incoming: Tensor, pack: Pack, forward: Forward, length: int) -> Any:
        self._received = incoming
        output = forward(pack)
        self._received = None
        return output if self._is_last else F.pad(output[0], (0, 0, 0, length - len(output[0])))[None]

    def _receive(self, _: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        assert self._received is not None
        return self._received[:, : arguments[0].shape[1]], *arguments[1:]


class _Calling(torch.nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = function


def _empty(module: torch.nn.Module, forward: Callable[..., Any]) -> None:
    """It keeps its attributes, which the body may read."""
    for inner in list(module.modules()):
        inner._parameters.clear()
    module._modules.clear()
    module.forward = forward
