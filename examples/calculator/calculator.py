"""A calculator that answers the model's first turn, and products that the model seldom gets right alone."""

import itertools
import json
import operator
import re
import sys
from pathlib import Path

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def answer(turns: list[str]) -> str | None:
    """Work out the first calculation in the model's turn. Nothing that the model writes is ever run."""
    match = re.search(r"(\d{1,12})\s*([-+*])\s*(\d{1,12})", turns[-1].replace(",", ""))
    if match is None:
        return None
    left, symbol, right = match.groups()
    return f"Calculator: {OPERATIONS[symbol](int(left), int(right))}"


def score(solution_str: str, ground_truth: str) -> float:
    """The model's own last turn must be the right number, and nothing else."""
    last_turn = solution_str.split("assistant\n")[-1]
    return float(last_turn.strip(" .") == ground_truth)


def row(a: int, b: int) -> dict[str, object]:
    """A worked example keeps the first turn short. What to make of the calculator's reply is left to be learned."""
    prompt = [
        {"role": "user", "content": "What is 12 * 34?"},
        {"role": "assistant", "content": "12 * 34 = 408"},
        {"role": "user", "content": f"What is {a} * {b}?"},
    ]
    return {"prompt": prompt, "answer": str(a * b)}


if __name__ == "__main__":
    pairs = itertools.product(range(51, 100), range(51, 100))
    Path(sys.argv[1]).write_text("".join(json.dumps(row(a, b)) + "\n" for a, b in pairs))
