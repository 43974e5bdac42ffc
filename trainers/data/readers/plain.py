"""Plain text, in pieces that a tokenizer can take in little memory and that `data.split` can divide."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

from trainers.config.errors import ConfigError
from trainers.data.readers.streams import open_bytes
from trainers.data.readers.text import encoding_of

SUFFIXES = (".txt", ".md")
PIECE = 2048  # characters, after which a piece ends at the next good place
REACH = 2**16  # characters, within which such a place is looked for inside a line
LONG = 2**20  # characters, above which a text is cut inside its lines

# Places that tokens seldom reach across: before a space between words, or else at the end of a word.
_SEAMS = (re.compile(r"(?<=\S) (?=\S)"), re.compile(r"(?<=\w)\W"))


def read_plain(path: Path) -> Iterator[tuple[str, bool]]:
    """Yield the file's pieces, each with whether it is the last."""
    piece, blanks, longest = "", 0, LONG
    with open_bytes(path) as file:
        text = io.TextIOWrapper(file, encoding_of(file))
        try:
            for line in iter(lambda: text.readline(LONG + 1), ""):
                blanks = blanks + len(line) if line.isspace() else 0
                if blanks > LONG:
                    raise ConfigError(f"{path} has over {LONG:,} blanks in a row, the most for a text. Take them out.")
                if len(piece) >= PIECE and piece.endswith("\n") and not line[0].isspace():
                    yield piece, False
                    piece = ""
                piece += line
                if len(piece) > longest:
                    longest = REACH  # The rest of such a file is cut as finely as its start.
                    *whole, piece = cut(piece)
                    yield from ((one, False) for one in whole)
        except UnicodeDecodeError:
            raise ConfigError(f"{path} is not UTF-8 text. Save it as that.") from None
    if not piece:
        raise ConfigError(f"{path} is empty.")
    yield piece, True


def cut(text: str) -> list[str]:
    """Return pieces that join to the text. A tokenizer needs some 200 bytes for each character that it is given."""
    pieces, start = [], 0
    while len(text) - start > REACH:
        seams = (seam.search(text, start + PIECE, start + REACH) for seam in _SEAMS)
        end = next((seam.start() for seam in seams if seam), start + REACH)
        pieces.append(text[start:end])
        start = end
    return [*pieces, text[start:]]
