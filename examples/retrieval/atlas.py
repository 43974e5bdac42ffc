"""An environment that searches an atlas of invented towns. `python atlas.py FOLDER` writes the data."""

import itertools
import json
import random
import re
import sys
from pathlib import Path
from typing import Any

from transformers.utils import get_json_schema

Message = dict[str, Any]
Town = dict[str, str]

SYLLABLES = ["bar", "dor", "fen", "gal", "hol", "kir", "lum", "mor", "nes", "pol", "ras", "tam", "vel", "zan"]
GOODS = ["amber", "cheese", "copper", "glass", "honey", "paper", "rope", "salt", "silk", "tea", "timber", "wool"]
ENTRY = "{name}, founded in {year}, exports {goods}."
QUESTIONS = {"year": "When was {name} founded?", "goods": "What does {name} export?"}


def invent_towns(count: int, seed: int) -> list[Town]:
    rng = random.Random(seed)
    names = ["".join(parts).title() for parts in itertools.permutations(SYLLABLES, 3)]
    return [
        {"name": name, "year": str(rng.randrange(1100, 1900)), "goods": rng.choice(GOODS)}
        for name in rng.sample(names, count)
    ]


TOWNS = invent_towns(512, seed=0)


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


class Atlas:
    """Each episode has an instance, whose public methods are the tools. No entry is shown twice in an episode."""

    def reset(self, **row: Any) -> None:
        self._unread = [ENTRY.format(**town) for town in TOWNS]

    def search(self, query: str) -> str:
        """Search the atlas.

        Args:
            query: Keywords.
        """
        wanted = set(words(query))
        best = max(self._unread, key=lambda entry: len(wanted.intersection(words(entry))), default="")
        if wanted.isdisjoint(words(best)):
            return "Nothing found."
        self._unread.remove(best)
        return best


def score(completions: list[list[Message]], answer: list[str], **_: Any) -> list[float]:
    """The model's own last word must be the answer. A search earns nothing."""
    finals = [messages[-1] for messages in completions]
    return [
        float(final["role"] == "assistant" and words(final["content"])[-1:] == [wanted])
        for final, wanted in zip(finals, answer, strict=True)
    ]


def question(town: Town, fact: str) -> dict[str, Any]:
    return {"prompt": [{"role": "user", "content": QUESTIONS[fact].format(**town)}], "answer": town[fact]}


def demonstration(town: Town, fact: str, searches: bool) -> dict[str, Any]:
    """Return a chat that ends with the right answer, with or without a search before it."""
    messages = question(town, fact)["prompt"]
    if searches:
        call = {"type": "function", "function": {"name": "search", "arguments": {"query": town["name"]}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "name": "search", "content": ENTRY.format(**town)})
    messages.append({"role": "assistant", "content": f"It is {town[fact]}."})
    return {"messages": messages, "tools": [get_json_schema(Atlas().search)]}


def make_rows() -> dict[str, list[dict[str, Any]]]:
    """Return the rows of each file. Each town is asked about once, and one demonstration in three searches."""
    asked = list(zip(TOWNS, itertools.cycle(QUESTIONS)))
    return {
        "sft": [demonstration(town, fact, searches=number % 3 == 0) for number, (town, fact) in enumerate(asked[:192])],
        "rl": [question(town, fact) for town, fact in asked[192:448]],
        "held_out": [question(town, fact) for town, fact in asked[448:]],
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in make_rows().items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
