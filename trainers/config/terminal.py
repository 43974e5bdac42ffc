"""Users' text, made safe to print."""

import re

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # The last ones change the direction of text.


def escaped(text: str) -> str:
    """Return the text with its control characters spelled out, since a terminal would obey them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def escaped_lines(text: str) -> str:
    """Return the same, but with its line breaks kept."""
    return "\n".join(map(escaped, text.split("\n")))
