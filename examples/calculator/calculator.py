"""A calculator that answers the model's first turn, and products that the model seldom gets right alone."""

import json
import operator
import random
import re
import sys
from pathlib import Path

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def answer(turns: list[str]) -> str | None:
    """The first calculation in the model's turn is matched and worked out. Nothing that it writes is ever run."""
    if not (found := re.search(r"(\d{1,12})\s*([-+*])\s*(\d{1,12})", turns[-1].replace(",", ""))):
        return None
    return f"The calculator says {OPERATIONS[found[2]](int(found[1]), int(found[3]))}. Repeat that number."


if __name__ == "__main__":
    dice = random.Random(0)
    pairs = [(dice.randint(11, 99), dice.randint(11, 99)) for _ in range(2000)]
    rows = [{"question": f"What is {a} * {b}?", "answer": str(a * b)} for a, b in dict.fromkeys(pairs)]
    Path(sys.argv[1]).write_text("".join(json.dumps(row) + "\n" for row in rows))
