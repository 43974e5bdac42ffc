"""Text as tokens, and which of them lie in given spans of its characters."""

import bisect
import functools
import itertools
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from trainers.config.errors import ConfigError
from trainers.data.chat.sentinels import BREAK
from trainers.data.tree import common_prefix_length

MOST_CHARACTERS = 2**22  # in one text, for each of which a tokenizer takes about 400 bytes
FIRST_WINDOW = 2**16  # characters
MARGIN = 256  # tokens at the end of a window, which the text after it could change

Span = tuple[int, int]


class SpanTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = {index: token for token, index in tokenizer.get_added_vocab().items()}
        self._opening = functools.lru_cache(maxsize=64)(self._encode_opening)

    @functools.cached_property
    def affixes(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after plain text."""
        encoded = self._tokenizer("a", return_special_tokens_mask=True)
        ids, is_added = encoded["input_ids"], list(encoded["special_tokens_mask"])
        if all(is_added):
            return ids, []
        return ids[: is_added.index(0)], ids[len(ids) - is_added[::-1].index(0) :]

    @functools.cached_property
    def next_added(self) -> re.Pattern[str]:
        """It matches an added token, after any blanks."""
        return re.compile(rf"\s*({any_of(self._added.values()).pattern})")

    def missing_start(self, ids: list[int]) -> list[int]:
        """Return the BOS that plain text gets, unless it has it."""
        start = self.affixes[0]
        return [] if ids[: len(start)] == start else start

    def encode(
        self, text: str, origin: str, spans: Sequence[Span] = (), limit: int | None = None, shared: int = 0
    ) -> tuple[list[int], np.ndarray]:
        """Return the ids, with none added, and which of them reach into the spans.

        Of a long text, little more than `limit` tokens are made. The last one then stands for all the rest.
        The first `shared` characters lie before the spans, and other texts are likely to begin with them too.
        """
        size = max(FIRST_WINDOW, 8 * limit) if limit else len(text)
        size = min(size, MOST_CHARACTERS)
        while size < len(text):
            if limit:
                ids, inside = self._encode(text[:size], origin, spans)
                if len(ids) > limit + MARGIN:
                    inside[-1] |= any(end > size for _, end in spans)
                    return ids, inside
            if size == MOST_CHARACTERS:
                raise ConfigError(
                    f"{origin} has {len(text):,} characters, and at most {MOST_CHARACTERS:,} are tokenized at once. "
                    "Shorten it, or in SFT cut it with a lower data.max_length."
                )
            size = min(2 * size, MOST_CHARACTERS)
        return self._encode(text, origin, spans, shared)

    def _encode(self, text: str, origin: str, spans: Sequence[Span], shared: int = 0) -> tuple[list[int], np.ndarray]:
        try:
            ids, places = self._in_parts(text, list(itertools.chain(*spans)), shared)
        except (TypeError, UnicodeError):
            raise ConfigError(f"{origin}: the text is not valid Unicode. Correct the row.") from None
        inside = np.zeros(len(ids), dtype=bool)
        for first, last in zip(places[::2], places[1::2], strict=True):
            inside[first:last] = True
        return ids, inside

    def _in_parts(self, text: str, edges: list[int], shared: int) -> tuple[list[int], list[int]]:
        """Return the ids, and for each of the rising edges the number of tokens before it."""
        opening, start = self._opening(text[:shared]) if 0 < shared < FIRST_WINDOW else ((), 0)
        ids: list[int] = list(opening)
        places: list[int] = []
        for number, part in enumerate(text[start:].split(BREAK)):
            own = [edge - start for edge in edges[len(places) : bisect.bisect_right(edges, start + len(part))]]
            part_ids, part_places = self._later_part(part, own) if number else self._whole(part, own)
            places += [len(ids) + place for place in part_places]
            ids += part_ids
            start += len(part) + len(BREAK)
        return ids, places + [len(ids)] * (len(edges) - len(places))

    def _encode_opening(self, text: str) -> tuple[Sequence[int], int]:
        """Return the ids before the last added token, and where that stands. What follows cannot change them."""
        text = text.partition(BREAK)[0]
        ids = self._whole(text, [])[0]
        place = max((place for place, index in enumerate(ids) if index in self._dividers), default=0)
        start = text.rfind(self._added[ids[place]]) if place else -1
        return (ids[:place], start) if start > 0 else ((), 0)

    @functools.cached_property
    def _dividers(self) -> set[int]:
        """The added tokens that are found whatever stands before them."""
        tokenizer = self._tokenizer
        added = tokenizer.added_tokens_decoder if tokenizer.is_fast and not tokenizer.split_special_tokens else {}
        found = {index for index, token in added.items() if not (token.lstrip or token.normalized or token.single_word)}
        return found - {tokenizer.unk_token_id}

    def _later_part(self, text: str, edges: list[int]) -> tuple[list[int], list[int]]:
        """SentencePiece puts a space before a text, so this one is read after a newline, which is then taken out."""
        newline = self._whole("\n", [])[0]
        ids, places = self._whole("\n" + text, [edge + 1 for edge in edges])
        if ids[: len(newline)] != newline:
            return self._whole(text, edges)
        return ids[len(newline) :], [place - len(newline) for place in places]

    def _whole(self, text: str, edges: list[int]) -> tuple[list[int], list[int]]:
        if not self._tokenizer.is_fast:
            return self._by_prefixes(text, edges)
        # The backend is called directly, since for a short row transformers' wrapper takes as long as it does.
        backend = self._tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = self._tokenizer.split_special_tokens
        encoded = backend.encode(text, add_special_tokens=False)
        ids, offsets = encoded.ids, encoded.offsets if edges else []
        places = []
        for edge in edges:
            place = bisect.bisect_right(offsets, edge, key=operator.itemgetter(1))
            # An added token may take in the blanks after it, as Phi-3's `<|end|>` does.
            if place < len(ids) and ids[place] in self._added and text[offsets[place][0] : edge].strip():
                place += 1
            places.append(place)
        return ids, places

    def _by_prefixes(self, text: str, edges: list[int]) -> tuple[list[int], list[int]]:
        """Without offsets, count the tokens that a prefix has in common with the whole."""
        encode = functools.partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        ids, places = encode(text), []
        character = token = 0  # Prefixes begin at the last added token, or the time would be quadratic in the turns.
        for edge in edges:
            prefix = encode(text[character:edge])
            place = token + common_prefix_length(np.array(ids[token : token + len(prefix)]), np.array(prefix))
            places.append(place)
            last = self._added.get(ids[place - 1]) if place else None
            if last and text.endswith(last, 0, edge):
                character, token = edge - len(last), place - 1
        return ids, places


def any_of(tokens: Iterable[str | None]) -> re.Pattern[str]:
    longest_first = sorted({token for token in tokens if token and token.strip()}, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
