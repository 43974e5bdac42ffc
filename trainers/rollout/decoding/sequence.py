"""The sequences that are being sampled, and the batches in which they run."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from trainers.rollout.base import Response, Turn
from trainers.rollout.decoding.block_manager import BlockCopy, BlockTable
from trainers.rollout.decoding.sampling import SampleRng, check_finite


@dataclass(eq=False)
class SequenceState:
    """Turns of one group with the same context, which have drawn the same tokens so far. They run as one."""

    group: int
    context: np.ndarray
    max_tokens: int
    rngs: dict[Turn, SampleRng]  # One for each sample.
    tokens: list[int] = field(default_factory=list)  # Those drawn so far.
    log_probs: list[float] = field(default_factory=list)
    block_table: BlockTable = field(default_factory=list)  # While it runs, all but its last token are cached there.
    num_cached: int = 0  # A prefill starts after this many tokens.

    @property
    def ids(self) -> np.ndarray:
        return np.append(self.context, np.array(self.tokens, dtype=np.int32))

    @property
    def length(self) -> int:
        return len(self.context) + len(self.tokens)

    def can_take(self, turn: Turn) -> bool:
        """Return whether the turn would begin as this sequence does."""
        group, _ = turn.episode
        if self.group != group or self.tokens or self.max_tokens != turn.max_tokens:
            return False
        return np.array_equal(self.context, turn.context)

    def fork(self, turns: Sequence[Turn], block_table: BlockTable) -> "SequenceState":
        """Return a copy that goes on with some of the samples."""
        rngs = {turn: self.rngs[turn] for turn in turns}
        return SequenceState(
            self.group, self.context, self.max_tokens, rngs, list(self.tokens), list(self.log_probs), block_table
        )

    def to_response(self, truncated: bool) -> Response:
        log_probs = np.array(self.log_probs, dtype=np.float32)
        check_finite(log_probs)
        return Response(np.array(self.tokens, dtype=np.int32), log_probs, truncated)


@dataclass(frozen=True)
class Batch:
    """What the device does before the host looks again: one prefill, or some steps of decoding."""

    sequences: list[SequenceState]
    is_prefill: bool
    steps: int = 1
    block_copies: Sequence[BlockCopy] = ()  # They are made first.

    @property
    def num_samples(self) -> int:
        return sum(len(sequence.rngs) for sequence in self.sequences)

    def sample_rows(self) -> np.ndarray:
        """Return the index of each sample's sequence, as [samples]."""
        counts = [len(sequence.rngs) for sequence in self.sequences]
        return np.repeat(np.arange(len(self.sequences)), counts)

    def uniforms(self) -> np.ndarray:
        """Return the samples' random numbers, as [steps, samples, 2]."""
        by_sample = []
        for sequence in self.sequences:
            for rng in sequence.rngs.values():
                by_sample.append(rng.uniforms(len(sequence.tokens), self.steps))
        return np.stack(by_sample, axis=1)
