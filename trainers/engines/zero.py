"""engine=zero1, zero2 and zero3, on DeepSpeed.

DeepSpeed keeps the masters as flat partitions, each of which has parts of many parameters of one group. It averages
gradients over the ranks, and would scale and clip them by its own rules. All that is off. It is given a placeholder for
an optimizer, whose `step` it calls for the partitions with the norm known, and that steps as every engine does.
"""

import contextlib
import functools
import logging
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainers.config.errors import ConfigError, brief
from trainers.engines import lockstep, unsharded
from trainers.engines.base import Engine
from trainers.engines.clipping import GradientClipper
from trainers.engines.lockstep import LockstepLoss
from trainers.engines.parallel_engine import ParallelEngine
from trainers.engines.parallel_model import ParallelModel
from trainers.engines.replicated import ReplicatedModel
from trainers.engines.sharded import ShardedModel
from trainers.engines.sharded_nf4 import ShardedNf4
from trainers.engines.shards import ParamShard
from trainers.engines.state import Needed
from trainers.models.base import Model, with_new_parameters
from trainers.optim.base import OptimizerSpec, ParamKind
from trainers.planning import deepspeed_json
from trainers.run.versions import untested_notice

log = logging.getLogger(__name__)

GATHER_BUCKET_BYTES = 2**28  # Of weights on their way to the sampler.
_PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class ZeroEngine(ParallelEngine):
    """Data parallelism that shards the optimizer's state, from stage 2 the gradients, and at stage 3 the weights."""

    def parallelize(self, model: Model, is_trained: bool) -> ParallelModel:
        if self.config.engine.name == "zero3":
            return Zero3Model(self, model, self.optimizer_spec)
        if is_trained:
            return Zero12Model(self, model, self.optimizer_spec)
        return ReplicatedModel(self, model, self.optimizer_spec)  # It has nothing that these stages shard.

    def describe_layout(self) -> str:
        return f"engine={self.config.engine.name} on {self.peers.size} ranks"


class ZeroModel(ShardedModel):
    """What the three stages share. Each partition has an optimizer of its own, since DeepSpeed steps them in turn."""

    def __init__(self, engine: Engine, model: Model, optimizer_spec: OptimizerSpec) -> None:
        super().__init__(engine, model, optimizer_spec)
        self._deepspeed = _import_deepspeed(self.device.type)
        embeddings = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
        width = max((embedding.embedding_dim for embedding in embeddings), default=1024)
        size = sum(parameter.numel() for parameter in model.parameters())
        self._settings = deepspeed_json.settings(
            self.config, engine.precision, _PRECISIONS[self.param_dtype], width, size
        )

    def max_partition_elements(self) -> float:
        """Return the size of the largest partition that the optimizer can step where it runs."""
        is_offloaded = "offload_optimizer" in deepspeed_json.offloaded(self.config)
        return self.optimizer_spec.max_master_elements("cpu" if is_offloaded else self.device.type)

    def _names_by_kind(self) -> list[list[str]]:
        """Return the names of the trained parameters, in a group for each kind that there is."""
        groups = [[name for name in self.shards.shapes if self.param_kinds[name] is kind] for kind in ParamKind]
        return [names for names in groups if names]

    def _initialize_deepspeed(self, model: Model, groups: Sequence[Sequence[str]]) -> None:
        """Hand the model over to DeepSpeed, which flattens and partitions each of these groups of parameters."""
        self._parameters: dict[str, Any] = dict(model.named_weights())
        for module in model.branching():
            lockstep.give_all_parameters_gradients(module)
        self._placeholder: Any = None
        if groups:
            torch_groups = [{"params": [self._parameters[name] for name in names]} for names in groups]
            self._placeholder = torch.optim.AdamW(torch_groups)  # DeepSpeed warns of a class that it does not know.
        with self._reporting_bad_settings():
            self._engine, *_ = self._deepspeed.initialize(
                model=model, optimizer=self._placeholder, config=self._settings
            )
        if groups:  # The norm shows an overflow too, with no further pass and no reduction of bytes.
            self._engine.optimizer.check_overflow = lambda *_, **__: None

    def _build_optimizers(self, partitions: Mapping[Tensor, Sequence[str]]) -> None:
        """Build one for each of this rank's partitions, which come with the names of the parameters that they cut."""
        largest = max(master.numel() for master in partitions)
        if largest > self.max_partition_elements():
            raise ConfigError(
                f"optim={self.config.optim.name} cannot step a partition of {largest:,} elements. Use more "
                "devices, optim=adamw, or a lower sub_group_size if engine.deepspeed_json sets one."
            )
        for master, names in partitions.items():
            self.optimizers.add({names[0]: master}, names)

    @contextlib.contextmanager
    def _reporting_bad_settings(self) -> Iterator[None]:
        """Turn DeepSpeed's refusal of a user's file into a ConfigError, and keep its prints off the terminal."""
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        except (ValueError, AssertionError) as error:
            path = self.config.engine.deepspeed_json
            if not path:
                raise
            cause = " ".join(str(error).split()[:30]) or brief(error)
            raise ConfigError(f"DeepSpeed refuses engine.deepspeed_json={path}: {cause}") from error

    def run_passes(self, samples: Sequence[Any], loss: LockstepLoss) -> dict[str, float]:
        micro_batches = self.split_evenly(samples, at_least=1)
        for number, micro_batch in enumerate(micro_batches, start=1):
            self._engine.set_gradient_accumulation_boundary(number == len(micro_batches))
            self._engine.backward(loss(self._engine(micro_batch.pack), micro_batch), scale_wrt_gas=False)
            self.peers.heartbeat()
        return loss.sums.to_floats()

    def step(self, lr: float, clipper: GradientClipper) -> None:
        self._placeholder.step = functools.partial(self._step_partitions, lr, clipper)
        self._engine.step()

    def _step_partitions(self, lr: float, clipper: GradientClipper) -> None:
        """Step what DeepSpeed has left in the placeholder's groups: one partition, or at stage 1 in bf16 all."""
        ranks = self.peers.size  # DeepSpeed has the mean of the ranks' gradients, and the update takes their sum.
        grad_factor = clipper.grad_factor(float(self._engine.optimizer._global_grad_norm) * ranks)
        if grad_factor is None:
            return
        for group in self._placeholder.param_groups:
            for master in group["params"]:
                self.optimizers.of(master).step(lr, grad_factor * ranks, copies={})

    def resident_state(self) -> Iterable[Tensor]:
        zero = self._engine.optimizer
        tensors = self.optimizers.masters + self.optimizers.state_tensors()
        tensors.extend(getattr(zero, "grad_partitions_flat_buffers", {}).values())
        tensors.extend(getattr(zero, "fp32_groups_gradients_flat", ()))
        return tensors


