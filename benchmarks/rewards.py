"""The rewards of the benchmarks. Both trainers call the same ones."""

import re
from typing import Any


def distinct(completions: list[Any], **_: Any) -> list[float]:
    """Differs within every group, whatever was sampled, so that no trainer can skip any work."""
    return [float(place % 2) for place in range(len(completions))]


def correct(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    texts = [text if isinstance(text, str) else text[0]["content"] for text in completions]
    return [
        float(re.findall(r"-?\d+(?:\.\d+)?", text)[-1:] == [wanted]) for text, wanted in zip(texts, answer, strict=True)
    ]
