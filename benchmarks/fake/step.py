"""A step of a run on one fake rank: the real engine, models and packs, on samples that fill every pass."""

import functools
import math
import warnings
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers import AutoConfig

from benchmarks.fake.accelerator import install_accelerator, join_fake_group
from benchmarks.fake.ledger import Ledger
from benchmarks.fake.tensors import FakeTensors
from trainers.config.targets import load_target
from trainers.data.pack import Pack
from trainers.data.sample import Sample
from trainers.devices import Device
from trainers.distributed.peers import Peers
from trainers.engines.base import ACTOR, REFERENCE, Engine, Role, Update
from trainers.models.builder import ModelBuilder
from trainers.models.causal_lm import PackedLM, PolicyOutput
from trainers.models.critic import Critic
from trainers.models.hf.loader import ModelLoader
from trainers.models.lora.adapter import new_adapter
from trainers.planning.activations import PASSES_PER_STAGE
from trainers.planning.deepspeed_json import offloaded
from trainers.planning.memory import ASSUMED_LORA_RANK
from trainers.planning.run_setup import RunSetup
from trainers.planning.shape import find_config
from trainers.rollout.builtin import BuiltinSampler
from trainers.rollout.decoding.block_manager import blocks_for
from trainers.rollout.decoding.kv_cache import KVCache

PASSES = 2  # The second meets the gradient of the first, and later ones meet nothing new.


class Peaks(NamedTuple):
    """The most bytes that are live at once."""

    update: float
    sampling: float  # 0 for a run that does not sample


def count(setup: RunSetup, rank: int) -> Peaks:
    """Return the peaks of that rank's second step. Call it in a process of its own."""
    config = setup.config
    if config.hw.device == "cpu" or offloaded(config):
        raise ValueError("Only a run on accelerators can be counted, and ZeRO's offload would count as on the device.")
    if set(config.algo.frozen_roles) - {REFERENCE}:
        raise ValueError("Of the frozen roles, only a reference can be counted.")
    ledger = Ledger()
    device = install_accelerator(config.hw, setup.capacity, ledger)
    peers = join_fake_group(rank, setup.devices).data_parallel(config.engine.tp, config.engine.pp)
    config.train.precision = setup.precision
    with FakeTensors(ledger), ledger.following_resizes(), warnings.catch_warnings(action="ignore"):
        engine = _build_engine(setup, device, peers)
        # The first step makes the optimizer's state, and shows ZeRO-3 what to prefetch.
        _train(engine, _samples(setup, peers.size, passes=1))

        ledger.reset_peak()
        passes = PASSES_PER_STAGE * config.engine.pp if config.engine.pp > 1 else PASSES
        samples = _samples(setup, peers.size, passes)
        for role in engine.roles:
            if config.algo.needs.sampler or not engine.roles[role].trainable:
                deque(engine.infer(role, samples[:1]), maxlen=0)
        _train(engine, samples)
        update = ledger.peak
        if not config.algo.needs.sampler:
            return Peaks(update, 0)
        sample = _sample_with_vllm if config.rollout.name == "vllm" else _sample
        return Peaks(update, sample(setup, engine, ledger))


