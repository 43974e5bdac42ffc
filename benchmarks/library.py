"""The task of the benchmarks with tools: to read three pages of a book. The model chooses them, so samples differ."""

import json
import random
import time
from pathlib import Path
from typing import Any

CALLS = 3
WAIT_SECONDS = 0.2
WORDS = ("rivers", "bridges", "harvests", "tides", "comets", "markets", "glaciers", "engines")

# How `chatml_tools` writes a turn, for TRL, which has no parser of its own for it.
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}


def read(page: int) -> str:
    """Read a page.

    Args:
        page: Its number.
    """
    return f"Page {page} is about {WORDS[int(page) % len(WORDS)]}."


def _read_slowly(page: int) -> str:
    time.sleep(WAIT_SECONDS)
    return read(page)


# To the model it is the same tool, so that both runs draw the same tokens.
read_slowly = _read_slowly
read_slowly.__name__ = read.__name__
read_slowly.__doc__ = read.__doc__


def write_rows(folder: Path, schema: dict[str, Any]) -> None:
    """Write `sft.jsonl`, which teaches the calls, and `prompts.jsonl`."""
    rng = random.Random(0)
    questions = [f"Read any three pages of book {book}, and say what the last is about." for book in range(1, 513)]
    demonstrations = [{"messages": _demonstration(question, rng), "tools": [schema]} for question in questions]
    prompts = [{"question": question, "book": book} for book, question in enumerate(questions, 1)]
    for name, rows in (("sft", demonstrations), ("prompts", prompts)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _demonstration(question: str, rng: random.Random) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = [{"role": "user", "content": question}]
    pages = rng.sample(range(10, 100), CALLS)
    for ordinal, page in zip(("First", "Second", "Third"), pages, strict=True):
        call = {"type": "function", "function": {"name": "read", "arguments": {"page": page}}}
        messages.append({"role": "assistant", "content": f"{ordinal}:", "tool_calls": [call]})
        messages.append({"role": "tool", "name": "read", "content": read(page)})
    return [*messages, {"role": "assistant", "content": f"It is about {WORDS[pages[-1] % len(WORDS)]}."}]
