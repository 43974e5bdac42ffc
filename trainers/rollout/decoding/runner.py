"""Runs the scheduler's batches on the device."""

import numpy as np
import torch

from trainers.models.causal_lm import PackedLM
from trainers.rollout.base import Sampling
from trainers.rollout.decoding.kv_cache import KVCache
from trainers.rollout.decoding.prefill import prefill
from trainers.rollout.decoding.recorded import RecordedSteps
from trainers.rollout.decoding.sampling import sample_tokens
from trainers.rollout.decoding.sequence import Batch


class ModelRunner:
    """Turns a batch into tokens, and keeps the cache up to date."""

    def __init__(
        self,
        model: PackedLM,
        cache: KVCache,
        recorded: RecordedSteps,
        sampling: Sampling,
        prefill_tokens: int,
    ) -> None:
        """A pass of a prefill takes up to `prefill_tokens` tokens."""
        self._model = model
        self._cache = cache
        self._recorded = recorded
        self._sampling = sampling
        self._prefill_tokens = prefill_tokens

    def run(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Return the samples' next tokens and their log-probs, both as [steps, samples]."""
        self._cache.copy(batch.block_copies, batch.state_copies)
        if batch.is_prefill:
            return self._prefill(batch)
        return self._decode(batch)

    def _prefill(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        model = self._model
        hidden = prefill(model, self._cache, batch.sequences, self._prefill_tokens)
        logits = model.logits(hidden)  # [sequences, vocabulary]
        rows = torch.from_numpy(batch.sample_rows()).to(model.device)
        uniforms = torch.from_numpy(batch.uniforms()[0]).to(model.device)
        tokens, log_probs = sample_tokens(logits, rows, uniforms, self._sampling, model.media_token_ids)
        return tokens.cpu().numpy()[None], log_probs.cpu().numpy()[None]

    def _decode(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        state, step = self._recorded.prepare(self._model, self._cache, batch, self._sampling)
        state.upload(batch)
        for _ in range(batch.steps):
            step()
        return state.download(batch)
