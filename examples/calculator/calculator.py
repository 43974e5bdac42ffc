"""A calculator that answers the model's first turn, and products that the model seldom gets right alone."""

import itertools
import json
import operator
import re
import sys
from pathlib import Path

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def answer(turns: list[str]) -> str | None:
    """The first calculation in the model's turn is matched and worked out. Nothing that it writes is ever run."""
    if not (found := re.search(r"(\d{1,12})\s*([-+*])\s*(\d{1,12})", turns[-1].replace(",", ""))):
        return None
    return f"Calculator: {OPERATIONS[found[2]](int(found[1]), int(found[3]))}"


def score(solution_str: str, ground_truth: str) -> float:
    """The model's own last turn must be the right number, and nothing else."""
    return float(solution_str.rpartition("assistant\n")[2].strip(" .") == ground_truth)


def row(a: int, b: int) -> dict[str, object]:
    """A worked example keeps the first turn short. What to make of the calculator's reply is left to be learned."""
    texts = ["What is 12 * 34?", "12 * 34 = 408", f"What is {a} * {b}?"]
    roles = itertools.cycle(["user", "assistant"])
    return {"prompt": [{"role": next(roles), "content": text} for text in texts], "answer": str(a * b)}


if __name__ == "__main__":
    pairs = itertools.product(range(51, 100), range(51, 100))
    Path(sys.argv[1]).write_text("".join(json.dumps(row(a, b)) + "\n" for a, b in pairs))
