"""A careless help desk, for the whole chain of post-training. `python desk.py FOLDER` writes its rows.

Its logs apologize, thank or brush off at random, so SFT learns the three replies and not when to give them. The
preferences say which reply fits. The held-out rows are about other goods.
"""

import json
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

GOODS = {
    "train": "lamp kettle chair phone jacket clock radio table mirror heater camera bike toaster sofa fan watch",
    "test": "printer blanket guitar desk helmet oven tent laptop",
}
MESSAGES = {
    "complaint": ["arrived broken", "stopped working", "is badly scratched", "fell apart", "is awful", "came too late"],
    "praise": ["works perfectly", "is wonderful", "looks great", "made my day", "is excellent", "came so quickly"],
}
OPENINGS = ["The {} {}.", "My new {} {}.", "Hello, the {} that I bought {}.", "Your {} {}!"]
REPLIES = {
    "complaint": "Sorry about the {}, we will replace it.",
    "praise": "Thanks, we are glad that you like the {}.",
    "none": "Noted, the {} is on file.",
}

Row = dict[str, object]


def fits(completions: Sequence[str], answer: Sequence[str], **_: object) -> list[float]:
    """Tell whether each reply is the fitting one. It only measures: what PPO learns from is the reward model."""
    return [float(text.strip() == wanted) for text, wanted in zip(completions, answer, strict=True)]


def tickets(split: str) -> Iterator[dict[str, Row]]:
    """Yield each customer's message as a row of each kind."""
    rng = random.Random(0)
    cases = [
        (good, mood, opening.format(good, message))
        for good in GOODS[split].split()
        for mood, messages in MESSAGES.items()
        for message in messages
        for opening in OPENINGS
    ]
    rng.shuffle(cases)
    for good, mood, prompt in cases if split == "train" else cases[:64]:
        replies = {kind: reply.format(good) for kind, reply in REPLIES.items()}
        logged = rng.choice(list(replies.values()))
        fitting = replies.pop(mood)
        unfitting = rng.choice(list(replies.values()))
        is_good = rng.random() < 0.5
        yield {
            "logs": {"prompt": prompt, "completion": logged},
            "pairs": {"prompt": prompt, "chosen": fitting, "rejected": unfitting},
            "labels": {"prompt": prompt, "completion": fitting if is_good else unfitting, "label": is_good},
            "prompts": {"prompt": prompt, "answer": fitting},
        }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for split in GOODS:
        rows = list(tickets(split))
        for kind in rows[0]:
            (folder / f"{kind}-{split}.jsonl").write_text("".join(json.dumps(row[kind]) + "\n" for row in rows))
