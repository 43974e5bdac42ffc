"""A response's ids as the text that rewards and environments read."""

import itertools
import re
from collections.abc import Iterable, Iterator, Set
from typing import Any

from trainers.rollout.base import Response

_TAG = re.compile(r"</?(think|answer)>|\[/?THINK\]")


class Transcript:
    """Decodes responses. Its methods differ in which special tokens they leave out."""

    def __init__(self, tokenizer: Any, stop_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        special_ids = set(tokenizer.all_special_ids)
        tag_ids = set()
        for token_id, token in tokenizer.added_tokens_decoder.items():
            if token.special:
                special_ids.add(token_id)
            if _TAG.fullmatch(token.content):
                tag_ids.add(token_id)
        self._stop_and_pad_ids = {*stop_ids, tokenizer.pad_token_id}
        self._special_ids = special_ids | self._stop_and_pad_ids
        self._special_ids_but_tags = (special_ids - tag_ids) | self._stop_and_pad_ids

    def turn(self, ids: Iterable[int]) -> str:
        """Return all that the model wrote, special tokens too, but for padding and the token that ends its turn."""
        return self._tokenizer.decode(_without(ids, self._stop_and_pad_ids))

    def text(self, response: Response) -> str:
        """Return the model's turns, and between them an environment's replies without their special tokens."""
        kept: list[int] = []
        for is_own, ids in _spans(response):
            kept += _without(ids, self._stop_and_pad_ids if is_own else self._special_ids)
        return self._tokenizer.decode(kept)

    def own_words(self, response: Response) -> list[str]:
        """Return the model's turns, with no special token but the tags around its thinking and its answer.

        Another might be read as a number, as `<extra_id_7>` would, or as markup by a reward model.
        """
        return [self._tokenizer.decode(_without(ids, self._special_ids_but_tags)) for ids in own_turns(response)]


def own_turns(response: Response) -> list[list[int]]:
    """Return the ids of each of the model's own turns."""
    return [ids for is_own, ids in _spans(response) if is_own]


def _spans(response: Response) -> Iterator[tuple[bool, list[int]]]:
    """Yield the ids of each turn and each reply, after whether they are the model's own."""
    ids = response.ids.tolist()
    if response.is_own is None:
        yield True, ids
        return
    start = 0
    for is_own, run in itertools.groupby(response.is_own.tolist()):
        stop = start + len(list(run))
        yield is_own, ids[start:stop]
        start = stop


def _without(ids: Iterable[int], hidden: Set[int]) -> list[int]:
    return [token for token in ids if token not in hidden]
