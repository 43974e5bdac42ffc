"""How fast SFT rows are tokenized on one core, and how that time grows with the turns of a chat.

    python -m benchmarks.rows [OTHER_CHECKOUT]

It counts CPU time, from the file to the cache, with the default model's tokenizer.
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

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = 5000
TURNS = (200, 400, 800)
REPEATS = 3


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
    """Return the rows a second of the `trainers` that is first on the path: the best of a few tries."""
    from transformers import AutoTokenizer

    from trainers.config.schema import DataConfig
    from trainers.data.cache import Cache
    from trainers.data.chat.formatter import ChatFormatter
    from trainers.data.chat.turns import TurnFinder
    from trainers.data.tokenized.mixture import Mixture
    from trainers.data.tokenized.sft import SftEncoder

    tokenizer, rates = AutoTokenizer.from_pretrained(MODEL), {}
    gc.freeze()  # as a rank does after its imports
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.jsonl"
        data = DataConfig("file", train=str(path), workers=0)
        for name, rows in workloads():
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
            seconds: list[float] = []
            while len(seconds) < REPEATS and sum(seconds) < 5:
                os.environ["TRAINERS_CACHE"] = tempfile.mkdtemp(dir=folder)
                conversations = ChatFormatter(data, tokenizer)
                conversations.key = list  # type: ignore[method-assign]  # Its digest takes the same for any rows.
                encoding = SftEncoder(data, TurnFinder(conversations, [tokenizer.eos_token_id]), None)
                start = time.process_time()
                Mixture.load(data, "train", encoding, Cache(), None)
                seconds.append(time.process_time() - start)
            rates[name] = len(rows) / min(seconds)
    return rates


def rates_of(checkout: Path) -> dict[str, float]:
    env = os.environ | {"PYTHONPATH": str(checkout), "TOKENIZERS_PARALLELISM": "false"}
    done = subprocess.run([sys.executable, __file__, "--measure"], env=env, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    if sys.argv[1:] == ["--measure"]:
        print(json.dumps(measure()))
        return
    ours = rates_of(Path(__file__).parents[1])
    other = rates_of(Path(sys.argv[1]).resolve()) if sys.argv[1:] else None
    print("| Rows | Rows a second | In the other checkout | Ratio |\n|---|---|---|---|")
    for name, rate in ours.items():
        compared = f"{other[name]:,.1f} | {rate / other[name]:.1f}x" if other else " | "
        print(f"| {name} | {rate:,.1f} | {compared} |")


if __name__ == "__main__":
    main()
