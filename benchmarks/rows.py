"""How fast SFT rows are tokenized on one core, and how that time grows with the turns of a chat.

    python -m benchmarks.rows [OTHER_CHECKOUT]

It counts CPU time, from the file to the cache, with the default model's tokenizer. Another checkout is timed by
its own copy of this file.
"""

import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks import markdown
from benchmarks.workloads import MODEL
from trainers.config.schema import DataConfig
from trainers.data.cache import Cache
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.turns import TurnFinder
from trainers.data.tokenized.mixture import Mixture
from trainers.data.tokenized.sft import SftEncoder

ROWS = 5000
TURNS = (200, 400, 800)
REPEATS = 3
ENOUGH_SECONDS = 5  # after which a workload is not repeated


def chat(number: int, turns: int) -> dict[str, Any]:
    messages = []
    for other in range(turns // 2):
        messages.append({"role": "user", "content": f"What is {number} + {other}? Answer in a sentence."})
        messages.append({"role": "assistant", "content": f"The sum of {number} and {other} is {number + other}."})
    return {"messages": messages}


def workloads() -> Iterator[tuple[str, list[dict[str, Any]]]]:
    yield "questions with answers", [{"question": f"What is {n} + 7?", "answer": str(n + 7)} for n in range(ROWS)]
    yield "chats of 2 turns", [chat(number, 2) for number in range(ROWS)]
    yield "chats of 8 turns", [chat(number, 8) for number in range(ROWS // 5)]
    for turns in TURNS:
        yield f"chats of {turns} turns", [chat(number, turns) for number in range(4)]


def measure() -> dict[str, float]:
    """Return each workload's rows a second, in the best of a few tries."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    gc.freeze()  # A rank does so after its imports.
    rates = {}
    for name, rows in workloads():
        seconds: list[float] = []
        while len(seconds) < REPEATS and sum(seconds) < ENOUGH_SECONDS:
            seconds.append(seconds_to_tokenize(rows, tokenizer))
        rates[name] = len(rows) / min(seconds)
    return rates


def seconds_to_tokenize(rows: list[dict[str, Any]], tokenizer: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRAINERS_CACHE"] = folder
        path = Path(folder) / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        data = DataConfig("file", train=str(path), workers=0)
        formatter = ChatFormatter(data, tokenizer)
        formatter.key = list  # type: ignore[method-assign]  # The tokenizer's digest takes the same time for any rows.
        encoder = SftEncoder(data, TurnFinder(formatter, [tokenizer.eos_token_id]), max_length=None)
        start = time.process_time()
        Mixture.load(data, "train", encoder, Cache(), limit=None)
        return time.process_time() - start


def rates_of(checkout: Path) -> dict[str, float]:
    env = os.environ | {"PYTHONPATH": str(checkout), "TOKENIZERS_PARALLELISM": "false"}
    command = [sys.executable, str(checkout / "benchmarks" / "rows.py"), "--measure"]
    output = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


def main() -> None:
    if sys.argv[1:] == ["--measure"]:
        print(json.dumps(measure()))
        return
    ours = rates_of(Path(__file__).parents[1])
    other = rates_of(Path(sys.argv[1]).resolve()) if len(sys.argv) > 1 else None
    print(markdown.header("Rows", "Rows a second", "In the other checkout", "Ratio"))
    for name, rate in ours.items():
        compared = [f"{other[name]:,.1f}", f"{rate / other[name]:.1f}x"] if other else ["", ""]
        print(markdown.row(name, f"{rate:,.1f}", *compared))


if __name__ == "__main__":
    main()
