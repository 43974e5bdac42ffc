"""Which sequences run next. Finished ones leave, waiting ones are prefilled, and a full cache preempts some."""

import dataclasses
from collections import deque
from collections.abc import Iterable

import numpy as np

from trainers.kernels import BLOCK
from trainers.rollout.base import Response, Turn
from trainers.rollout.decoding.block_manager import BlockCopy, BlockManager, blocks_for
from trainers.rollout.decoding.prefix_cache import PausedEpisodes, Prefix, longest_match
from trainers.rollout.decoding.sampling import SampleRng
from trainers.rollout.decoding.sequence import Batch, SequenceState

# A prefill costs a pass over the weights, so sequences enter in waves: once less than this share of the limits is used.
REFILL_BELOW = 0.75

Draws = tuple[list[int], list[float]]  # One sample's tokens and log-probs, from the steps of a batch.


class Scheduler:
    """Continuous batching. Each `schedule` is followed by a `postprocess` of its batch."""

    def __init__(
        self, stop_ids: frozenset[int], num_blocks: int, max_samples: int, lookahead: int, has_states: bool = False
    ) -> None:
        """A batch has up to `max_samples` samples and `lookahead` steps.

        Only with a lookahead of 1 can the host see when samples diverge, and let them share a sequence until then.
        A model that `has_states` needs a slot for each sample. Slots are shared and copied as blocks are.
        """
        self._stop_ids = stop_ids
        self._blocks = BlockManager(num_blocks)
        self._states = BlockManager(max_samples if has_states else 0)
        self._has_states = has_states
        self._max_samples = max_samples
        self._lookahead = lookahead
        self._running: list[SequenceState] = []
        self._waiting: deque[SequenceState] = deque()
        self.paused = PausedEpisodes(self._blocks, self._states)

    def has_room(self, samples: int) -> bool:
        """Return whether a further group of that many samples could enter with the next wave."""
        if not (self._running or self._waiting or self.paused):
            return True
        if self._is_between_waves():
            return False
        wanted = _count_samples([*self._running, *self._waiting]) + min(samples, self._max_samples)
        promised_blocks = sum(blocks_for(sequence.length) for sequence in self._waiting)
        return wanted <= self._max_samples and wanted + promised_blocks < self._blocks.num_free

    def add(self, turn: Turn) -> None:
        """Queue a turn, in one sequence with those that begin alike."""
        rng = SampleRng(turn.key, turn.offset)
        for sequence in reversed(self._waiting):
            if len(sequence.rngs) < self._max_samples and sequence.can_take(turn):
                sequence.rngs[turn] = rng
                return
        group, _ = turn.episode
        self._waiting.append(SequenceState(group, turn.context, turn.max_tokens, {turn: rng}, turn.images))

    def schedule(self) -> Batch | None:
        """Return the next batch, whose sequences have the blocks that it needs, or None if all are finished."""
        batch = self._schedule_blocks()
        if batch is None or not self._has_states:
            return batch
        state_copies = [copy for sequence in batch.sequences for copy in self._reserve_state(sequence)]
        return dataclasses.replace(batch, state_copies=state_copies)

    def _reserve_state(self, sequence: SequenceState) -> list[BlockCopy]:
        """Give the sequence a slot of its own. Only paused episodes can stand in the way."""
        while True:
            copies = self._states.reserve(sequence.state_table, start=0, stop=1)
            if copies is not None:
                return copies
            self.paused.evict()

    def _schedule_blocks(self) -> Batch | None:
        admitted, block_copies = self._admit()
        if not admitted:
            return self._schedule_decode(self._lookahead) if self._running else None
        if self._running and any(sequence.num_cached for sequence in admitted):
            # Tools answer at any time. The running sequences join their pass, or they would stand still for each.
            decode = self._schedule_decode(max_steps=1)
            for sequence in decode.sequences:
                sequence.num_cached = sequence.length - 1
            admitted += decode.sequences
            block_copies += decode.block_copies
        return Batch(admitted, is_prefill=True, block_copies=block_copies)

    def postprocess(self, batch: Batch, tokens: np.ndarray, log_probs: np.ndarray) -> list[tuple[Turn, Response]]:
        """Append what the samples have drawn, given as [steps, samples]. Return the turns that this ends."""
        all_draws = zip(tokens.T.tolist(), log_probs.T.tolist(), strict=True)
        finished = []
        for parent in batch.sequences:
            draws = [next(all_draws) for _ in parent.rngs]
            for sequence, own_draws in self._fork(parent, draws):
                response = self._append(sequence, own_draws)
                if response is None:
                    self._running.append(sequence)
                    continue
                prefix = _cached_prefix(sequence)
                for turn in sequence.rngs:
                    self.paused.keep(turn.episode, prefix)
                    finished.append((turn, response))
                self._free(sequence)
        return finished

    def _is_between_waves(self) -> bool:
        blocks = self._blocks
        num_samples = _count_samples(self._running)
        if num_samples > REFILL_BELOW * self._max_samples:
            return True
        if self.paused or not self._running:  # The blocks of paused episodes can be had.
            return False
        return blocks.capacity - blocks.num_free + num_samples > REFILL_BELOW * blocks.capacity

    def _admit(self) -> tuple[list[SequenceState], list[BlockCopy]]:
        """Give waiting sequences their blocks, for as long as each sample could also take one more."""
        admitted: list[SequenceState] = []
        block_copies: list[BlockCopy] = []
        if not self._waiting or self._is_between_waves():
            return admitted, block_copies

        num_samples = _count_samples(self._running)
        while self._waiting:
            sequence = self._waiting[0]
            num_samples += len(sequence.rngs)
            if num_samples > self._max_samples:
                break
            self._share_prefix(sequence, admitted)
            blocks_needed = blocks_for(sequence.length) - len(sequence.block_table) + num_samples
            while self.paused and self._blocks.num_free < blocks_needed:
                self.paused.evict()
            is_alone = not (self._running or admitted)  # An empty cache always takes one.
            if self._blocks.num_free < blocks_needed and not is_alone:
                self._free(sequence)
                break
            first_own_position = sequence.num_cached or len(sequence.block_table) * BLOCK
            copies = self._blocks.reserve(sequence.block_table, start=first_own_position, stop=sequence.length)
            assert copies is not None
            block_copies += copies
            admitted.append(self._waiting.popleft())
        return admitted, block_copies

    def _share_prefix(self, sequence: SequenceState, admitted: list[SequenceState]) -> None:
        """Start the sequence's table with the blocks of the longest prefix that it has in common with its group."""
        ids = sequence.ids
        computed = self.paused.of_group(sequence.group)
        computed += [_cached_prefix(other) for other in self._running if other.group == sequence.group]
        # The last token is computed in any case, for its logits.
        length, prefix = longest_match(ids[:-1], computed, self._has_states)
        if length and length >= len(ids) // 2:
            sequence.num_cached = length
            sequence.block_table = self._blocks.share(prefix.block_table[: blocks_for(length)])
            sequence.state_table = self._states.share(prefix.state_table)
        else:
            # For so many new tokens the attention of a training pass is faster. Whole blocks are still held once.
            entering = [Prefix(one.ids, one.block_table, []) for one in admitted if one.group == sequence.group]
            length, prefix = longest_match(ids, computed + entering)
            sequence.num_cached = 0
            sequence.block_table = self._blocks.share(prefix.block_table[: length // BLOCK])
        for turn in sequence.rngs:
            self.paused.release(turn.episode)

    def _schedule_decode(self, max_steps: int) -> Batch:
        """Reserve blocks for the next steps of the running sequences, and preempt the newest where there are none."""
        # No sequence may run past its limit, where a model may have no position left.
        steps = min(max_steps, *(sequence.max_tokens - len(sequence.tokens) for sequence in self._running))

        candidates = deque(self._running)
        self._running = []  # `postprocess` puts back those that go on.
        scheduled = []
        block_copies: list[BlockCopy] = []
        while candidates:
            sequence = candidates[0]
            position = sequence.length - 1
            copies = self._blocks.reserve(sequence.block_table, start=position, stop=position + steps)
            if copies is not None:
                scheduled.append(candidates.popleft())
                block_copies += copies
            elif self.paused:
                self.paused.evict()
            else:
                preempted = candidates.pop()  # It is prefilled again when there is room.
                self._free(preempted)
                self._waiting.appendleft(preempted)
        return Batch(scheduled, is_prefill=False, steps=steps, block_copies=block_copies)

    def _free(self, sequence: SequenceState) -> None:
        self._blocks.release(sequence.block_table)
        self._states.release(sequence.state_table)
        sequence.block_table = []
        sequence.state_table = []

    def _fork(self, parent: SequenceState, draws: list[Draws]) -> list[tuple[SequenceState, Draws]]:
        """Split a sequence where its samples have drawn different tokens. Return each part with what it has drawn."""
        if len(draws) == 1:
            return [(parent, draws[0])]
        branches: dict[int, list[int]] = {}  # The indices of the samples that stay together.
        for index, (tokens, _) in enumerate(draws):
            branch = tokens[0] if self._lookahead == 1 else index
            branches.setdefault(branch, []).append(index)
        if len(branches) == 1:
            return [(parent, draws[0])]

        turns = list(parent.rngs)
        children = []
        for indices in branches.values():
            tables = self._blocks.share(parent.block_table), self._states.share(parent.state_table)
            children.append((parent.fork([turns[index] for index in indices], *tables), draws[indices[0]]))
        self._free(parent)
        return children

    def _append(self, sequence: SequenceState, draws: Draws) -> Response | None:
        """Append tokens up to the end of the turn, and drop the rest. Return what it has drawn if it has ended."""
        for token, log_prob in zip(*draws, strict=True):
            sequence.tokens.append(token)
            sequence.log_probs.append(log_prob)
            if token in self._stop_ids:
                return sequence.to_response(truncated=False)
            if len(sequence.tokens) == sequence.max_tokens:
                return sequence.to_response(truncated=True)
        return None


def _cached_prefix(sequence: SequenceState) -> Prefix:
    return Prefix(sequence.ids[:-1], sequence.block_table, sequence.state_table)


def _count_samples(sequences: Iterable[SequenceState]) -> int:
    return sum(len(sequence.rngs) for sequence in sequences)
