"""Turns that end at a stop string. They are drawn a stretch at a time, so every sampler serves them."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from trainers.rollout.base import Response
from trainers.rollout.driver import Policy
from trainers.rollout.episode import Trajectory

STRETCH_TOKENS = 32


@dataclass(frozen=True)
class StopStrings:
    strings: Sequence[str]
    decode: Callable[[list[int]], str]

    async def draw(
        self, policy: Policy, before: Trajectory, max_tokens: int, offset: int, stream: Sequence[int] = ()
    ) -> tuple[Response, bool]:
        """Return what the model draws next, and whether that ends with the token that completes a stop string.

        The string may have begun in the tokens that the model's latest turn has already.
        """
        if not self.strings:
            return await policy.draw(before.ids, max_tokens, offset, stream), False
        begun = before.ids[before.turn_start :]
        turn = Trajectory(before.ids)
        while True:
            done = len(turn.response.ids)
            count = min(max_tokens - done, STRETCH_TOKENS)
            turn = turn.with_drawn(await policy.draw(turn.ids, count, offset + done, stream))
            drawn = turn.response
            end = self._first_end(np.append(begun, drawn.ids).tolist(), checked=len(begun) + done)
            if end is not None:
                length = end - len(begun)
                return Response(drawn.ids[:length], drawn.log_probs[:length], truncated=False), True
            if not drawn.truncated or len(drawn.ids) == max_tokens:
                return drawn, False

    def _first_end(self, ids: list[int], checked: int) -> int | None:
        """Return the fewest tokens whose text has a stop string. The first `checked` have none."""
        # A token has at least one byte. One more is decoded, since a decoder may strip the first one's space.
        start = max(0, checked - 1 - max(len(string.encode()) for string in self.strings))

        def has_stop(end: int) -> bool:
            text = self.decode(ids[start:end])
            return any(string in text for string in self.strings)

        if not has_stop(len(ids)):
            return None
        return bisect.bisect_left(range(len(ids) + 1), True, lo=checked + 1, key=has_stop)