def _build_engine(setup: RunSetup, device: Device, peers: Peers) -> Engine:
    """Return the engine with the roles that the algorithm declares, on the model's real class with seeded weights."""
    config = setup.config
    settings = config.model
    hf_config = AutoConfig.for_model(**find_config(settings, may_ask_hub=False) or {})
    loader = ModelLoader(None, hf_config, device.torch_device, to_nf4=bool(settings.quantize))
    adapter = None
    if settings.lora.init:
        adapter = new_adapter(settings.lora, loader.weight_source.skeleton, False, ASSUMED_LORA_RANK)
    builder = ModelBuilder(settings, loader, adapter, config.seed, trains_towers=False)
    if settings.quantize and config.engine.shards_weights:
        builder.leave_nf4_to_engine()

    policy = functools.partial(builder.policy, 1.0, setup.longest, trained_tokens=[])
    roles = {ACTOR: Role(functools.partial(policy, True), trainable=True)}
    if REFERENCE in config.algo.frozen_roles:
        is_base = builder.is_reference_the_base([])
        roles[REFERENCE] = Role(functools.partial(policy, False), False, is_saved=False, is_actors_base=is_base)
    if "critic" in config.algo.needs.trained:
        roles["critic"] = Role(lambda: Critic(policy(True)), trainable=True)
    engine = load_target("engine._target_", config.engine._target_)(config, device, peers, roles)
    builder.release()
    assert isinstance(engine.structure(ACTOR), PackedLM), "the fast path has failed on fake tensors"
    return engine


def _samples(setup: RunSetup, data_ranks: int, passes: int) -> list[Sample]:
    """Return samples that fill that many packs, or the rank's share of a batch if that is less."""
    config = setup.config
    pack_tokens = max(config.train.micro_tokens * config.engine.cp, setup.longest)
    batch = config.train.batch_size
    prompt_length = 1
    prompts_per_pack = 1
    if config.algo.needs.sampler:
        rollout = config.rollout
        batch = (config.train.mini_batch_size or batch) * rollout.samples
        prompt_length = setup.longest - rollout.max_new_tokens
        prompts_per_pack = math.ceil(pack_tokens / (prompt_length + rollout.samples * rollout.max_new_tokens))
    room = max(pack_tokens // prompts_per_pack - prompt_length, 1)  # for the responses to one prompt
    responses = math.ceil(room / (setup.longest - prompt_length + 1))

    generator = np.random.default_rng(0)
    samples = []
    for index in range(passes * prompts_per_pack):
        prompt = np.full(prompt_length, index)
        for _ in range(responses):
            response = generator.integers(setup.shape.vocab_size, size=room // responses + 1)
            samples.append(Sample(prompt, response, np.ones(len(response), dtype=bool)))
    return samples[: math.ceil(batch / data_ranks)]


def _train(engine: Engine, samples: list[Sample]) -> None:
    for name, role in engine.roles.items():
        if role.trainable and not engine.update(Update(samples, _loss, name), lr=1e-6):
            raise RuntimeError(f"The {name} has taken no step: {engine.last_skip}")


def _loss(output: PolicyOutput | Tensor, pack: Pack) -> tuple[Tensor, dict[str, Tensor]]:
    """Stand in for the algorithm's loss, which has only a few numbers for each token."""
    return (output.log_probs if isinstance(output, PolicyOutput) else output).sum(), {}


def _sample(setup: RunSetup, engine: Engine, ledger: Ledger) -> int:
    """Return the peak of the built-in sampler's set-up, with the cache that one group fills. Nothing is decoded."""
    config = setup.config
    tokens = setup.longest + (config.rollout.samples - 1) * config.rollout.max_new_tokens
    with engine.sampling() as model:
        ledger.reset_peak()  # Until here, what rollout.offload moves was still on the device.
        with BuiltinSampler(config, engine.device).serve(model, on_progress=lambda: None):
            KVCache(model).allocate(blocks_for(tokens), config.rollout.samples)
            return ledger.peak


def _sample_with_vllm(setup: RunSetup, engine: Engine, ledger: Ledger) -> int:
    """Return the peak while the weights are gathered for vLLM, and while it has its share of the device."""
    rollout = setup.config.rollout
    weights: Any = engine.structure(ACTOR).named_weights()
    with engine.fetching_weights() as fetch:
        ledger.reset_peak()
        elements = sum(weight.numel() for _, weight in fetch([name for name, _ in weights]))
        while_loading = ledger.peak + elements * engine.dtype.itemsize // rollout.tp
        return max(while_loading, ledger.live + int(rollout.memory_share * setup.capacity))