class Zero12Model(ZeroModel):
    """Stages 1 and 2: every rank has all the weights, and one partition of the masters of each group."""

    def __init__(self, engine: Engine, model: Model, optimizer_spec: OptimizerSpec) -> None:
        super().__init__(engine, model, optimizer_spec)
        unsharded.load_weights(model, self.dtype, frozen_only=True)
        for name, parameter in model.named_weights():
            if not parameter.requires_grad:
                self.check_rounding(name, parameter.detach())
        source = with_new_parameters(model, lambda parameter: parameter.data)  # DeepSpeed will cast the model's own.

        groups = [part for names in self._names_by_kind() for part in self._split_if_too_large(names)]
        self._initialize_deepspeed(model, groups)
        masters = [group["params"][0] for group in self._placeholder.param_groups]
        partitions = dict(zip(masters, groups, strict=True))
        for master, names in partitions.items():
            for name in names:
                self._register_shard(name, master)
        self.load_weights(source.initial_weights(self.shards.shapes))
        self._build_optimizers(partitions)

    def _split_if_too_large(self, names: Sequence[str]) -> list[list[str]]:
        """Return the group in parts whose partitions the optimizer can step. A larger parameter goes alone."""
        limit = self.max_partition_elements() * self.peers.size
        parts: list[list[str]] = []
        part_size = 0
        for name in names:
            size = self.shards.shapes[name].numel()
            if not parts or part_size + size > limit:
                parts.append([])
                part_size = 0
            parts[-1].append(name)
            part_size += size
        return parts

    def _register_shard(self, name: str, master: Tensor) -> None:
        mapping = self._parameters[name]._hp_mapping
        if not mapping:  # All of it is in the partitions of other ranks.
            return
        in_parameter = mapping.lp_fragment_address
        in_master = mapping.hp_fragment_address
        self.shards.local[name] = ParamShard(
            slice_whole=functools.partial(_flat_slice, in_parameter.start, in_parameter.numel),
            master=master,
            span=slice(in_master.start, in_master.start + in_master.numel),
        )

    def set_weight(self, name: str, whole: Tensor) -> None:
        self._parameters[name].data.copy_(whole)

    def needed(self, name: str) -> Needed:
        placement = self.shards.placement(name)
        return lambda kind: None if kind == "weight" else placement

    def infer(self, samples: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        return unsharded.infer(self, samples)

    def resident_weights(self) -> Iterable[Tensor]:
        return self._parameters.values()


class Zero3Model(ZeroModel):
    """Stage 3: every rank has an equal slice of each flattened weight, and gathers a module's as it runs."""

    def __init__(self, engine: Engine, model: Model, optimizer_spec: OptimizerSpec) -> None:
        super().__init__(engine, model, optimizer_spec)
        self.copy_for_sharding()
        sharded = self.running
        self.quantized = ShardedNf4(sharded, None, self.device)
        for module in sharded.branching():  # It is gathered as a whole, since ranks would ask for different parts.
            self._deepspeed.utils.set_z3_leaf_module(module, True)
        with self._reporting_bad_settings():
            self._partition_weights(sharded)
        self._initialize_deepspeed(sharded, self._names_by_kind())
        self._engine.empty_partition_cache()

        names_in: dict[Tensor, list[str]] = defaultdict(list)  # By master.
        for name in self.shards.shapes:
            self._register_shard(name)
            names_in[self.shards.local[name].master].append(name)
        self.load_weights(model.initial_weights(self._parameters))
        self.load_quantized(model)
        if names_in:
            masters = self._engine.optimizer.fp32_partitioned_groups_flat
            self._build_optimizers({master: names_in[master] for master in masters})

    def _partition_weights(self, model: Model) -> None:
        """Cast and partition one parameter at a time, so that the whole model never exists."""
        first: Any = None
        for parameter in model.parameters():
            parameter.data = parameter.data.to(self.param_dtype, copy=True)
            if first is not None:
                first.convert_to_zero_parameters([parameter])
                continue
            first = parameter
            self._deepspeed.zero.Init(
                torch.nn.ParameterList([parameter]),
                config_dict_or_path=self._settings,
                dtype=self.param_dtype,
                **self._offload_arguments(),
            )

    def _offload_arguments(self) -> dict[str, Any]:
        offload = self._settings["zero_optimization"].get("offload_param", {})
        if offload.get("device") != "cpu":
            return {}
        return {"remote_device": "cpu", "pin_memory": offload.get("pin_memory", False)}

    def _register_shard(self, name: str) -> None:
        zero = self._engine.optimizer
        index, offset, _ = zero.grad_position[zero.get_param_id(self._parameters[name])]
        start, count = self._local_extent(name)
        self.shards.local[name] = ParamShard(
            slice_whole=functools.partial(_flat_slice, start, count),
            master=zero.fp32_partitioned_groups_flat[index],
            span=slice(offset, offset + count),
        )

    def _local_extent(self, name: str) -> tuple[int, int]:
        """Return where this rank's slice starts in the flattened parameter, and how much of it is not padding."""
        parameter = self._parameters[name]
        padded_size = parameter.ds_tensor.ds_numel
        start = min(padded_size * self.peers.rank, parameter.ds_numel)
        return start, min(padded_size, parameter.ds_numel - start)

    def dtype_of(self, name: str) -> torch.dtype:
        """DeepSpeed keeps in fp32 what the model's family lists, unless the weights are offloaded."""
        return self._parameters[name].ds_tensor.dtype

    def set_weight(self, name: str, whole: Tensor) -> None:
        start, count = self._local_extent(name)
        self._parameters[name].ds_tensor.data[:count].copy_(_flat_slice(start, count, whole))

    def infer(self, samples: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        for pack, is_filler in self.split_evenly(samples):
            output = self._engine(pack)
            self.peers.heartbeat()
            if not is_filler:
                yield pack, output

    def whole_model(self) -> contextlib.AbstractContextManager[Any]:
        return self.structure_with(self.gather_weights(self._parameters))

    def gather_weights(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        for bucket in self._buckets(names):
            self.peers.barrier()
            with self._deepspeed.zero.GatheredParameters([self._parameters[name] for name in bucket]):
                for name in bucket:
                    yield name, self._parameters[name].data.to(self.device, copy=True)

    def _buckets(self, names: Collection[str]) -> list[list[str]]:
        """Return the names in runs that are gathered together."""
        buckets: list[list[str]] = []
        bucket_bytes = 0
        for name in names:
            if not buckets or bucket_bytes > GATHER_BUCKET_BYTES:
                buckets.append([])
                bucket_bytes = 0
            buckets[-1].append(name)
            bucket_bytes += self._parameters[name].ds_numel * self._parameters[name].element_size()
        return buckets

    def resident_weights(self) -> Iterable[Tensor]:
        return [parameter.ds_tensor for parameter in self._parameters.values()] + self.quantized.resident()


def _flat_slice(start: int, count: int, whole: Tensor) -> Tensor:
    return whole.reshape(-1)[start : start + count]


@functools.cache
def _import_deepspeed(device_type: str) -> Any:
    """Return the deepspeed module, set up for this kind of device and joined to torch's process group."""
    os.environ["DS_ACCELERATOR"] = device_type
    with contextlib.redirect_stdout(sys.stderr):  # Its log keeps the stream that it finds at import.
        try:
            import deepspeed
        except ImportError as error:
            raise ConfigError(f"ZeRO needs DeepSpeed ({brief(error)}). Install it, or use engine=mesh.") from None
        notice = untested_notice("deepspeed", deepspeed.__version__)
        if notice:
            log.warning(notice)
        logging.getLogger("DeepSpeed").setLevel(logging.WARNING)
        # On a CPU it would compile for a minute, for an all-reduce that only its inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        accelerator = deepspeed.get_accelerator()
        accelerator.is_fp64_supported = lambda: False  # ZeRO-3 would reduce its norm in fp64, which HCCL cannot.
        accelerator.is_fp16_supported = lambda: True  # It asks a CPU whether fp16 is fast, and not whether it works.
        deepspeed.init_distributed(torch.distributed.get_backend(), verbose=False)
    return deepspeed
