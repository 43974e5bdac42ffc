"""The sequences that are being sampled, and the batches in which they run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from trainers.data.images.image import Images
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
    images: Images = ()
    tokens: list[int] = field(default_factory=list)  # Those drawn so far.
    log_probs: list[float] = field(default_factory=list)
    block_table: BlockTable = field(default_factory=list)  # While it runs, all but its last token are cached there.
    state_table: BlockTable = field(default_factory=list)  # In a hybrid, the one slot with the state after those.
    num_cached: int = 0  # A prefill starts after this many tokens.

    @property
    def ids(self) -> np.ndarray:
        return np.append(self.context, np.array(self.tokens, dtype=np.int32))

    @property
    def length(self) -> int:
        return len(self.context) + len(self.tokens)

    @property
    def position_offset(self) -> int:
        """What the model adds to a token's index, after the images, to get its position."""
        return sum(image.positions - image.tokens for image in self.images)

    def can_take(self, turn: Turn) -> bool:
        """Return whether the turn would begin as this sequence does."""
        group, _ = turn.episode
        if self.group != group or self.tokens or self.max_tokens != turn.max_tokens:
            return False
        return np.array_equal(self.context, turn.context)

    def fork(self, turns: Sequence[Turn], block_table: BlockTable, state_table: BlockTable) -> "SequenceState":
        """Return a copy that goes on with some of the samples."""
        return replace(
            self,
            rngs={turn: self.rngs[turn] for turn in turns},
            tokens=list(self.tokens),
            log_probs=list(self.log_probs),
            block_table=block_table,
            state_table=state_table,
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
    block_copies: Sequence[BlockCopy] = ()  # They are made first, and so are the next.
    state_copies: Sequence[BlockCopy] = ()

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
