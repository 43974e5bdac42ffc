"""The parts that time decoding and the update on one device, beside the limits that its memory and products set."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from trainers import kernels
from trainers.acceptance import shapes
from trainers.acceptance.device import first_device
from trainers.acceptance.outcome import PASSED, SKIPPED, Machine, Outcome
from trainers.algorithms.losses.aggregation import assign_token_weights
from trainers.config.errors import RunError
from trainers.config.schema import AlgoConfig, AlgoNeeds, Config, EngineConfig, OptimConfig, TrainConfig
from trainers.data.pack import Pack
from trainers.data.sample import Sample
from trainers.devices import Device
from trainers.distributed.peers import Peers
from trainers.engines.base import ACTOR, Role, Update
from trainers.engines.ddp import DDPEngine
from trainers.models.causal_lm import CausalLM, PolicyOutput
from trainers.models.fast_path import wrap_causal_lm
from trainers.planning import fit, memory
from trainers.planning.run_setup import RunSetup
from trainers.planning.shape import Shape
from trainers.rollout.base import Request, Sampling
from trainers.rollout.builtin import BuiltinSampler

DECODE_BATCH = 64  # The number of sequences that are decoded together.
NO_ROOM = Outcome(SKIPPED, "Not one layer of this model fits the device's free memory.")


class Workload(NamedTuple):
    """The sizes that are timed: the first two for decoding, and the others for an update."""

    prompt_tokens: int
    decode_steps: int
    sequences: int
    sequence_tokens: int


CPU_WORKLOAD = Workload(prompt_tokens=8, decode_steps=16, sequences=6, sequence_tokens=128)
ACCELERATOR_WORKLOAD = Workload(prompt_tokens=256, decode_steps=256, sequences=32, sequence_tokens=1024)


def decoding(machine: Machine, name: str) -> Outcome:
    """Time a decode step of the built-in sampler, and compare it with the roofline."""
    device, config, work = _start(machine)
    dtype = device.dtype_for(config.train.precision)
    longest = work.prompt_tokens + work.decode_steps + 1

    def needed_bytes(shape: Shape) -> float:
        weight_bytes = 4 * shape.parameters  # The model is built in fp32.
        cache_bytes = DECODE_BATCH * longest * _kv_numbers(shape) * dtype.itemsize
        return weight_bytes + cache_bytes

    shape = _deepest_that_fits(name, device, needed_bytes)
    if shape is None:
        return NO_ROOM
    bandwidth = _copy_bandwidth(device)
    rate = _product_rate(device, config)
    model = _random_model(name, shape, longest, device)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.compute_in(dtype)
    seconds = _seconds_per_token(BuiltinSampler(config, device), model, device, shape, work)
    rate = max(rate, _product_rate(device, config))

    context = work.prompt_tokens + work.decode_steps // 2  # A sequence's mean length.
    step_numbers, step_flops = _decode_step_cost(shape, context)
    memory_limit = step_numbers * dtype.itemsize / bandwidth
    product_limit = step_flops / rate
    limit = max(memory_limit, product_limit)
    cause = f"a copy at {bandwidth / 1e9:,.0f} GB/s" if limit == memory_limit else f"products at {_format_rate(rate)}"
    summary = (
        f"{seconds * 1e3:.2f} ms a token for {DECODE_BATCH} rows of about {context} tokens, "
        f"{_setting(name, shape, config)}: {seconds / limit:.2f} times the limit of {limit * 1e3:.2f} ms, "
        f"from {cause}."
    )
    figures = {
        "ms_per_token": seconds * 1e3,
        "memory_limit_ms": memory_limit * 1e3,
        "product_limit_ms": product_limit * 1e3,
        "times_the_limit": seconds / limit,
        "copy_bytes_per_second": bandwidth,
    }
    return Outcome(PASSED, summary, figures | _facts(device, config, shape, rate))


def update(machine: Machine, name: str) -> Outcome:
    """Time an AdamW step under `ddp`, and compare its rate with that of a large matrix product."""
    device, config, work = _start(machine)

    def needed_bytes(shape: Shape) -> float:
        setup = RunSetup(config, shape, work.sequence_tokens, 1, config.train.precision, device.total_bytes())
        return memory.estimate(setup, config.engine).total

    shape = _deepest_that_fits(name, device, needed_bytes)
    if shape is None:
        return NO_ROOM
    rate = _product_rate(device, config)
    actor = Role(functools.partial(_random_model, name, shape, work.sequence_tokens, device), trainable=True)
    engine = DDPEngine(config, device, Peers(), {ACTOR: actor})
    # A sample's last token is only predicted, so each has one more than the model reads.
    sequences = _random_ids(shape, work.sequences, work.sequence_tokens + 1)
    samples = [Sample(ids[:1], ids[1:], np.ones(work.sequence_tokens, dtype=bool)) for ids in sequences]
    assign_token_weights(samples, "token-mean", work.sequence_tokens)

    def step() -> None:
        if not engine.update(Update(samples, _cross_entropy), config.optim.lr):
            raise RunError("The update was skipped, for a lack of memory or a gradient that is not finite.")

    step()  # The first compiles the kernels, and makes the optimizer's state.
    tokens_per_second = work.sequences * work.sequence_tokens / device.best_time(step, repeats=2)
    rate = max(rate, _product_rate(device, config))
    mean_context = work.sequence_tokens // 2  # Causal attention reads half the pairs.
    flops = tokens_per_second * shape.training_flops(mean_context)
    summary = (
        f"{tokens_per_second:,.0f} tokens/s on {work.sequences} sequences of {work.sequence_tokens}, "
        f"{_setting(name, shape, config)}: {flops / rate:.0%} of a large product's {_format_rate(rate)}."
    )
    figures = {"tokens_per_second": tokens_per_second, "share_of_product_rate": flops / rate}
    return Outcome(PASSED, summary, figures | _facts(device, config, shape, rate))


def _start(machine: Machine) -> tuple[Device, Config, Workload]:
    """Return the device, the config of a plain run on it, and the work that suits it."""
    device = first_device(machine)
    hw = machine.config.hw
    work = CPU_WORKLOAD if device.is_cpu else ACCELERATOR_WORKLOAD
    precision = device.resolve_precision(machine.config.train.precision)
    train = TrainConfig(batch_size=work.sequences, micro_tokens=hw.micro_tokens, precision=precision)
    optim = OptimConfig("adamw", lr=1e-6)
    algo = AlgoConfig(needs=AlgoNeeds("demonstrations"))
    config = Config(hw=hw, algo=algo, engine=EngineConfig("ddp"), optim=optim, train=train)
    device.allow_tf32(False)
    kernels.start(hw.kernels, device.torch_device)
    return device, config, work


def _deepest_that_fits(name: str, device: Device, needed_bytes: Callable[[Shape], float]) -> Shape | None:
    """Return the model's shape with as many of its layers as fit the device, or None if not even one does."""
    whole = shapes.shape_of(name)
    usable_bytes = fit.USABLE * device.free_bytes()
    for layers in range(whole.num_layers, 0, -1):
        shape = dataclasses.replace(whole, num_layers=layers)
        if needed_bytes(shape) <= usable_bytes:
            return shape
    return None


