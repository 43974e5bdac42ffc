"""engine=zero1, zero2 and zero3, on DeepSpeed.

DeepSpeed averages over ranks, and would scale and clip by its own rules. All that is off: it calls the optimizer's
step with the norm known, and the gradient is scaled there, as under every engine.
"""

import contextlib
import functools
import logging
import math
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trainers.config.errors import ConfigError, brief
from trainers.engines import lockstep, replicated
from trainers.engines.base import Engine, Loss
from trainers.engines.parallel_model import Decide, ParallelEngine, ParallelModel
from trainers.engines.sharded import ParamShard, ShardedModel
from trainers.engines.unsharded import fill, infer
from trainers.models.base import Model, with_new_parameters
from trainers.optim import optimizers
from trainers.planning import deepspeed_json
from trainers.run.versions import untested_notice

log = logging.getLogger(__name__)

BUCKET_BYTES = 2**28  # of weights on their way to the sampler
# bitsandbytes passes a tensor's size as a signed 32-bit integer. The margin is for padding to ranks and to blocks.
MAX_8BIT_ELEMENTS = 2**31 - 2**20


class ZeroEngine(ParallelEngine):
    def parallelize(self, model: Model, is_trained: bool) -> ParallelModel:
        if self.config.optim.name == "adamw_8bit":
            self.layout = f"engine={self.config.engine.name} on {self.peers.size} ranks"
        if self.config.engine.name == "zero3":
            return Zero3Model(self, model)
        return Zero12Model(self, model) if is_trained else replicated.ReplicatedModel(self, model)


class ZeroModel(ShardedModel):
    def __init__(self, engine: Engine, model: Model) -> None:
        super().__init__(engine, model)
        self._deepspeed = _import_deepspeed(engine.device.torch_device.type)
        sizes = [parameter.numel() for parameter in model.parameters()]
        width = max((m.embedding_dim for m in model.modules() if isinstance(m, torch.nn.Embedding)), default=1024)
        precision = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(self.stored_dtype, "fp32")
        self._settings = deepspeed_json.settings(self.config, engine.precision, precision, width, sum(sizes))
        self._tables = optimizers.tables_of(model)
        self._vectors = {name for name, shape in self.shapes.items() if len(shape) <= 1}

    def start(self, live: Model) -> None:
        self._parameters: dict[str, Any] = dict(live.named_weights())
        for module in live.branching():
            lockstep.anchor(module)
        if self.shapes:
            trained = {name: self._parameters[name] for name in self.shapes}
            self.optimizer = optimizers.make_optimizer(trained, self._tables, self.config.optim, self._vectors)
            self.arrange_groups()
        with self.checking_settings():
            self._engine = self._deepspeed.initialize(model=live, optimizer=self.optimizer, config=self._settings)[0]
        if self.optimizer:  # the norm tells the same, with no further pass and no reduction of bytes
            self._engine.optimizer.check_overflow = lambda *_, **__: None

    def arrange_groups(self) -> None:
        """Change the optimizer's parameter groups, before DeepSpeed flattens them."""

    def max_8bit_elements(self) -> float:
        """Only an accelerator's kernel has a limit. Stored moments that were stepped on the host may be beyond it."""
        is_on_host = self.place.type == "cpu" or "offload_optimizer" in deepspeed_json.offloaded(self.config)
        return math.inf if is_on_host else MAX_8BIT_ELEMENTS

    def begin(self, tables: Sequence[Tensor]) -> None:
        largest = max(master.numel() for master in self.masters)
        if optimizers.is_8bit(self.optimizer) and largest > self.max_8bit_elements():
            raise ConfigError(
                f"optim=adamw_8bit cannot step a partition of {largest:,} elements. Use more devices, optim=adamw, "
                "or a lower sub_group_size if engine.deepspeed_json sets one."
            )
        super().begin(tables)

    @contextlib.contextmanager
    def checking_settings(self) -> Iterator[None]:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        except (ValueError, AssertionError) as error:
            if not (path := self.config.engine.deepspeed_json):
                raise
            cause = " ".join(str(error).split()[:30]) or brief(error)
            raise ConfigError(f"DeepSpeed refuses engine.deepspeed_json={path}: {cause}") from error

    def backward(self, samples: Sequence[Any], loss: Loss) -> dict[str, float]:
        sums: dict[str, Tensor] = {}
        passes = self.passes(samples, at_least=1)
        for number, one in enumerate(passes, 1):
            self._engine.set_gradient_accumulation_boundary(number == len(passes))
            value = lockstep.loss_of(self._engine(one[0]), one, loss, sums)
            self._engine.backward(value * self.scale.value, scale_wrt_gas=False)
            self.peers.heartbeat()
        return self.peers.all_reduce_dict({name: value.item() for name, value in sums.items()})

    def step(self, lr: float, decide: Decide) -> None:
        ranks = self.peers.size

        def step_partition() -> None:
            if (factor := decide(float(self._engine.optimizer._global_grad_norm) * ranks)) is not None:
                optimizers.step(self.optimizer, lr, factor * ranks)

        self.optimizer.step = step_partition
        self._engine.step()

    def resident_state(self) -> Iterable[Tensor]:
        zero = self._engine.optimizer
        buffers = [
            *getattr(zero, "grad_partitions_flat_buffers", {}).values(),
            *getattr(zero, "fp32_groups_gradients_flat", ()),
        ]
        return [*self.masters, *buffers, *optimizers.tensors_in(self.optimizer)]


