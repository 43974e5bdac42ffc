"""The tokens of a source that an epoch has yet to predict, and the windows that they make."""

import math

import numpy as np

Span = tuple[int, int]  # The places in a source at which some targets start and stop.


class Stretches:
    """Spans of targets, in the source's order. Windows are cut from them as if they were joined."""

    def __init__(self, starts: np.ndarray, stops: np.ndarray) -> None:
        self._starts = starts
        self._offsets = np.concatenate([[0], np.cumsum(stops - starts)])  # Where each would begin, if they were joined.
        self.tokens = int(self._offsets[-1])

    @classmethod
    def whole(cls, token_count: int) -> "Stretches":
        """Return all tokens of a source but the very first, which nothing predicts."""
        return cls(np.array([1]), np.array([token_count]))

    def window_count(self, length: int) -> int:
        """Return how many windows they make. Only the last may be short."""
        return math.ceil(self.tokens / length)

    def window(self, index: int, length: int) -> list[Span]:
        """Return the spans of one window, which are several only where it reaches across a gap."""
        offset = index * length
        end = min(offset + length, self.tokens)
        stretch = int(np.searchsorted(self._offsets, offset, side="right")) - 1
        spans = []
        while offset < end:
            start = int(self._starts[stretch] + offset - self._offsets[stretch])
            size = min(end, int(self._offsets[stretch + 1])) - offset
            spans.append((start, start + size))
            offset += size
            stretch += 1
        return spans

    def without(self, windows: np.ndarray, length: int) -> "Stretches":
        """Return what is left once the windows with these indices have been read, which must not be all."""
        is_unread = np.ones(self.window_count(length), dtype=bool)
        is_unread[windows] = False

        # Each piece lies within one window and one stretch.
        cuts = np.union1d(self._offsets, np.arange(0, self.tokens, length))
        offsets = cuts[:-1]
        stretches = np.searchsorted(self._offsets, offsets, side="right") - 1
        is_kept = is_unread[offsets // length]
        starts = (self._starts[stretches] + offsets - self._offsets[stretches])[is_kept]
        stops = starts + np.diff(cuts)[is_kept]

        has_gap = starts[1:] != stops[:-1]
        return Stretches(starts[np.append(True, has_gap)], stops[np.append(has_gap, True)])
