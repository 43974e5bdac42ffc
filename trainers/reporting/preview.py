"""What the `preview` command shows."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.color import Color
from rich.style import Style
from rich.text import Text

from trainers.data.images.decoding import thumbnail
from trainers.data.images.image import Image, Images
from trainers.reporting.console import console, printable, show_plan

OPEN = "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}"
CLOSE = "\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}"
PICTURE_COLUMNS = 40
PERCENTILES = {"least": 0, "median": 50, "90%": 90, "99%": 99, "most": 100}


@dataclass(frozen=True)
class Preview:
    """The first rows as the model will see them, and the lengths of all."""

    rows: list[tuple[str, np.ndarray, np.ndarray]]  # each one's origin, its ids [tokens], and its loss mask [tokens]
    lengths: dict[str, np.ndarray]  # [all rows], by what is counted
    remarks: Sequence[str] = ()  # one to show under each row, or none at all
    images: Sequence[Images] = ()  # likewise, each row's

    def show(self, tokenizer: Any) -> None:
        for index, (origin, ids, loss_mask) in enumerate(self.rows):
            heading = f"{printable(origin)}: {len(ids)} tokens"
            if not self.remarks or loss_mask.any():
                heading += f", {loss_mask.sum()} trained"
            console.print(heading, style="bold")
            images = self.images[index] if self.images else ()
            for image in images:
                console.print(_picture(image))
            text = _decode_with_brackets(tokenizer, ids, loss_mask, images)
            if self.remarks and self.remarks[index]:
                text.append(f"\n{printable(self.remarks[index])}", "cyan")
            console.print(text, end="\n\n")
        if any(loss_mask.any() for _, _, loss_mask in self.rows):
            console.print(f"The loss is on what stands in {OPEN} {CLOSE}.\n", style="dim")
        if self.lengths:
            show_plan({name: _describe_lengths(lengths) for name, lengths in self.lengths.items()})


def _decode_with_brackets(tokenizer: Any, ids: np.ndarray, loss_mask: np.ndarray, images: Images) -> Text:
    """Return the text, with each stretch that carries loss in brackets, and a count for each run of image tokens."""
    text = Text()
    for has_loss, indices in itertools.groupby(range(len(ids)), key=lambda index: loss_mask[index]):
        words = printable(tokenizer.decode(ids[list(indices)].tolist()))
        if images:
            token = tokenizer.decode([images[0].token_id])
            words = re.sub(f"({re.escape(token)})+", lambda run: f"{run[1]} x {len(run[0]) // len(run[1])} ", words)
        if has_loss:
            text.append(f"{OPEN}{words}{CLOSE}", "green")
        else:
            text.append(words)
    return text


def _picture(image: Image) -> Text:
    """Return a line about the image, and on a terminal with colours the image itself, two pixels to a character."""
    name = printable(image.source) if isinstance(image.source, str) else f"{len(image.source):,} bytes"
    text = Text(f"image: {name}, {image.size[0]} x {image.size[1]} pixels, {image.tokens} tokens", "cyan")
    if not console.color_system:
        return text
    pixels = np.asarray(thumbnail(image, PICTURE_COLUMNS)).tolist()
    for upper_row, lower_row in zip(pixels[::2], pixels[1::2], strict=False):
        text.append("\n")
        for upper, lower in zip(upper_row, lower_row, strict=True):
            text.append("\N{UPPER HALF BLOCK}", Style(color=Color.from_rgb(*upper), bgcolor=Color.from_rgb(*lower)))
    return text


def _describe_lengths(lengths: np.ndarray) -> str:
    texts = [f"{name} {np.percentile(lengths, percent, method='nearest'):,}" for name, percent in PERCENTILES.items()]
    return f"{', '.join(texts)}; mean {lengths.mean():,.1f}"
