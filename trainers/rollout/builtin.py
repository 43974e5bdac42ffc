"""rollout=builtin: continuous batching on the trainer's own model."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from trainers.config.schema import Config
from trainers.devices import Device, is_out_of_memory
from trainers.kernels import BLOCK
from trainers.models.causal_lm import CausalLM, PackedLM
from trainers.models.lora import merging
from trainers.rollout.base import Generate, Request, Response, Sampling, WorkQueue
from trainers.rollout.decoding import plain
from trainers.rollout.decoding.decode import few_row_layers
from trainers.rollout.decoding.draw import draw
from trainers.rollout.decoding.graphs import Graphs
from trainers.rollout.decoding.kv_cache import KVCache, blocks_for
from trainers.rollout.decoding.prefill import prefill
from trainers.rollout.decoding.scheduler import Batch, Scheduler

log = logging.getLogger(__name__)

# The work space that the KV cache leaves free.
PREFILL_COPIES = 32  # of a token's hidden state, for what one layer makes of it
LOGITS_COPIES = 16  # of a sequence's fp32 logits: top-p sorts them, and graphs keep memory of their own


class BuiltinSampler:
    def __init__(self, config: Config, device: Device) -> None:
        self._device = device
        self._max_sequences, self._kv_tokens = config.rollout.max_sequences, config.rollout.kv_tokens
        self._train = config.train
        self._prefill_tokens = 0
        self._last_kv_tokens = 0
        self._cache: KVCache | None = None
        self._graphs = Graphs(device)

    @contextlib.contextmanager
    def serve(self, model: CausalLM, on_progress: Callable[[], None]) -> Iterator[Generate]:
        self._prefill_tokens = self._prefill_tokens or self._train.micro_tokens  # engine=auto has settled it by now.
        with merging.merged(model.hf_model, self._device.free_bytes()):
            if isinstance(model, PackedLM):
                self._graphs.follow(model)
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
        """Out of memory, it takes up its unfinished requests again with less at once, and draws the same tokens."""
        queue, in_hand = queue or WorkQueue(len(requests)), set[int]()
        again: list[int] = []

        def take() -> int | None:
            if (index := again.pop() if again else queue.take(len(in_hand))) is not None:
                in_hand.add(index)
            return index

        while requests:
            try:
                for index, responses in self._decode(model, on_progress, requests, sampling, take, queue.share):
                    in_hand.remove(index)
                    yield index, responses
                return
            except Exception as error:
                if not is_out_of_memory(error) or self._max_sequences == 1:
                    raise
            again[:] = sorted(in_hand, reverse=True)
            self._max_sequences = max(1, min(self._max_sequences, queue.share * sampling.samples) // 2)
            self._kv_tokens = self._last_kv_tokens // 2 or self._kv_tokens
            self._prefill_tokens = max(1, self._prefill_tokens // 2)
            log.warning(
                f"Out of memory. This rank goes on with {self._max_sequences} sequences at once, with the same result."
            )

    @torch.inference_mode()
    def _decode(
        self,
        model: PackedLM,
        on_progress: Callable[[], None],
        requests: Sequence[Request],
        sampling: Sampling,
        take: Callable[[], int | None],
        most: int,
    ) -> Iterator[tuple[int, list[Response]]]:
        if self._cache is None:
            self._cache = KVCache(
                [(key.to(query), value.to(query)) for query, key, value, _ in model.trace_attention()]
            )
        cache = self._cache
        blocks = self._capacity(model, cache, requests, sampling, most)
        self._last_kv_tokens = blocks * BLOCK
        scheduler = Scheduler(requests, sampling, take, blocks, self._max_sequences, self._device.lookahead)
        try:
            cache.allocate(blocks)
            while batch := scheduler.schedule():
                run = self._prefill if batch.is_prefill else self._decode_steps
                tokens, log_probs = run(model, cache, batch, sampling)
                on_progress()
                for group in scheduler.advance(batch, tokens, log_probs):
                    yield group.index, [group.responses[sample] for sample in range(sampling.samples)]
        finally:
            cache.release()

    def _prefill(self, model: PackedLM, cache: KVCache, batch: Batch, sampling: Sampling) -> tuple[np.ndarray, ...]:
        """Return the samples' next tokens and their log-probs, as [1, samples]."""
        logits = model.logits(prefill(model, cache, batch.rows, self._prefill_tokens))
        owners = torch.from_numpy(batch.owners()).to(model.device)
        uniforms = torch.from_numpy(batch.uniforms()[0]).to(model.device)
        return tuple(part.cpu().numpy()[None] for part in draw(logits, owners, uniforms, sampling))

    def _decode_steps(
        self, model: PackedLM, cache: KVCache, batch: Batch, sampling: Sampling
    ) -> tuple[np.ndarray, ...]:
        """Return the samples' next tokens and their log-probs, as [steps, samples]."""
        cache.copy_blocks(batch.copies)
        state, step = self._graphs.prepare(model, cache, batch, sampling)
        state.load(batch)
        for _ in range(batch.steps):
            step()
        return state.drawn(batch)

    def _capacity(
        self, model: PackedLM, cache: KVCache, requests: Sequence[Request], sampling: Sampling, most: int
    ) -> int:
        """Return as many blocks as `most` of these requests can use, within the budget. One sequence always fits."""
        prompts = sorted((len(request.prompt_ids) for request in requests), reverse=True)
        longest = prompts[0] + sampling.max_new_tokens
        rows = min(most * sampling.samples, self._max_sequences)
        # A row's first block also has the end of its prompt.
        useful = sum(map(blocks_for, prompts[: min(rows, most)])) + rows * (blocks_for(sampling.max_new_tokens) + 1)

        head = model.hf_model.get_output_embeddings().weight
        vocabulary, width = head.shape
        work_space = PREFILL_COPIES * max(self._prefill_tokens, longest) * width * head.element_size()
        work_space += LOGITS_COPIES * rows * vocabulary * 4
        room = self._device.cache_share * (self._device.free_bytes() - work_space)
        budget = self._kv_tokens or int(room / cache.token_bytes)
        return max(min(useful, budget // BLOCK), blocks_for(longest))
