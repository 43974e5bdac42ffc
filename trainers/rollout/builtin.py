"""rollout=builtin: continuous batching on the trainer's own model."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from trainers.config.schema import Config
from trainers.data.tree import grow_trees
from trainers.devices import Device, is_out_of_memory
from trainers.models import merging
from trainers.models.causal_lm import CausalLM, PackedLM
from trainers.rollout import plain
from trainers.rollout.base import Claims, Generate, Request, Response, Sampling
from trainers.rollout.cached_attention import Decode, Prefill
from trainers.rollout.draw import draw
from trainers.rollout.graphs import Graphs
from trainers.rollout.kv_cache import BLOCK, KVCache, LayerShape, blocks_for
from trainers.rollout.prepack import prepacked
from trainers.rollout.scheduler import Row, Scheduler

log = logging.getLogger(__name__)

CACHE_SHARE = 0.4  # of free memory; attention's work space and a prefill need some of the rest


class BuiltinSampler:
    def __init__(self, config: Config, device: Device) -> None:
        self._device = device
        self._max_sequences, self._kv_tokens = config.rollout.max_sequences, config.rollout.kv_tokens
        self._prefill_tokens = config.train.micro_tokens
        self._shapes: list[LayerShape] = []
        self._last_kv_tokens = 0
        self._graphs: Graphs | None = None
        self._may_record = True

    @contextlib.contextmanager
    def serve(self, model: CausalLM, on_progress: Callable[[], None]) -> Iterator[Generate]:
        with merging.merged(model.stock, self._device.free_bytes()):
            if isinstance(model, PackedLM):
                with prepacked(model), self._recording(model):
                    yield functools.partial(self._generate, model, on_progress)
            else:
                yield functools.partial(plain.generate, model, on_progress)

    @contextlib.contextmanager
    def _recording(self, model: PackedLM) -> Iterator[None]:
        recorder = self._device.recorder() if self._may_record else None
        self._graphs = Graphs(model, recorder) if recorder else None
        try:
            yield
        finally:
            graphs, self._graphs = self._graphs, None
            self._may_record = graphs is not None and (graphs.lacks_room or not graphs.has_failed)

    def _generate(
        self,
        model: PackedLM,
        on_progress: Callable[[], None],
        requests: Sequence[Request],
        sampling: Sampling,
        claims: Claims | None = None,
    ) -> Iterator[tuple[int, list[Response]]]:
        """Out of memory, it takes up its unfinished requests again with less at once, and draws the same tokens."""
        claims, in_hand = claims or Claims(len(requests)), set[int]()
        again: list[int] = []

        def take() -> int | None:
            if (index := again.pop() if again else claims.take(len(in_hand))) is not None:
                in_hand.add(index)
            return index

        while requests:
            try:
                for index, responses in self._decode(model, on_progress, requests, sampling, take, claims.share):
                    in_hand.remove(index)
                    yield index, responses
                return
            except Exception as error:
                if not is_out_of_memory(error) or self._max_sequences == 1:
                    raise
            again[:] = sorted(in_hand, reverse=True)
            self._max_sequences = max(1, min(self._max_sequences, claims.share * sampling.samples) // 2)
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
        cache = self._cache(model, requests, sampling, most)
        scheduler = Scheduler(requests, sampling, take, cache.capacity, self._max_sequences)
        while any(scheduled := scheduler.schedule()):
            running, entering = scheduled
            rows = running + entering
            logits = model.logits(self._run(model, cache, running, entering))
            owners = [i for i, row in enumerate(rows) for _ in row.dice]
            tokens, log_probs = draw(logits, owners, [die for row in rows for die in row.dice], sampling)
            on_progress()
            for group in scheduler.advance(rows, zip(tokens.tolist(), log_probs.tolist(), strict=True)):
                yield group.index, [group.responses[sample] for sample in range(sampling.samples)]

    def _run(self, model: PackedLM, cache: KVCache, running: list[Row], entering: list[Row]) -> Tensor:
        """The hidden state after each row's last token."""
        # Entering rows get their blocks after the decode, so that it finds none of theirs among its own.
        hidden = []
        if running:
            _arrange(cache, running)
            decode = Decode(cache, [(row.group.lease, row.lease) for row in running])
            hidden.append((self._graphs or model).hidden([row.tokens[-1] for row in running], decode.positions, decode))
        if entering:
            _arrange(cache, running + entering)
            hidden.append(self._prefill(model, cache, entering))
        return torch.cat(hidden)

    def _prefill(self, model: PackedLM, cache: KVCache, rows: list[Row]) -> Tensor:
        sequences = [np.append(row.group.prompt_ids, np.array(row.tokens, dtype=np.int32)) for row in rows]
        last: dict[int, Tensor] = {}
        for members, tree in grow_trees(sequences, self._prefill_tokens):
            attend = Prefill(cache, tree, [(rows[i].group.lease, rows[i].lease) for i in members])
            hidden = model.hidden(tree.tokens, tree.positions, attend)
            last.update(zip(members, hidden[[int(path[-1]) for path in tree.paths]], strict=True))
        return torch.stack([last[i] for i in range(len(rows))])

    def _cache(self, model: PackedLM, requests: Sequence[Request], sampling: Sampling, most: int) -> KVCache:
        """As large as `most` of these requests can use, within the budget. One sequence always fits."""
        self._shapes = self._shapes or [
            LayerShape(k.shape[1], k.shape[2], v.shape[2], v.dtype) for _, k, v, _ in model.survey()
        ]
        token_bytes = sum(shape.token_bytes for shape in self._shapes)
        budget = self._kv_tokens or int(CACHE_SHARE * self._device.free_bytes() / token_bytes)
        prompts = sorted((blocks_for(len(request.prompt_ids)) for request in requests), reverse=True)
        response = blocks_for(sampling.max_new_tokens)
        rows = min(most * sampling.samples, self._max_sequences)
        useful = sum(prompts[: min(rows, most)]) + rows * response
        blocks = max(min(useful, budget // BLOCK), prompts[0] + response)
        self._last_kv_tokens = blocks * BLOCK
        return KVCache(self._shapes, blocks, model.device)


def _arrange(cache: KVCache, rows: list[Row]) -> None:
    cache.arrange(list(dict.fromkeys(row.group.lease for row in rows)), [row.lease for row in rows])
