"""What each reader yields."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from trainers.config.errors import ConfigError

# A row's columns as the file has them, and where the user finds it, such as "train.jsonl, line 7".
Record = tuple[dict[str, Any], str]


def refuse_repeated_columns(names: Iterable[str], origin: str) -> None:
    """Raise ConfigError for a name that occurs twice, since a record would keep only one of its cells."""
    for name, count in Counter(names).items():
        if count > 1:
            raise ConfigError(f"{origin} has the column `{name}` twice. Rename one.")
