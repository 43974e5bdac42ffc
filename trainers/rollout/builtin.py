"""rollout=builtin: continuous batching on the trainer's own model."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from trainers.config.schema import Config
from trainers.devices import Device, is_out_of_memory
from trainers.kernels import BLOCK
from trainers.models.causal_lm import CausalLM, PackedLM
from trainers.models.lora import merging
from trainers.rollout.base import Demand, EpisodeId, Generate, Response, Sampling, Turn
from trainers.rollout.decoders import TurnSampler
from trainers.rollout.decoding import plain
from trainers.rollout.decoding.block_manager import blocks_for
from trainers.rollout.decoding.few_rows import few_row_layers
from trainers.rollout.decoding.graphs import DecodeGraphs
from trainers.rollout.decoding.kv_cache import KVCache
from trainers.rollout.decoding.recorded import RecordedSteps
from trainers.rollout.decoding.runner import ModelRunner
from trainers.rollout.decoding.scheduler import Scheduler
from trainers.rollout.decoding.tapes import DecodeTapes

log = logging.getLogger(__name__)

# The work space that the KV cache leaves free.
PREFILL_COPIES = 32  # Of a token's hidden state, for what one layer makes of it.
LOGITS_COPIES = 16  # Of a sequence's fp32 logits: top-p sorts them, and graphs keep memory of their own.

STATES_SHARE = 0.5  # A hybrid's states take at most this much of the cache's memory.


@dataclass
class _Limits:
    """How much runs at once. The samples do not depend on it, so it can be lowered when memory runs out."""

    sequences: int
    kv_tokens: int | None
    prefill_tokens: int = 0  # It is read at the first rollout, after engine=auto has chosen it.


class BuiltinSampler:
    """A `Sampler` that draws the same tokens whatever the layout."""

    def __init__(self, config: Config, device: Device) -> None:
        self._device = device
        self._train_config = config.train
        self._limits = _Limits(config.rollout.max_sequences, config.rollout.kv_tokens)
        self._cache: KVCache | None = None
        self._recorded = DecodeTapes() if device.is_cpu else DecodeGraphs(device)

    @contextlib.contextmanager
    def serve(self, model: CausalLM, on_progress: Callable[[], None]) -> Iterator[Generate]:
        self._limits.prefill_tokens = self._limits.prefill_tokens or self._train_config.micro_tokens
        with merging.merged(model.hf_model, self._device.free_bytes()):
            if isinstance(model, PackedLM):
                self._recorded.reset_if_weights_moved(model)
                with few_row_layers(model):
                    yield TurnSampler(functools.partial(self._open_decoder, model, on_progress))
            else:
                yield functools.partial(plain.generate, model, on_progress)

    @contextlib.contextmanager
    def _open_decoder(
        self, model: PackedLM, on_progress: Callable[[], None], sampling: Sampling, demand: Demand
    ) -> Iterator["_Decoder"]:
        if self._cache is None:
            with torch.inference_mode():
                self._cache = KVCache(model)
        try:
            yield _Decoder(
                model, self._cache, self._recorded, self._device, self._limits, sampling, demand, on_progress
            )
        finally:
            self._cache.release()
            self._recorded.release()


@dataclass
class _Decoder:
    """A `Decoder` on the trainer's model. Out of memory, it starts its unfinished turns again with less."""

    model: PackedLM
    cache: KVCache
    recorded: RecordedSteps
    device: Device
    limits: _Limits
    sampling: Sampling
    demand: Demand
    on_progress: Callable[[], None]
    ranks: int = 1

    def __post_init__(self) -> None:
        self._unfinished: dict[Turn, None] = {}  # A set that keeps its order.
        self._start()

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def has_room(self) -> bool:
        return self._scheduler.has_room(self.sampling.samples)

    def add(self, turn: Turn) -> None:
        self._unfinished[turn] = None
        self._scheduler.add(turn)

    def step(self) -> list[tuple[Turn, Response]]:
        self.on_progress()
        try:
            return self._step()
        except Exception as error:
            if not is_out_of_memory(error) or self.limits.sequences == 1:
                raise
        self.cache.release()
        self._halve_limits()
        self._start()
        return []

    def release(self, episode: EpisodeId) -> None:
        self._scheduler.paused.release(episode)

    def _start(self) -> None:
        sampling = self.sampling
        self._num_blocks, self._num_sequences = self._choose_sizes()
        self._is_allocated = False
        self._scheduler = Scheduler(
            sampling.stop_ids, self._num_blocks, self._num_sequences, self.device.lookahead, self.model.is_hybrid
        )
        self._runner = ModelRunner(self.model, self.cache, self.recorded, sampling, self.limits.prefill_tokens)
        for turn in self._unfinished:
            self._scheduler.add(turn)

    @torch.inference_mode()
    def _step(self) -> list[tuple[Turn, Response]]:
        batch = self._scheduler.schedule()
        if batch is None:
            return []
        if not self._is_allocated:
            self.cache.allocate(self._num_blocks, self._num_sequences)
            self._is_allocated = True
        tokens, log_probs = self._runner.run(batch)  # [steps, samples]
        finished = self._scheduler.postprocess(batch, tokens, log_probs)
        for turn, _ in finished:
            del self._unfinished[turn]
        return finished

    def _choose_sizes(self) -> tuple[int, int]:
        """Return as many blocks and sequences as the demand can use at once, within the budget. One always fits."""
        demand = self.demand
        num_sequences = self._most_sequences()
        prompt_blocks = sum(blocks_for(length) for length in demand.prompt_lengths[:num_sequences])
        # A sequence's first block also has the end of its prompt.
        response_blocks = num_sequences * (blocks_for(self.sampling.max_new_tokens) + 1)
        if demand.step_tokens:
            growth = num_sequences * (blocks_for(demand.step_tokens) + 1)
            response_blocks = min(response_blocks, blocks_for(demand.begun_tokens) + growth)

        head = self.model.hf_model.get_output_embeddings().weight
        vocabulary, hidden_size = head.shape
        prefill_tokens = max(self.limits.prefill_tokens, demand.longest)
        prefill_bytes = PREFILL_COPIES * prefill_tokens * hidden_size * head.element_size()
        logits_bytes = LOGITS_COPIES * num_sequences * vocabulary * 4
        cache_bytes = self.device.cache_share * (self.device.free_bytes() - prefill_bytes - logits_bytes)
        if self.cache.state_bytes:
            num_sequences = max(1, min(num_sequences, int(STATES_SHARE * cache_bytes / self.cache.state_bytes)))
            cache_bytes -= num_sequences * self.cache.state_bytes
        else:  # An agent may run several turns at once, and they cost only their blocks.
            num_sequences = self.limits.sequences
        budget_tokens = self.limits.kv_tokens or int(cache_bytes / max(self.cache.token_bytes, 1))

        num_blocks = min(prompt_blocks + response_blocks, budget_tokens // BLOCK)
        return max(num_blocks, blocks_for(demand.longest)), num_sequences

    def _most_sequences(self) -> int:
        return min(self.demand.requests * self.sampling.samples, self.limits.sequences)

    def _halve_limits(self) -> None:
        """Halve what was in use, which may be less than the limits allowed."""
        limits = self.limits
        limits.sequences = max(1, self._most_sequences() // 2)
        limits.prefill_tokens = max(1, limits.prefill_tokens // 2)
        limits.kv_tokens = self._num_blocks * BLOCK // 2
        log.warning(
            f"Out of memory. This rank goes on with {limits.sequences} sequences at once, with the same result."
        )
