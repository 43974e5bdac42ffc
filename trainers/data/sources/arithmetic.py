"""The embedded task: sums and differences below 100."""

import random

HELD_OUT = 200


def arithmetic(split: str) -> list[dict[str, str]]:
    """The `train` or `test` split. It is the same under every seed, so that runs can be compared."""
    problems = [(a, "+", b, a + b) for a in range(1, 99) for b in range(1, 100 - a)]
    problems += [(a, "-", b, a - b) for a in range(2, 100) for b in range(1, a)]
    random.Random(0).shuffle(problems)
    chosen = problems[:HELD_OUT]
    if split == "train":
        # 27 + 24 would give away a held-out 24 + 27.
        mirrored = {(b, sign, a, answer) for a, sign, b, answer in chosen}
        chosen = [problem for problem in problems[HELD_OUT:] if problem not in mirrored]
    return [{"question": f"What is {a} {sign} {b}?", "answer": str(answer)} for a, sign, b, answer in chosen]
