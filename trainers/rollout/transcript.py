"""A response's ids as the text that rewards and environments read."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from trainers.rollout.base import Response

_TAG = re.compile(r"</?(think|answer)>|\[/?THINK\]")


class Transcript:
    def __init__(self, tokenizer: Any, stop_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._silent = {*stop_ids, tokenizer.pad_token_id}
        added = tokenizer.added_tokens_decoder
        special = {*tokenizer.all_special_ids, *(index for index, token in added.items() if token.special)}
        tags = {index for index, token in added.items() if _TAG.fullmatch(token.content)}
        self._special = special | self._silent
        self._markup = (special - tags) | self._silent

    def turn(self, ids: Iterable[int]) -> str:
        """Return all that the model wrote, special tokens too, but for padding and the token that ends its turn."""
        return self._tokenizer.decode([token for token in ids if token not in self._silent])

    def text(self, response: Response) -> str:
        """Return the model's turns, and between them an environment's replies without their special tokens."""
        kept: list[int] = []
        for is_own, ids in _spans(response):
            hidden = self._silent if is_own else self._special
            kept += [token for token in ids if token not in hidden]
        return self._tokenizer.decode(kept)

    def own_words(self, response: Response) -> list[str]:
        """Return the model's turns, with no special token but the tags around its thinking and its answer.

        Another might be read as a number, as `<extra_id_7>` would, or as markup by a reward model.
        """
        return [
            self._tokenizer.decode([token for token in ids if token not in self._markup]) for ids in turns(response)
        ]


def turns(response: Response) -> list[list[int]]:
    """Return the ids of each of the model's own turns."""
    return [ids for is_own, ids in _spans(response) if is_own]


def _spans(response: Response) -> Iterator[tuple[bool, list[int]]]:
    ids = response.ids.tolist()
    if response.is_own is None:
        yield True, ids
        return
    for is_own, pairs in itertools.groupby(zip(response.is_own.tolist(), ids, strict=True), lambda pair: pair[0]):
        yield is_own, [token for _, token in pairs]
