"""rollout=builtin: continuous batching on the trainer's own model."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence

import torch

from trainers.config.schema import Config
from trainers.devices import Device, is_out_of_memory
from trainers.kernels import BLOCK
from trainers.models.causal_lm import CausalLM, PackedLM
from trainers.models.lora import merging
from trainers.rollout.base import Generate, Request, Response, Sampling, WorkQueue
from trainers.rollout.decoding import plain
from trainers.rollout.decoding.block_manager import blocks_for
from trainers.rollout.decoding.decode import few_row_layers
from trainers.rollout.decoding.graphs import DecodeGraphs
from trainers.rollout.decoding.kv_cache import KVCache
from trainers.rollout.decoding.runner import ModelRunner
from trainers.rollout.decoding.scheduler import Scheduler

log = logging.getLogger(__name__)

# The work space that the KV cache leaves free.
PREFILL_COPIES = 32  # Of a token's hidden state, for what one layer makes of it.
LOGITS_COPIES = 16  # Of a sequence's fp32 logits: top-p sorts them, and graphs keep memory of their own.


class BuiltinSampler:
    """A `Sampler` whose samples do not depend on its limits, so it can lower them when it runs out of memory."""

    def __init__(self, config: Config, device: Device) -> None:
        self._device = device
        self._train_config = config.train
        self._max_sequences = config.rollout.max_sequences
        self._kv_tokens = config.rollout.kv_tokens
        self._prefill_tokens = 0  # It is read at the first rollout, after engine=auto has chosen it.
        self._last_num_blocks = 0
        self._cache: KVCache | None = None
        self._graphs = DecodeGraphs(device)

    @contextlib.contextmanager
    def serve(self, model: CausalLM, on_progress: Callable[[], None]) -> Iterator[Generate]:
        self._prefill_tokens = self._prefill_tokens or self._train_config.micro_tokens
        with merging.merged(model.hf_model, self._device.free_bytes()):
            if isinstance(model, PackedLM):
                self._graphs.reset_if_weights_moved(model)
                with few_row_layers(model):
                    yield functools.partial(self._generate, model, on_progress)
            else:
                yield functools.partial(plain.generate, model, on_progress)

    def _generate(
        self,
        model: PackedLM,
        on_progress: Callable[[], None],
        requests: Sequence[Request],
        sampling: Sampling,
        queue: WorkQueue | None = None,
    ) -> Iterator[tuple[int, list[Response]]]:
        """Yield each request's index and responses. Out of memory, start the unfinished ones again with less."""
        if not requests:
            return
        work = _RankWork(queue or WorkQueue(len(requests)))
        while True:
            try:
                yield from self._run(model, on_progress, requests, sampling, work)
                return
            except Exception as error:
                if not is_out_of_memory(error) or self._max_sequences == 1:
                    raise
            work.restart_unfinished()
            self._halve_limits(num_samples=work.max_unfinished * sampling.samples)

    @torch.inference_mode()
    def _run(
        self,
        model: PackedLM,
        on_progress: Callable[[], None],
        requests: Sequence[Request],
        sampling: Sampling,
        work: "_RankWork",
    ) -> Iterator[tuple[int, list[Response]]]:
        if self._cache is None:
            self._cache = KVCache(model)
        cache = self._cache
        num_blocks = self._num_blocks(model, cache, requests, sampling, work.max_unfinished)
        self._last_num_blocks = num_blocks
        scheduler = Scheduler(requests, sampling, work.take, num_blocks, self._max_sequences, self._device.lookahead)
        runner = ModelRunner(model, cache, self._graphs, sampling, self._prefill_tokens)
        try:
            cache.allocate(num_blocks)
            while True:
                batch = scheduler.schedule()
                if batch is None:
                    return
                tokens, log_probs = runner.run(batch)  # [steps, samples]
                on_progress()
                for group in scheduler.postprocess(batch, tokens, log_probs):
                    work.finish(group.request_index)
                    yield group.request_index, [group.responses[sample] for sample in range(sampling.samples)]
        finally:
            cache.release()

    def _num_blocks(
        self, model: PackedLM, cache: KVCache, requests: Sequence[Request], sampling: Sampling, max_requests: int
    ) -> int:
        """Return as many blocks as `max_requests` at once can use, within the budget. One sequence always fits."""
        prompt_lengths = sorted((len(request.prompt_ids) for request in requests), reverse=True)
        longest = prompt_lengths[0] + sampling.max_new_tokens
        num_sequences = min(max_requests * sampling.samples, self._max_sequences)
        num_prompts = min(num_sequences, max_requests)
        prompt_blocks = sum(blocks_for(length) for length in prompt_lengths[:num_prompts])
        # A sequence's first block also has the end of its prompt.
        response_blocks = num_sequences * (blocks_for(sampling.max_new_tokens) + 1)

        head = model.hf_model.get_output_embeddings().weight
        vocabulary, hidden_size = head.shape
        prefill_bytes = PREFILL_COPIES * max(self._prefill_tokens, longest) * hidden_size * head.element_size()
        logits_bytes = LOGITS_COPIES * num_sequences * vocabulary * 4
        cache_bytes = self._device.cache_share * (self._device.free_bytes() - prefill_bytes - logits_bytes)
        budget_tokens = self._kv_tokens or int(cache_bytes / cache.token_bytes)

        num_blocks = min(prompt_blocks + response_blocks, budget_tokens // BLOCK)
        return max(num_blocks, blocks_for(longest))

    def _halve_limits(self, num_samples: int) -> None:
        """Halve what was in use, which may be less than the limits allowed: at most `num_samples` sequences."""
        self._max_sequences = max(1, min(self._max_sequences, num_samples) // 2)
        self._prefill_tokens = max(1, self._prefill_tokens // 2)
        if self._last_num_blocks:
            self._kv_tokens = self._last_num_blocks * BLOCK // 2
        log.warning(
            f"Out of memory. This rank goes on with {self._max_sequences} sequences at once, with the same result."
        )


class _RankWork:
    """The requests that this rank has taken from the queue, which no other rank will sample."""

    def __init__(self, queue: WorkQueue) -> None:
        self.max_unfinished = queue.share
        self._queue = queue
        self._unfinished: set[int] = set()
        self._to_restart: list[int] = []

    def take(self) -> int | None:
        if self._to_restart:
            return self._to_restart.pop(0)
        index = self._queue.take(len(self._unfinished))
        if index is not None:
            self._unfinished.add(index)
        return index

    def finish(self, index: int) -> None:
        self._unfinished.remove(index)

    def restart_unfinished(self) -> None:
        self._to_restart = sorted(self._unfinished)