def _random_model(name: str, shape: Shape, longest: int, device: Device) -> CausalLM:
    config = AutoConfig.for_model(**(shapes.CONFIGS[name] | {"num_hidden_layers": shape.num_layers}))
    torch.manual_seed(0)
    with device.torch_device:  # The host would take minutes to draw an 8B's weights.
        hf_model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return wrap_causal_lm(hf_model.eval(), 1.0, longest)


def _random_ids(shape: Shape, rows: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(shape.vocab_size, size=(rows, length), dtype=np.int32)


def _seconds_per_token(sampler: BuiltinSampler, model: CausalLM, device: Device, shape: Shape, work: Workload) -> float:
    """Time whole rollouts, and take off the time of one that ends with its prefill."""
    prompts = _random_ids(shape, DECODE_BATCH, work.prompt_tokens)
    requests = [Request(ids, (index,)) for index, ids in enumerate(prompts)]
    with sampler.serve(model, lambda: None) as generate:

        def rollout(new_tokens: int) -> None:
            # With no stop token, every response has the full length.
            for _, (response,) in generate(requests, Sampling(1, new_tokens, stop_ids=frozenset())):
                if len(response.ids) != new_tokens or not np.isfinite(response.log_probs).all():
                    raise RunError("The sampler gave a response that is too short, or log-probs that are not finite.")

        # The first of each compiles kernels and records graphs, so it is not the fastest.
        whole = device.best_time(lambda: rollout(1 + work.decode_steps))
        prefill = device.best_time(lambda: rollout(1))
    return (whole - prefill) / work.decode_steps


def _cross_entropy(scores: PolicyOutput, pack: Pack) -> tuple[Tensor, dict[str, Tensor]]:
    return -(pack.values("weight") * scores.log_probs).sum(), {}


def _product_rate(device: Device, config: Config) -> float:
    """Return the best of many products. Each is so short that a busy moment would set the limit too low."""
    return max(device.measure_flops(config.train.precision) for _ in range(10))


def _copy_bandwidth(device: Device) -> float:
    """Return the bytes that a large copy reads and writes in a second."""
    source = torch.ones(2**27 if device.is_cpu else 2**29, device=device.torch_device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / device.best_time(lambda: target.copy_(source), repeats=5)


def _decode_step_cost(shape: Shape, context: int) -> tuple[int, int]:
    """Return how many numbers a decode step must read, and its FLOPs, for sequences of `context` tokens."""
    # The head is read whole, and the embedding hardly at all.
    weights = shape.num_layers * shape.layer_parameters + shape.table_parameters
    cached = DECODE_BATCH * context * _kv_numbers(shape)
    attention_flops = 4 * shape.num_layers * shape.num_heads * shape.head_dim * context
    return weights + cached, DECODE_BATCH * (2 * weights + attention_flops)


def _kv_numbers(shape: Shape) -> int:
    """Return how many numbers the KV cache holds for a token."""
    return 2 * shape.num_layers * shape.num_kv_heads * shape.head_dim


def _setting(name: str, shape: Shape, config: Config) -> str:
    layers = shapes.shape_of(name).num_layers
    depth = f", with the {shape.num_layers} of its {layers} layers that fit" if shape.num_layers < layers else ""
    return f"in {config.train.precision}{depth}"


def _format_rate(rate: float) -> str:
    return f"{rate / 1e9:,.0f} GFLOP/s"


def _facts(device: Device, config: Config, shape: Shape, rate: float) -> dict[str, object]:
    return {
        "product_flops": rate,
        "layers": shape.num_layers,
        "precision": config.train.precision,
        "device": device.name,
        "kernels": kernels.describe(device.torch_device),
        "peak_gib": device.peak_bytes() / 2**30,
    }
