"""An image as a sequence carries it. Its tokens all have one id, and a sequence's images take them in order."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np


class Image(NamedTuple):
    """It has no pixels. Those are decoded from `source` when they are needed."""

    source: str | bytes  # a file's absolute path, or its content
    origin: str  # its row, for messages
    key: int  # The same content has the same key, which is negative and so no token's id.
    size: tuple[int, int]  # its width and height, once it is upright
    token_id: int
    tokens: int
    grid: tuple[int, int] | None = None  # the rows and columns of its tokens, where their positions say so

    @property
    def positions(self) -> int:
        """How far it moves the position of the text that follows."""
        return max(self.grid) if self.grid else self.tokens


Images = Sequence[Image]


class Expansion(NamedTuple):
    """What takes the place of an image's placeholder in a prompt."""

    text: str
    tokens: int  # those of the image itself
    grid: tuple[int, int] | None = None


class ImageTokens(Protocol):
    """How a model writes images."""

    placeholder: str  # what its chat template writes for one
    token: str
    token_id: int

    def expand(self, size: tuple[int, int]) -> Expansion:
        """Raise ValueError for a size that the model cannot take."""

    def key(self) -> Any:
        """Return, as JSON, all that decides the expansions."""


def locate(ids: np.ndarray, images: Images) -> Iterator[tuple[Image, np.ndarray]]:
    """Yield each image that the sequence reaches, with the indices of its tokens."""
    if not images:
        return
    places = np.flatnonzero(ids == images[0].token_id)
    for image in images:
        own, places = np.split(places, [image.tokens])
        if len(own) == image.tokens:
            yield image, own


def prefix_keys(ids: np.ndarray, images: Images) -> np.ndarray:
    """Return the ids with each image's key in place of its tokens, so that different images share nothing."""
    if not images:
        return ids
    keys = ids.astype(np.int64)
    for image, places in locate(ids, images):
        keys[places] = image.key
    return keys


def whole_length(ids: np.ndarray, images: Images, limit: int | None) -> int | None:
    """Return how many tokens to keep within the limit, so that no image is cut."""
    if limit is None or not images:
        return limit
    places = np.flatnonzero(ids == images[0].token_id)
    kept = np.count_nonzero(places < limit)
    first_tokens = np.cumsum([0, *(image.tokens for image in images)])
    first_of_cut = first_tokens[first_tokens <= kept][-1]
    return limit if first_of_cut == kept else int(places[first_of_cut])
