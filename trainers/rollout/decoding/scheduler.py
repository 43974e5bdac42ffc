"""Which rows run next. Finished rows leave, waiting ones enter, and a full cache sets some aside."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from trainers.kernels import BLOCK
from trainers.rollout.base import Request, Response, Sampling
from trainers.rollout.decoding.draw import Dice, require_finite
from trainers.rollout.decoding.kv_cache import BlockPool, blocks_for

REFILL_BELOW = 0.75  # of the limits; a prefill costs a pass over the weights, so rows enter in waves

Draws = tuple[list[int], list[float]]  # one sample's tokens and log-probs, from the steps of a batch


@dataclass(eq=False)
class Group:
    index: int
    prompt_ids: np.ndarray
    responses: dict[int, Response] = field(default_factory=dict)


@dataclass(eq=False)
class Row:
    """The samples of a group that have drawn the same tokens so far. They are computed as one."""

    group: Group
    dice: list[Dice]
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)  # While it runs, they hold all but its last token.
    replies: tuple[range, ...] = ()  # where an environment's tokens are
    pending: deque[int] = field(default_factory=deque)  # of its reply; they go through the cache one by one

    @property
    def length(self) -> int:
        return len(self.group.prompt_ids) + len(self.tokens)

    def turns(self) -> list[list[int]]:
        starts, stops = [0, *(reply.stop for reply in self.replies)], [*(reply.start for reply in self.replies), None]
        return [self.tokens[start:stop] for start, stop in zip(starts, stops, strict=True)]


@dataclass(frozen=True)
class Batch:
    """What the device does before the host looks again: one prefill, or some steps of decoding."""

    rows: list[Row]
    is_prefill: bool
    steps: int = 1
    copies: Sequence[tuple[int, int]] = ()  # of blocks, to be made first

    def owners(self) -> np.ndarray:
        """Return each sample's row."""
        return np.repeat(np.arange(len(self.rows)), [len(row.dice) for row in self.rows])

    def uniforms(self) -> np.ndarray:
        """Return the samples' random numbers, as [steps, samples, 2]."""
        return np.stack([die.numbers(len(row.tokens), self.steps) for row in self.rows for die in row.dice], axis=1)


