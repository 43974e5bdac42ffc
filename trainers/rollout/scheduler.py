"""Which rows are decoded now. Finished rows leave, waiting ones enter, and a full cache sets some aside."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from trainers.rollout.base import Request, Response, Sampling
from trainers.rollout.draw import Dice
from trainers.rollout.kv_cache import Lease, blocks_for

REFILL_BELOW = 0.75  # of the limits; a prefill costs a pass over the weights, so rows enter in waves


@dataclass(eq=False)
class Group:
    index: int
    prompt_ids: np.ndarray
    lease: Lease
    responses: dict[int, Response] = field(default_factory=dict)


@dataclass(eq=False)
class Row:
    """The samples of a group that have drawn the same tokens so far. They are computed as one."""

    group: Group
    dice: list[Dice]
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    lease: Lease = field(default_factory=Lease)
    replies: tuple[range, ...] = ()  # where an environment's tokens are
    pending: deque[int] = field(default_factory=deque)  # of its reply; they go through the cache one by one

    def fork(self, dice: list[Dice]) -> "Row":
        lease = Lease(self.lease.tokens, self.lease.blocks)
        return Row(self.group, dice, [*self.tokens], [*self.log_probs], lease, self.replies)

    def turns(self) -> list[list[int]]:
        starts, stops = [0, *(reply.stop for reply in self.replies)], [*(reply.start for reply in self.replies), None]
        return [self.tokens[start:stop] for start, stop in zip(starts, stops, strict=True)]


class Scheduler:
    def __init__(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        take: Callable[[], int | None],
        blocks: int,
        sequences: int,
    ) -> None:
        """`take` claims the index of a request, and is called only when there is room for more."""
        self._requests, self._take = requests, take
        self._sampling, self._blocks, self._sequences = sampling, blocks, sequences
        self._running: list[Row] = []
        self._waiting: deque[Row] = deque()

    def schedule(self) -> tuple[list[Row], list[Row]]:
        """The rows to decode, and those to prefill. Together they fit the cache. With none, all is done."""
        groups = {row.group for row in self._running}
        while len(self._running) > 1 and _held(self._running) > self._blocks:
            row = self._running.pop()
            row.lease = Lease(row.lease.tokens)
            self._waiting.appendleft(row)
        for group in groups - {row.group for row in self._running}:
            group.lease = Lease(group.lease.tokens)
        return self._running, self._admit()

    def advance(self, rows: Sequence[Row], drawn: Iterable[tuple[int, float]]) -> list[Group]:
        """Give each sample of `rows` its drawn token and log-prob. Returns the groups that this finishes."""
        draws = iter(drawn)
        finished = []
        self._running = []
        for row in rows:
            branches: dict[tuple[int, float], list[Dice]] = {}
            for die in row.dice:
                branches.setdefault(next(draws), []).append(die)
            if is_reply := bool(row.pending):
                branches = {(row.pending.popleft(), 0.0): row.dice}
            for (token, log_prob), dice in branches.items():
                branch = row if len(branches) == 1 else row.fork(dice)
                branch.tokens.append(token)
                branch.log_probs.append(log_prob)
                branch.lease.tokens += 1
                if is_reply or not self._finish(branch):
                    self._running.append(branch)
                elif len(row.group.responses) == self._sampling.samples:
                    finished.append(row.group)
        for group in {row.group for row in rows} - {row.group for row in self._running}:
            group.lease = Lease(group.lease.tokens)
        return finished

    def _finish(self, row: Row) -> bool:
        has_stopped = row.tokens[-1] in self._sampling.stop_ids
        if not has_stopped and len(row.tokens) < self._sampling.max_new_tokens:
            return False
        answer = self._requests[row.group.index].reply
        if has_stopped and answer and (reply := answer(row.turns())):
            if len(row.tokens) + len(reply) < self._sampling.max_new_tokens:
                row.replies += (range(len(row.tokens), len(row.tokens) + len(reply)),)
                row.pending.extend(reply)
                return False
            has_stopped = False  # it had more to say, and no room
        is_own = ~np.isin(np.arange(len(row.tokens)), [i for one in row.replies for i in one]) if row.replies else None
        ids, log_probs = np.array(row.tokens, dtype=np.int32), np.array(row.log_probs, dtype=np.float32)
        for die in row.dice:
            row.group.responses[die.index] = Response(ids, log_probs, not has_stopped, is_own)
        return True

    def _admit(self) -> list[Row]:
        groups = {row.group for row in self._running}
        blocks = sum(len(group.lease.blocks) for group in groups) + sum(map(_expected, self._running))
        sequences = sum(len(row.dice) for row in self._running)
        if blocks > REFILL_BELOW * self._blocks or sequences > REFILL_BELOW * self._sequences:
            return []
        entering: list[Row] = []
        while self._waiting or (self._has_room(blocks, sequences) and self._claim()):
            row = self._waiting[0]
            blocks += _expected(row) + (row.group not in groups) * blocks_for(row.group.lease.tokens)
            sequences += len(row.dice)
            if (blocks > self._blocks or sequences > self._sequences) and (entering or self._running):
                break
            groups.add(row.group)
            entering.append(self._waiting.popleft())
        return entering

    def _has_room(self, blocks: int, sequences: int) -> bool:
        """For a further group. One that is claimed and then waits here could have been sampled elsewhere."""
        wanted = min(self._sampling.samples, self._sequences)
        return not sequences or (sequences + wanted <= self._sequences and blocks + wanted < self._blocks)

    def _claim(self) -> bool:
        if (index := self._take()) is None:
            return False
        request, size = self._requests[index], self._sequences
        group = Group(index, request.prompt_ids, Lease(len(request.prompt_ids)))
        dice = [Dice(request, sample) for sample in range(self._sampling.samples)]
        self._waiting.extend(Row(group, dice[start : start + size]) for start in range(0, len(dice), size))
        return True


def _held(rows: Sequence[Row]) -> int:
    leases = {row.group.lease for row in rows} | {row.lease for row in rows}
    return sum(blocks_for(lease.tokens) for lease in leases)


def _expected(row: Row) -> int:
    """The blocks that a row needs once its samples have parted and taken another token."""
    return len(row.dice) * blocks_for(row.lease.tokens + 1)
