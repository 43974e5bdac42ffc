"""Pipeline parallelism over a stock model's layers, on torch's 1F1B schedule.

Each stage runs the stock body, which knows the positions and masks. The modules of other stages are emptied out.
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
from trainers.engines.lockstep import LockstepLoss, MicroBatch
from trainers.models.causal_lm import PackedLM, PolicyOutput
from trainers.models.patching import replace_forward
from trainers.planning.activations import PASSES_PER_STAGE

Forward = Callable[[Pack], Any]


class Pipeline:
    """One stage of a pipeline. Stages send each other hidden states of [1, message length, width]."""

    def __init__(
        self, model: PackedLM, mesh: DeviceMesh, dtype: torch.dtype, count_tokens: Callable[[Pack], int]
    ) -> None:
        """Cut the model down to this stage, in place.

        `count_tokens` returns how many of a pack's tokens this rank computes.
        """
        self._count_tokens = count_tokens
        self._group = mesh.get_group()
        self._stage = mesh.get_local_rank()
        self._num_stages = mesh.size()
        self._is_first = self._stage == 0
        self.is_last = self._stage == self._num_stages - 1
        self._device = model.device
        self._dtype = dtype
        self._received: Tensor | None = None  # The message from the stage before, during a forward pass.

        _check_can_cut(model)
        body = model.body()
        embedding = body.get_input_embeddings()
        self._width = embedding.embedding_dim
        all_layers = model.layers()
        if len(all_layers) % self._num_stages:
            raise ConfigError(f"engine.pp={self._num_stages} does not divide a model's {len(all_layers)} layers.")
        per_stage = len(all_layers) // self._num_stages
        self.layers = all_layers[self._stage * per_stage : (self._stage + 1) * per_stage]

        for layer in set(all_layers) - set(self.layers):
            _empty_out(layer, lambda hidden, *_, **__: hidden)
        if not self._is_first:
            _empty_out(embedding, self._placeholder_embeddings)
            self.layers[0].register_forward_pre_hook(self._insert_received)
        if not self.is_last:
            _empty_out(body.norm, lambda hidden: hidden)
            # The model's output then has the hidden states in place of the log-probs.
            _empty_out(
                model.hf_model.get_output_embeddings(),
                lambda hidden, _: (hidden, hidden.new_empty(0), hidden.new_empty(0)),
            )

    def train(self, micro_batches: Sequence[MicroBatch], forward: Forward, loss: LockstepLoss) -> None:
        """Run all micro-batches forward and backward. It goes in rounds, since a schedule keeps buffers for each."""
        rounds = math.ceil(len(micro_batches) / (PASSES_PER_STAGE * self._num_stages))
        for index in range(rounds):
            self._train_round(micro_batches[index::rounds], forward, loss)

    def _train_round(self, micro_batches: Sequence[MicroBatch], forward: Forward, loss: LockstepLoss) -> None:
        """The schedule deals in tensors of one shape. So it gets the index of each pack, and messages are padded."""
        count = len(micro_batches)
        message_length = max(self._count_tokens(micro_batch.pack) for micro_batch in micro_batches)

        def run(message: Tensor, index: Tensor) -> Tensor:
            micro_batch = micro_batches[int(index)]
            output = self._run_stage(message, micro_batch.pack, forward, message_length)
            return loss(output, micro_batch)[None] if self.is_last else output

        stage = self._build_stage(run, message_length)
        # The last stage's output is its loss already.
        schedule = Schedule1F1B(stage, count, loss_fn=lambda output, target: output[0], scale_grads=False)
        unused = torch.zeros(count, device=self._device)  # The schedule wants an input and a target.
        inputs = [unused] if self._is_first else []
        schedule.step(*inputs, index=torch.arange(count), target=unused if self.is_last else None)

    def _build_stage(self, run: Callable[[Tensor, Tensor], Tensor], message_length: int) -> PipelineStage:
        message = torch.empty(1, message_length, self._width, dtype=self._dtype, device="meta", requires_grad=True)
        example_input = torch.zeros(1, device=self._device) if self._is_first else message
        example_output = torch.empty(1, device="meta", requires_grad=True) if self.is_last else message
        stage = PipelineStage(
            _FunctionModule(run),
            stage_index=self._stage,
            num_stages=self._num_stages,
            device=self._device,
            input_args=(example_input,),
            output_args=(example_output,),
            group=self._group,
        )
        if self._device.type == "cpu":  # Only NCCL needs this handshake, and in torch 2.9 its two ends differ in size.
            vars(stage)["_get_init_p2p_neighbors_ops"] = lambda: []
        return stage

    def infer(self, pack: Pack, forward: Forward) -> PolicyOutput:
        """Return the whole model's output, on every stage."""
        message_length = self._count_tokens(pack)
        message = torch.empty(1, message_length, self._width, dtype=self._dtype, device=self._device)
        if not self._is_first:
            dist.recv(message, group=self._group, group_src=self._stage - 1)
        output = self._run_stage(message, pack, forward, message_length)
        if self.is_last:
            stacked = torch.stack(output)  # [fields, targets]
        else:
            dist.send(output, group=self._group, group_dst=self._stage + 1)
            stacked = torch.empty(len(PolicyOutput._fields), sum(pack.target_counts), device=self._device)
        dist.broadcast(stacked, group=self._group, group_src=self._num_stages - 1)
        return PolicyOutput(*stacked)

    def _run_stage(self, message: Tensor, pack: Pack, forward: Forward, message_length: int) -> Any:
        """Return the message for the next stage, or on the last stage the model's output."""
        self._received = message
        output = forward(pack)
        self._received = None
        if self.is_last:
            return output
        hidden = output[0]  # [tokens, width]
        return F.pad(hidden, (0, 0, 0, message_length - len(hidden)))[None]

    def _placeholder_embeddings(self, ids: Tensor) -> Tensor:
        return torch.zeros(*ids.shape, self._width, device=ids.device, dtype=self._dtype)

    def _insert_received(self, layer: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Give the stage's first layer the hidden states that were received, without their padding."""
        assert self._received is not None
        placeholder, *rest = args
        return (self._received[:, : placeholder.shape[1]], *rest)


class _FunctionModule(torch.nn.Module):
    """A function in the form that `PipelineStage` takes."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._function = function

    def forward(self, message: Tensor, index: Tensor) -> Tensor:
        return self._function(message, index)


def _check_can_cut(model: PackedLM) -> None:
    """Raise ConfigError unless each parameter of the body has a place on one stage."""
    body = model.body()
    if hasattr(body, "norm"):
        parts = [body.get_input_embeddings(), body.norm, *model.layers()]
        placed = {id(parameter) for part in parts for parameter in part.parameters()}
        if all(id(parameter) in placed for parameter in body.parameters()):
            return
    family = model.hf_model.config.model_type
    raise ConfigError(f"engine.pp cannot cut a {family}, which has more than an embedding, layers and a norm.")


def _empty_out(module: torch.nn.Module, forward: Callable[..., Any]) -> None:
    """Take away the module's parameters and children. It keeps its other attributes, which the body may read."""
    for inner in list(module.modules()):
        inner._parameters.clear()
    module._modules.clear()
    replace_forward(module, forward)