class Scheduler:
    def __init__(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        take: Callable[[], int | None],
        blocks: int,
        sequences: int,
        lookahead: int,
    ) -> None:
        """`take` claims the index of a request, and is called only when there is room for more.

        A batch has up to `lookahead` steps. Only with 1 can the host see when samples part, and let them share a row.
        """
        self._requests = requests
        self._sampling = sampling
        self._take = take
        self._pool = BlockPool(blocks)
        self._sequences = sequences
        self._lookahead = lookahead
        self._running: list[Row] = []
        self._waiting: deque[Row] = deque()

    def schedule(self) -> Batch | None:
        """Return the next batch, whose rows have the blocks that it needs. With None, all is done."""
        if entering := self._admit():
            return Batch(entering, is_prefill=True)
        if not self._running:
            return None
        # No row may run past the limit, where a model may have no position left.
        steps = min(self._lookahead, self._sampling.max_new_tokens - max(len(row.tokens) for row in self._running))
        rows: list[Row] = []
        copies: list[tuple[int, int]] = []
        queue, self._running = deque(self._running), []
        while queue:
            row = queue[0]
            needed = self._pool.reserve(row.blocks, row.length - 1, row.length - 1 + steps)
            if needed is None:
                self._set_aside(queue.pop())
            else:
                rows.append(queue.popleft())
                copies += needed
        return Batch(rows, is_prefill=False, steps=steps, copies=copies)

    def advance(self, batch: Batch, tokens: np.ndarray, log_probs: np.ndarray) -> list[Group]:
        """Give the batch's samples what they have drawn, as [steps, samples]. Returns the groups that this finishes."""
        draws = zip(tokens.T.tolist(), log_probs.T.tolist(), strict=True)
        finished = []
        for row in batch.rows:
            for branch, (ids, scores) in self._branches(row, [next(draws) for _ in row.dice]):
                response = self._extend(branch, ids, scores)
                if response is None:
                    self._running.append(branch)
                    continue
                self._pool.release(branch.blocks)
                row.group.responses.update((die.index, response) for die in branch.dice)
                if len(row.group.responses) == self._sampling.samples:
                    finished.append(row.group)
        return finished

    def _branches(self, row: Row, draws: list[Draws]) -> list[tuple[Row, Draws]]:
        """Split a row where its samples have drawn different tokens."""
        alike: dict[int, list[int]] = {}
        for place, (ids, _) in enumerate(draws):
            alike.setdefault(ids[0] if self._lookahead == 1 else place, []).append(place)
        if len(alike) == 1 or row.pending:
            return [(row, draws[0])]
        branches = []
        for places in alike.values():
            dice = [row.dice[place] for place in places]
            branch = Row(row.group, dice, [*row.tokens], [*row.log_probs], self._pool.share(row.blocks), row.replies)
            branches.append((branch, draws[places[0]]))
        self._pool.release(row.blocks)
        return branches

    def _extend(self, row: Row, ids: list[int], log_probs: list[float]) -> Response | None:
        """Append tokens up to the end of the model's turn, and drop any that the device has drawn beyond it."""
        for token, log_prob in zip(ids, log_probs, strict=True):
            if row.pending:
                row.tokens.append(row.pending.popleft())
                row.log_probs.append(0.0)
                continue
            row.tokens.append(token)
            row.log_probs.append(log_prob)
            if token in self._sampling.stop_ids or len(row.tokens) == self._sampling.max_new_tokens:
                return self._end_turn(row)
        return None

    def _end_turn(self, row: Row) -> Response | None:
        """Return the row's response, unless an environment has a reply for it."""
        has_stopped = row.tokens[-1] in self._sampling.stop_ids
        answer = self._requests[row.group.index].reply
        if has_stopped and answer and (reply := answer(row.turns())):
            if len(row.tokens) + len(reply) < self._sampling.max_new_tokens:
                row.replies += (range(len(row.tokens), len(row.tokens) + len(reply)),)
                row.pending.extend(reply)
                return None
            has_stopped = False  # it had more to say, and no room
        is_own = ~np.isin(np.arange(len(row.tokens)), [i for one in row.replies for i in one]) if row.replies else None
        ids, log_probs = np.array(row.tokens, dtype=np.int32), np.array(row.log_probs, dtype=np.float32)
        return Response(ids, require_finite(log_probs), not has_stopped, is_own)

    def _set_aside(self, row: Row) -> None:
        """Free a row's blocks. It is prefilled again when there is room."""
        self._pool.release(row.blocks)
        row.blocks = []
        self._waiting.appendleft(row)

    def _admit(self) -> list[Row]:
        """Give waiting rows their blocks, while each sample could also take one more."""
        pool = self._pool
        sequences = sum(len(row.dice) for row in self._running)
        taken = pool.capacity - pool.free + sequences
        if taken > REFILL_BELOW * pool.capacity or sequences > REFILL_BELOW * self._sequences:
            return []
        siblings = {row.group: row for row in self._running}
        entering: list[Row] = []
        while self._waiting or (self._has_room(sequences) and self._claim()):
            row = self._waiting[0]
            # The blocks that the prompt fills are held once for its group.
            shared = siblings[row.group].blocks[: len(row.group.prompt_ids) // BLOCK] if row.group in siblings else []
            missing = blocks_for(row.length) - len(shared)
            sequences += len(row.dice)
            if siblings and (missing + sequences > pool.free or sequences > self._sequences):
                break
            row.blocks = pool.share(shared) + pool.allocate(missing)
            siblings[row.group] = row
            entering.append(self._waiting.popleft())
        return entering

    def _has_room(self, sequences: int) -> bool:
        """For a further group. One that is claimed and then waits here could have been sampled elsewhere."""
        wanted = sequences + min(self._sampling.samples, self._sequences)
        return not sequences or (wanted <= self._sequences and wanted < self._pool.free)

    def _claim(self) -> bool:
        if (index := self._take()) is None:
            return False
        request, size = self._requests[index], self._sequences
        group = Group(index, request.prompt_ids)
        dice = [Dice(request, sample) for sample in range(self._sampling.samples)]
        self._waiting.extend(Row(group, dice[start : start + size]) for start in range(0, len(dice), size))
        return True
