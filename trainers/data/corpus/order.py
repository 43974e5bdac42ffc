"""The endless order of a blend's windows, and each source's place in it, from which a later stage goes on."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from trainers.config.errors import ConfigError
from trainers.data.corpus.stretches import Span, Stretches
from trainers.data.corpus.windows import TokenWindows
from trainers.data.proportions import furthest_behind
from trainers.data.stream import epoch_order


class Window(NamedTuple):
    """Where a window's targets are. To make one reads nothing of the corpus."""

    source: int
    spans: list[Span]

    @property
    def tokens(self) -> int:
        return sum(stop - start for start, stop in self.spans)


class Pass(TypedDict):
    """What one stage has read of an epoch: the first `windows`, in its order, of those that were left to it."""

    length: int
    seed: int | None  # It is None without shuffling.
    windows: int


class Place(TypedDict):
    """How far a source has been read. Checkpoints store it."""

    tokens: int  # The size of the part that is trained on.
    epoch: int
    passes: list[Pass]


class _Position(NamedTuple):
    epoch: int
    stretches: Stretches  # What the epoch has for this stage.
    taken: int  # So many of their windows come before.


class SourceOrder:
    """One source's windows: the rest of the epoch that `place` is in, and then whole epochs.

    Each method takes the `count` of windows that this stage has taken.
    """

    def __init__(self, source: TokenWindows, seed: int | None, place: Place | None) -> None:
        self._length = source.length
        self._seed = seed
        self._token_count = len(source.tokens)
        self._whole = Stretches.whole(self._token_count)
        self._first_epoch = place["epoch"] if place else 0

        self._earlier = list(place["passes"]) if place else []
        self._skipped = 0
        if self._earlier and (self._earlier[-1]["length"], self._earlier[-1]["seed"]) == (self._length, seed):
            self._skipped = self._earlier.pop()["windows"]  # That pass just goes on.
        self._rest = self._whole
        for done in self._earlier:
            order = epoch_order(self._rest.window_count(done["length"]), done["seed"], self._first_epoch)
            self._rest = self._rest.without(order[: done["windows"]], done["length"])

        self._ordered_epoch: int | None = None
        self._order = np.zeros(0, dtype=int)
        self._turns_of_last_window: dict[int, int] = {}  # by epoch

    def spans(self, count: int) -> list[Span]:
        """Return the next window's targets."""
        position = self._locate(count)
        return position.stretches.window(int(self._order_at(position)[position.taken]), self._length)

    def place(self, count: int) -> Place:
        epoch, _, taken = self._locate(count)
        passes = list(self._earlier) if epoch == self._first_epoch else []
        if taken:
            passes.append(Pass(length=self._length, seed=self._seed, windows=taken))
        return Place(tokens=self._token_count, epoch=epoch, passes=passes)

    def epochs(self, count: int) -> float:
        """Return how often the source has been read, over all stages."""
        epoch, stretches, taken = self._locate(count)
        unread_fraction = 1 - taken / stretches.window_count(self._length)
        return epoch + 1 - unread_fraction * stretches.tokens / self._whole.tokens

    def tokens_in(self, count: int) -> int:
        """Return the tokens of this stage's windows."""
        return self._tokens_before(self._locate(count)) - self._tokens_before(self._locate(0))

    def _locate(self, count: int) -> _Position:
        taken = self._skipped + count
        windows_in_rest = self._rest.window_count(self._length)
        if taken < windows_in_rest:
            return _Position(self._first_epoch, self._rest, taken)
        whole_epochs, taken = divmod(taken - windows_in_rest, self._whole.window_count(self._length))
        return _Position(self._first_epoch + 1 + whole_epochs, self._whole, taken)

    def _order_at(self, position: _Position) -> np.ndarray:
        if position.epoch != self._ordered_epoch:
            self._order = epoch_order(position.stretches.window_count(self._length), self._seed, position.epoch)
            self._ordered_epoch = position.epoch
        return self._order

    def _tokens_before(self, position: _Position) -> int:
        epoch, stretches, taken = position
        tokens = (epoch + 1) * self._whole.tokens - stretches.tokens + taken * self._length
        shortfall = -stretches.tokens % self._length  # The last window lacks so many.
        if not (taken and shortfall):
            return tokens
        if epoch not in self._turns_of_last_window:
            self._turns_of_last_window[epoch] = int(self._order_at(position).argmax())
        return tokens - shortfall if self._turns_of_last_window[epoch] < taken else tokens


class BlendedWindows:
    """The endless order of windows. Each comes from the source that is furthest behind its share.

    `start` has the places at which earlier stages have left their sources, by what those hold.
    """

    def __init__(self, sources: Sequence[TokenWindows], seed: int, shuffle: bool, start: Mapping[str, Place]) -> None:
        self._start = start
        self._length = sources[0].length
        self._weights = [source.weight for source in sources]
        self._keys = _distinct([source.corpus.fingerprint() for source in sources])
        self.shares = [weight / sum(self._weights) for weight in self._weights]
        self.counts = [0] * len(sources)  # The windows that this stage has taken from each source.
        self.orders = []
        for index, (source, key) in enumerate(zip(sources, self._keys, strict=True)):
            place = start.get(key)
            if place and place["tokens"] != len(source.tokens):
                raise ConfigError(
                    f"An earlier stage trained on {place['tokens']:,} tokens of {source.name}, and this one would on "
                    f"{len(source.tokens):,}, so its place there would be lost. Give that stage's data.split."
                )
            self.orders.append(SourceOrder(source, seed + index if shuffle else None, place))

    def next(self) -> Window:
        source = furthest_behind(self._weights, self.counts)
        window = Window(source, self.orders[source].spans(self.counts[source]))
        self.counts[source] += 1
        return window

    def places(self) -> dict[str, Place]:
        """Return the `start` of a later stage. A source that this one has left out keeps its place."""
        own = zip(self._keys, self.orders, self.counts, strict=True)
        return {**self._start, **{key: order.place(count) for key, order, count in own}}

    def tokens_taken(self) -> int:
        return sum(order.tokens_in(count) for order, count in zip(self.orders, self.counts, strict=True))

    def windows_for(self, tokens: int) -> int:
        """Return how many windows are sure to hold so many tokens, although each epoch of a source has a short one."""
        windows = math.ceil(tokens / self._length)
        while True:
            shortfall = 0
            for order, share in zip(self.orders, self.shares, strict=True):
                count = min(windows, int(share * windows) + 1)  # No source is ever further ahead of its share.
                shortfall += count * self._length - order.tokens_in(count)
            needed = math.ceil((tokens + shortfall) / self._length)
            if needed <= windows:
                return windows
            windows = needed


def _distinct(keys: Sequence[str]) -> list[str]:
    """Number the keys, since a blend may name one corpus twice."""
    seen: Counter[str] = Counter()
    numbered = []
    for key in keys:
        seen[key] += 1
        numbered.append(f"{key}/{seen[key]}")
    return numbered
