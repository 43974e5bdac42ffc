"""Text as tokens, and which of them lie in given spans of its characters.

The start and the end of a span are its boundaries. The methods that take boundaries, in rising order, return for each
the number of tokens before it.
"""

import bisect
import functools
import itertools
import json
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from trainers.config.errors import ConfigError
from trainers.data.chat.sentinels import TOKEN_BREAK
from trainers.data.tree import common_prefix_length

MAX_CHARACTERS = 2**22  # in one text, for each of which a tokenizer takes about 400 bytes
FIRST_WINDOW = 2**16  # characters of a long text that are tokenized first
MARGIN = 256  # tokens at the end of a window, which the text after it could change

Span = tuple[int, int]


class SpanTokenizer:
    """Wraps a tokenizer of transformers, fast or slow. It adds no special tokens, and honours each TOKEN_BREAK."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added_tokens = {token_id: token for token, token_id in tokenizer.get_added_vocab().items()}
        self._cached_prefix = functools.lru_cache(maxsize=64)(self._encode_prefix)

    @functools.cached_property
    def affixes(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after plain text."""
        encoded = self._tokenizer("a", return_special_tokens_mask=True)
        ids = encoded["input_ids"]
        ordinary = [index for index, is_special in enumerate(encoded["special_tokens_mask"]) if not is_special]
        if not ordinary:
            return ids, []
        return ids[: ordinary[0]], ids[ordinary[-1] + 1 :]

    @property
    def ending(self) -> list[int]:
        """The ids that end a plain text in training: the tokenizer's own, and the EOS unless that is their last."""
        _, suffix = self.affixes
        eos_id = self._tokenizer.eos_token_id
        if eos_id is None or suffix[-1:] == [eos_id]:
            return suffix
        return [*suffix, eos_id]

    @functools.cached_property
    def next_added_token(self) -> re.Pattern[str]:
        """A pattern of any whitespace and then an added token, which is its group 1."""
        return re.compile(rf"\s*({any_of(self._added_tokens.values()).pattern})")

    def missing_bos(self, ids: list[int]) -> list[int]:
        """Return the ids that plain text begins with, unless `ids` has them already."""
        bos, _ = self.affixes
        return [] if ids[: len(bos)] == bos else bos

    def encode(
        self, text: str, origin: str, spans: Sequence[Span] = (), limit: int | None = None, shared_prefix: int = 0
    ) -> tuple[list[int], np.ndarray]:
        """Return the ids, and a mask [tokens] of those that reach into the spans.

        Of a long text, little more than `limit` tokens are made. The last one then stands for all the rest.
        The first `shared_prefix` characters lie before the spans, and other texts are likely to begin with them too.
        """
        window = max(FIRST_WINDOW, 8 * limit) if limit else len(text)
        window = min(window, MAX_CHARACTERS)
        while window < len(text):
            if limit:
                ids, in_span = self._encode_with_mask(text[:window], origin, spans)
                if len(ids) > limit + MARGIN:
                    in_span[-1] |= any(end > window for _, end in spans)
                    return ids, in_span
            if window == MAX_CHARACTERS:
                raise ConfigError(
                    f"{origin} has {len(text):,} characters, and at most {MAX_CHARACTERS:,} are tokenized at once. "
                    "Shorten it, or in SFT cut it with a lower data.max_length."
                )
            window = min(2 * window, MAX_CHARACTERS)
        return self._encode_with_mask(text, origin, spans, shared_prefix)

    def _encode_with_mask(
        self, text: str, origin: str, spans: Sequence[Span], shared_prefix: int = 0
    ) -> tuple[list[int], np.ndarray]:
        boundaries = list(itertools.chain.from_iterable(spans))
        try:
            ids, token_boundaries = self._encode_between_breaks(text, boundaries, shared_prefix)
        except (TypeError, UnicodeError):
            raise ConfigError(f"{origin}: the text is not valid Unicode. Correct the row.") from None
        in_span = np.zeros(len(ids), dtype=bool)
        for start, end in zip(token_boundaries[::2], token_boundaries[1::2], strict=True):
            in_span[start:end] = True
        return ids, in_span

    def _encode_between_breaks(
        self, text: str, boundaries: list[int], shared_prefix: int
    ) -> tuple[list[int], list[int]]:
        """Tokenize each part between TOKEN_BREAKs by itself, after as much of the prefix as is cached."""
        ids: list[int] = []
        part_start = 0
        if 0 < shared_prefix < FIRST_WINDOW:
            prefix_ids, part_start = self._cached_prefix(text[:shared_prefix])
            ids += prefix_ids

        token_boundaries: list[int] = []
        for number, part in enumerate(text[part_start:].split(TOKEN_BREAK)):
            part_end = part_start + len(part)
            in_part = boundaries[len(token_boundaries) : bisect.bisect_right(boundaries, part_end)]
            encode = self._encode_part if number == 0 else self._encode_continuation
            part_ids, part_token_boundaries = encode(part, [boundary - part_start for boundary in in_part])
            token_boundaries += [len(ids) + boundary for boundary in part_token_boundaries]
            ids += part_ids
            part_start = part_end + len(TOKEN_BREAK)

        beyond_text = len(boundaries) - len(token_boundaries)  # The text may be a window of a longer one.
        return ids, token_boundaries + [len(ids)] * beyond_text

    def _encode_prefix(self, prefix: str) -> tuple[Sequence[int], int]:
        """Return the ids before the last separator, and the character at which that starts.

        Whatever follows the prefix cannot change them.
        """
        prefix = prefix.partition(TOKEN_BREAK)[0]
        ids, _ = self._encode_part(prefix, [])
        separator = max((index for index, token_id in enumerate(ids) if token_id in self._separator_ids), default=0)
        if separator == 0:
            return (), 0
        start = prefix.rfind(self._added_tokens[ids[separator]])
        if start <= 0:
            return (), 0
        return ids[:separator], start

    @functools.cached_property
    def _separator_ids(self) -> set[int]:
        """The added tokens that are found whatever stands before them."""
        tokenizer = self._tokenizer
        if not tokenizer.is_fast or tokenizer.split_special_tokens:
            return set()
        separators = set()
        for token_id, token in tokenizer.added_tokens_decoder.items():
            depends_on_context = token.lstrip or token.normalized or token.single_word
            if not depends_on_context and token_id != tokenizer.unk_token_id:
                separators.add(token_id)
        return separators

    def _encode_continuation(self, text: str, boundaries: list[int]) -> tuple[list[int], list[int]]:
        """Tokenize text that is not the first part.

        SentencePiece puts a space before a text, so this one is read after a newline, which is then taken out.
        """
        newline_ids, _ = self._encode_part("\n", [])
        skipped = len(newline_ids)
        ids, token_boundaries = self._encode_part("\n" + text, [boundary + 1 for boundary in boundaries])
        if ids[:skipped] != newline_ids:
            return self._encode_part(text, boundaries)
        return ids[skipped:], [boundary - skipped for boundary in token_boundaries]

    def _encode_part(self, text: str, boundaries: list[int]) -> tuple[list[int], list[int]]:
        if not self._tokenizer.is_fast:
            return self._encode_without_offsets(text, boundaries)
        # The backend is called directly, since for a short row transformers' wrapper takes as long as it does.
        backend = self._tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = self._tokenizer.split_special_tokens
        encoded = backend.encode(text, add_special_tokens=False)
        ids = encoded.ids
        offsets = encoded.offsets if boundaries else []  # for each token, its span of characters

        token_boundaries = []
        for boundary in boundaries:
            index = bisect.bisect_right(offsets, boundary, key=operator.itemgetter(1))
            # An added token may take in the whitespace after it, as Phi-3's `<|end|>` does.
            if index < len(ids) and ids[index] in self._added_tokens and text[offsets[index][0] : boundary].strip():
                index += 1
            token_boundaries.append(index)
        return ids, token_boundaries

    def _encode_without_offsets(self, text: str, boundaries: list[int]) -> tuple[list[int], list[int]]:
        """Find each boundary by counting the tokens that the text up to it has in common with the whole."""
        encode = functools.partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        ids = encode(text)
        token_boundaries = []
        # Each count begins at the last added token, or the time would be quadratic in the turns.
        from_character = 0
        from_token = 0
        for boundary in boundaries:
            partial_ids = encode(text[from_character:boundary])
            whole_ids = ids[from_token : from_token + len(partial_ids)]
            index = from_token + common_prefix_length(np.array(whole_ids), np.array(partial_ids))
            token_boundaries.append(index)

            added_token = self._added_tokens.get(ids[index - 1]) if index > 0 else None
            if added_token and text.endswith(added_token, 0, boundary):
                from_character = boundary - len(added_token)
                from_token = index - 1
        return ids, token_boundaries


def any_of(tokens: Iterable[str | None]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of the tokens. Blank ones are left out."""
    distinct = {token for token in tokens if token and token.strip()}
    if not distinct:
        return re.compile("(?!)")  # It matches nothing.
    longest_first = sorted(distinct, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)))


def tokenizer_key(tokenizer: Any) -> Any:
    """Return, as JSON, all that decides the tokens of a text."""
    if tokenizer.is_fast:
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    else:
        rules = [tokenizer.get_vocab(), repr(tokenizer.init_kwargs)]
    options = [type(tokenizer).__name__, getattr(tokenizer, "split_special_tokens", None)]
    return [rules, options, repr(tokenizer.special_tokens_map)]
