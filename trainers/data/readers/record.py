"""What each reader yields."""

from typing import Any

# A row's columns as the file has them, and where the user finds it, such as "train.jsonl, line 7".
Record = tuple[dict[str, Any], str]