class Zero12Model(ZeroModel):
    """Stages 1 and 2."""

    def __init__(self, engine: Engine, model: Model) -> None:
        super().__init__(engine, model)
        fill(model, self.dtype, but_trained=True)
        for name, parameter in model.named_weights():
            if not parameter.requires_grad:
                self.check_rounding(name, parameter.detach())
        source = with_new_parameters(model, lambda parameter: parameter.data)  # DeepSpeed will cast the model's own
        self.start(model)
        groups = self.optimizer.param_groups
        self.masters = [group["params"][0] for group in groups]
        for name in self.shapes:
            if found := self._parameters[name]._hp_mapping:
                whole, flat = found.lp_fragment_address, found.hp_fragment_address
                master = self.masters[self._group_of[self._parameters[name]]]
                cut = functools.partial(_flat_part, whole.start, whole.numel)
                self.pieces[name] = ParamShard(cut, master, slice(flat.start, flat.start + flat.numel))
        self.fill(source.initial_weights(self.shapes))
        self.begin([group["params"][0] for group in groups if group["kind"] == "table"])

    def arrange_groups(self) -> None:
        """Each group becomes one flat partition on each rank, so a large one is split for bitsandbytes."""
        if optimizers.is_8bit(self.optimizer):
            limit = self.max_8bit_elements() * self.peers.size
            self.optimizer.param_groups = _split_groups(self.optimizer.param_groups, limit)
        self._group_of: dict[Tensor, int] = {}
        for index, group in enumerate(self.optimizer.param_groups):
            self._group_of |= dict.fromkeys(group["params"], index)

    def assign(self, name: str, whole: Tensor) -> None:
        self._parameters[name].data.copy_(whole)

    def infer(self, samples: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        return infer(self, samples)

    def resident_weights(self) -> Iterable[Tensor]:
        return self._parameters.values()


class Zero3Model(ZeroModel):
    """Stage 3."""

    def __init__(self, engine: Engine, model: Model) -> None:
        super().__init__(engine, model)
        live = self.shard_weights()
        for module in live.branching():  # gathered as a whole, since ranks would ask for different parts of it
            self._deepspeed.utils.set_z3_leaf_module(module, True)
        with self.checking_settings():
            self._partition(live)
        self.start(live)
        self._engine.empty_partition_cache()
        if self.optimizer:
            zero = self._engine.optimizer
            self.masters = list(zero.fp32_partitioned_groups_flat)
            for name in self.shapes:
                index, offset, _ = zero.grad_position[zero.get_param_id(self._parameters[name])]
                start, count = self._extent(name)
                cut = functools.partial(_flat_part, start, count)
                self.pieces[name] = ParamShard(cut, self.masters[index], slice(offset, offset + count))
        self.fill(model.initial_weights(self._parameters))
        if self.optimizer:
            self.begin([self.pieces[name].master for name in self._tables])

    def dtype_of(self, name: str) -> torch.dtype:
        """DeepSpeed keeps in fp32 what the model's family lists, unless the weights are offloaded."""
        return self._parameters[name].ds_tensor.dtype

    def assign(self, name: str, whole: Tensor) -> None:
        start, count = self._extent(name)
        self._parameters[name].ds_tensor.data[:count].copy_(_flat_part(start, count, whole))

    def infer(self, samples: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        for pack, is_real in self.passes(samples):
            output = self._engine(pack)
            self.peers.heartbeat()
            if is_real:
                yield pack, output

    def whole(self) -> contextlib.AbstractContextManager[Any]:
        return self.lend(self.gathered(self._parameters))

    def resident_weights(self) -> Iterable[Tensor]:
        return [parameter.ds_tensor for parameter in self._parameters.values()]

    def _partition(self, live: Model) -> None:
        """One parameter at a time, so that a cast never makes the whole model."""
        first = None
        for parameter in live.parameters():
            parameter.data = parameter.data.to(self.stored_dtype, copy=True)
            if first is None:
                first, holder = parameter, torch.nn.ParameterList([parameter])
                self._deepspeed.zero.Init(
                    holder, config_dict_or_path=self._settings, dtype=self.stored_dtype, **self._offload()
                )
            else:
                first.convert_to_zero_parameters([parameter])  # type: ignore[attr-defined]

    def _offload(self) -> dict[str, Any]:
        found = self._settings["zero_optimization"].get("offload_param", {})
        return (
            {"remote_device": "cpu", "pin_memory": found.get("pin_memory", False)}
            if found.get("device") == "cpu"
            else {}
        )

    def _extent(self, name: str) -> tuple[int, int]:
        """Where this rank's partition starts in the flat parameter, and how much of it is not padding."""
        parameter = self._parameters[name]
        size = parameter.ds_tensor.ds_numel
        start = min(size * self.peers.rank, parameter.ds_numel)
        return start, min(size, parameter.ds_numel - start)

    def gathered(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        buckets: list[dict[str, Any]] = []
        for name, parameter in ((name, self._parameters[name]) for name in names):
            if not buckets or sum(one.ds_numel * one.element_size() for one in buckets[-1].values()) > BUCKET_BYTES:
                buckets.append({})
            buckets[-1][name] = parameter
        for bucket in buckets:
            self.peers.barrier()
            with self._deepspeed.zero.GatheredParameters(list(bucket.values())):
                yield from ((name, parameter.data.to(self.place, copy=True)) for name, parameter in bucket.items())


def _split_groups(groups: Sequence[dict[str, Any]], limit: float) -> list[dict[str, Any]]:
    """Return groups with the same settings and order, and up to `limit` elements. A larger parameter goes alone."""
    parts: list[dict[str, Any]] = []
    for group in groups:
        size = 0
        for index, parameter in enumerate(group["params"]):
            if index == 0 or size + parameter.numel() > limit:
                parts.append(group | {"params": []})
                size = 0
            parts[-1]["params"].append(parameter)
            size += parameter.numel()
    return parts


def _flat_part(start: int, count: int, whole: Tensor) -> Tensor:
    return whole.reshape(-1)[start : start + count]


@functools.cache
def _import_deepspeed(device_type: str) -> Any:
    os.environ["DS_ACCELERATOR"] = device_type
    with contextlib.redirect_stdout(sys.stderr):  # where its log then stays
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
        accelerator.is_fp64_supported = lambda: False  # or ZeRO-3 would reduce its norm in it, which HCCL cannot
        accelerator.is_fp16_supported = lambda: True  # it asks a CPU whether fp16 is fast
        deepspeed.init_distributed(torch.distributed.get_backend(), verbose=False)
    return deepspeed
