"""Taking the secrets out of messages and logs."""

import re
from collections.abc import Iterable
from typing import Any, TextIO

from trainers.config.secrets import detection, patterns
from trainers.config.secrets.detection import HIDDEN, Secrets


def scrub(text: str, others: Secrets | None = None) -> str:
    """Return a message without what looks like a secret, or is one of the environment's or of `others`."""
    of_config = [*(others or []), *detection.carried_secrets()]
    known = detection.secret_texts(of_config)
    for _, value in of_config:
        known.update(patterns.opaque_parts(str(value)))  # A server may quote a header or a parameter, of any name.
    # Shells hold placeholders such as `test` and `EMPTY`, which messages use as ordinary words.
    known.update(secret for secret in detection.environment_secrets() if not patterns.is_word(secret))
    text = _without(known, text)
    text = patterns.mask_urls(text, HIDDEN)
    return _without(set(patterns.found_in(text)), text)


class ScrubbedStream:
    """A text stream, such as a worker's stderr, whose every write is scrubbed. Tracebacks quote URLs and headers."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(scrub(text) if text.strip() else text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _without(secrets: set[str], text: str) -> str:
    """Return the text with the mark in place of each secret. One that could be part of a word must stand alone."""
    for secret in sorted(secrets, key=len, reverse=True):
        if patterns.is_distinctive(secret):
            text = text.replace(secret, HIDDEN)
        elif secret in text:
            text = re.sub(rf"(?<![\w-]){re.escape(secret)}(?![\w-])", HIDDEN, text)
    return text
