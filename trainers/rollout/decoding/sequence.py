"""The sequences that are being sampled, and the batches in which they run."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from trainers.rollout.base import Request, Response
from trainers.rollout.decoding.block_manager import BlockCopy, BlockTable
from trainers.rollout.decoding.sampling import SampleRng, check_finite


@dataclass(eq=False)
class SequenceGroup:
    """A request, and those of its responses that are finished."""

    request_index: int
    request: Request
    responses: dict[int, Response] = field(default_factory=dict)  # By the index of their sample.


@dataclass(eq=False)
class SequenceState:
    """The samples of a group that have drawn the same tokens so far. They are computed as one."""

    group: SequenceGroup
    rngs: list[SampleRng]  # One for each sample.
    tokens: list[int] = field(default_factory=list)  # The response so far.
    log_probs: list[float] = field(default_factory=list)
    block_table: BlockTable = field(default_factory=list)  # While it runs, all but its last token are cached there.
    reply_spans: tuple[range, ...] = ()  # Where in `tokens` an environment's replies are.
    forced_tokens: deque[int] = field(default_factory=deque)  # The rest of a reply, which is fed one token a step.

    @property
    def prompt_ids(self) -> np.ndarray:
        return self.group.request.prompt_ids

    @property
    def length(self) -> int:
        return len(self.group.request.prompt_ids) + len(self.tokens)

    def fork(self, rngs: list[SampleRng], block_table: BlockTable) -> "SequenceState":
        """Return a copy that goes on with some of the samples."""
        return SequenceState(self.group, rngs, list(self.tokens), list(self.log_probs), block_table, self.reply_spans)

    def add_reply(self, reply: list[int]) -> None:
        """Have the next steps append an environment's tokens in place of what they draw."""
        start = len(self.tokens)
        self.reply_spans += (range(start, start + len(reply)),)
        self.forced_tokens.extend(reply)

    def turns(self) -> list[list[int]]:
        """Return the model's own turns, which lie between the replies."""
        turns = []
        start = 0
        for span in self.reply_spans:
            turns.append(self.tokens[start : span.start])
            start = span.stop
        turns.append(self.tokens[start:])
        return turns

    def to_response(self, truncated: bool) -> Response:
        log_probs = np.array(self.log_probs, dtype=np.float32)
        check_finite(log_probs)
        is_own = None
        if self.reply_spans:
            is_own = np.ones(len(self.tokens), dtype=bool)
            for span in self.reply_spans:
                is_own[span.start : span.stop] = False
        return Response(np.array(self.tokens, dtype=np.int32), log_probs, truncated, is_own)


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
            for rng in sequence.rngs:
                by_sample.append(rng.uniforms(len(sequence.tokens), self.steps))
        return np.stack(by_sample, axis=1)
