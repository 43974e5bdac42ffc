"""Which sequences run next. Finished ones leave, waiting ones are prefilled, and a full cache preempts some."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from trainers.kernels import BLOCK
from trainers.rollout.base import Request, Response, Sampling
from trainers.rollout.decoding.block_manager import BlockCopy, BlockManager, BlockTable, blocks_for
from trainers.rollout.decoding.sampling import SampleRng
from trainers.rollout.decoding.sequence import Batch, SequenceGroup, SequenceState

# A prefill costs a pass over the weights, so sequences enter in waves: once less than this share of the limits is used.
REFILL_BELOW = 0.75

Draws = tuple[list[int], list[float]]  # One sample's tokens and log-probs, from the steps of a batch.


class Scheduler:
    """Continuous batching. Each `schedule` is followed by a `postprocess` of its batch."""

    def __init__(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        take_request: Callable[[], int | None],
        num_blocks: int,
        max_samples: int,
        lookahead: int,
    ) -> None:
        """`take_request` returns the index of a further request, and is called only when there is room for one.

        A batch has up to `max_samples` samples and `lookahead` steps. Only with a lookahead of 1 can the host see
        when samples diverge, and let them share a sequence until then.
        """
        self._requests = requests
        self._sampling = sampling
        self._take_request = take_request
        self._blocks = BlockManager(num_blocks)
        self._max_samples = max_samples
        self._lookahead = lookahead
        self._running: list[SequenceState] = []
        self._waiting: deque[SequenceState] = deque()

    def schedule(self) -> Batch | None:
        """Return the next batch, whose sequences have the blocks that it needs, or None if all are finished."""
        admitted = self._admit()
        if admitted:
            return Batch(admitted, is_prefill=True)
        if self._running:
            return self._schedule_decode()
        return None

    def postprocess(self, batch: Batch, tokens: np.ndarray, log_probs: np.ndarray) -> list[SequenceGroup]:
        """Append what the samples have drawn, given as [steps, samples]. Return the groups that this finishes."""
        all_draws = zip(tokens.T.tolist(), log_probs.T.tolist(), strict=True)
        finished = []
        for parent in batch.sequences:
            draws = [next(all_draws) for _ in parent.rngs]
            for sequence, own_draws in self._fork(parent, draws):
                response = self._append(sequence, own_draws)
                if response is None:
                    self._running.append(sequence)
                    continue
                self._blocks.release(sequence.block_table)
                group = sequence.group
                for rng in sequence.rngs:
                    group.responses[rng.sample_index] = response
                if len(group.responses) == self._sampling.samples:
                    finished.append(group)
        return finished

    def _admit(self) -> list[SequenceState]:
        """Give waiting sequences their blocks, for as long as each sample could also take one more."""
        blocks = self._blocks
        num_samples = sum(len(sequence.rngs) for sequence in self._running)
        blocks_needed = blocks.capacity - blocks.num_free + num_samples
        if blocks_needed > REFILL_BELOW * blocks.capacity or num_samples > REFILL_BELOW * self._max_samples:
            return []

        cached = {sequence.group: sequence for sequence in self._running}  # One sequence of each group in the cache.
        admitted = []
        while True:
            if not self._waiting and self._has_room_for_group(num_samples):
                self._add_group()
            if not self._waiting:
                break
            sequence = self._waiting[0]
            prompt_blocks: BlockTable = []
            if sequence.group in cached:  # The blocks that the prompt fills are held once for its group.
                prompt_blocks = cached[sequence.group].block_table[: len(sequence.prompt_ids) // BLOCK]
            missing = blocks_for(sequence.length) - len(prompt_blocks)
            num_samples += len(sequence.rngs)
            fits = missing + num_samples <= blocks.num_free and num_samples <= self._max_samples
            if cached and not fits:  # An empty cache always takes one.
                break
            sequence.block_table = blocks.share(prompt_blocks) + blocks.allocate(missing)
            cached[sequence.group] = sequence
            admitted.append(self._waiting.popleft())
        return admitted

    def _has_room_for_group(self, num_samples: int) -> bool:
        """Return whether to take a further request. One that then had to wait could have run on another rank."""
        if num_samples == 0:
            return True
        wanted = num_samples + min(self._sampling.samples, self._max_samples)
        return wanted <= self._max_samples and wanted < self._blocks.num_free

    def _add_group(self) -> None:
        """Queue the samples of a further request, if there is one, in as few sequences as fit a batch."""
        index = self._take_request()
        if index is None:
            return
        group = SequenceGroup(index, self._requests[index])
        rngs = [SampleRng(group.request, sample) for sample in range(self._sampling.samples)]
        for start in range(0, len(rngs), self._max_samples):
            self._waiting.append(SequenceState(group, rngs[start : start + self._max_samples]))

    def _schedule_decode(self) -> Batch:
        """Reserve blocks for the next steps of the running sequences, and preempt the newest where there are none."""
        # No sequence may run past max_new_tokens, where a model may have no position left.
        longest = max(len(sequence.tokens) for sequence in self._running)
        steps = min(self._lookahead, self._sampling.max_new_tokens - longest)

        candidates = deque(self._running)
        self._running = []  # `postprocess` puts back those that go on.
        scheduled = []
        block_copies: list[BlockCopy] = []
        while candidates:
            sequence = candidates[0]
            position = sequence.length - 1
            copies = self._blocks.reserve(sequence.block_table, start=position, stop=position + steps)
            if copies is None:
                self._preempt(candidates.pop())
            else:
                scheduled.append(candidates.popleft())
                block_copies += copies
        return Batch(scheduled, is_prefill=False, steps=steps, block_copies=block_copies)

    def _preempt(self, sequence: SequenceState) -> None:
        """Free a sequence's blocks. It is prefilled again when there is room."""
        self._blocks.release(sequence.block_table)
        sequence.block_table = []
        self._waiting.appendleft(sequence)

    def _fork(self, parent: SequenceState, draws: list[Draws]) -> list[tuple[SequenceState, Draws]]:
        """Split a sequence where its samples have drawn different tokens. Return each part with what it has drawn."""
        if len(draws) == 1 or parent.forced_tokens:
            return [(parent, draws[0])]
        branches: dict[int, list[int]] = {}  # The indices of the samples that stay together.
        for index, (tokens, _) in enumerate(draws):
            branch = tokens[0] if self._lookahead == 1 else index
            branches.setdefault(branch, []).append(index)
        if len(branches) == 1:
            return [(parent, draws[0])]

        children = []
        for indices in branches.values():
            rngs = [parent.rngs[index] for index in indices]
            child = parent.fork(rngs, self._blocks.share(parent.block_table))
            children.append((child, draws[indices[0]]))
        self._blocks.release(parent.block_table)
        return children

    def _append(self, sequence: SequenceState, draws: Draws) -> Response | None:
        """Append tokens up to the end of the model's turn, and drop the rest. Return the response if it is finished."""
        for token, log_prob in zip(*draws, strict=True):
            if sequence.forced_tokens:
                sequence.tokens.append(sequence.forced_tokens.popleft())
                sequence.log_probs.append(0.0)
                continue
            sequence.tokens.append(token)
            sequence.log_probs.append(log_prob)
            if token in self._sampling.stop_ids:
                return self._end_turn(sequence)
            if len(sequence.tokens) == self._sampling.max_new_tokens:
                return sequence.to_response(truncated=True)
        return None

    def _end_turn(self, sequence: SequenceState) -> Response | None:
        """Return the response of a sequence that has stopped, unless an environment has a reply that fits."""
        request = sequence.group.request
        reply = request.reply(sequence.turns()) if request.reply else []
        if not reply:
            return sequence.to_response(truncated=False)
        if len(sequence.tokens) + len(reply) >= self._sampling.max_new_tokens:
            return sequence.to_response(truncated=True)
        sequence.add_reply(reply)
        return None
