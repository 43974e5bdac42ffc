"""How the held-out metrics are named: `eval/[SET/][by/VALUE/]FIGURE[_stderr]`."""

import re
from collections.abc import Collection
from typing import NamedTuple

STDERR = "_stderr"  # After a mean's name, it names that mean's standard error.
RESERVED_SET_NAMES = ("by", "parts", "sources")

# A value may have slashes, as `openai/gsm8k` has.
_BY_VALUE = re.compile(r"by/(?P<value>.*?)/(?P<figure>parts/.+|[^/]+)", re.DOTALL)


class MetricName(NamedTuple):
    """Which rows a held-out metric is about, and what it says of them."""

    set_name: str | None
    value: str | None  # of the column eval.by
    figure: str

    @classmethod
    def parse(cls, name: str, set_names: Collection[str]) -> "MetricName":
        """Take apart a name that begins with `eval/`."""
        rest = name.removeprefix("eval/")
        first, slash, after_first = rest.partition("/")
        set_name = first if slash and first in set_names else None
        if set_name:
            rest = after_first
        match = _BY_VALUE.fullmatch(rest)
        return cls(set_name, match["value"], match["figure"]) if match else cls(set_name, None, rest)

    def __str__(self) -> str:
        of_set = "" if self.set_name is None else f"{self.set_name}/"
        of_value = "" if self.value is None else f"by/{self.value}/"
        return f"eval/{of_set}{of_value}{self.figure}"


def unscoped(name: str, set_names: Collection[str]) -> str:
    """Return the metric without its set and its value: `eval/accuracy` for `eval/aime/by/hard/accuracy`."""
    if not name.startswith("eval/"):
        return name
    return f"eval/{MetricName.parse(name, set_names).figure}"
