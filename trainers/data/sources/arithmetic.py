"""The embedded task: sums and differences below 100."""

import random

TEST_ROWS = 200


def arithmetic(split: str) -> list[dict[str, str]]:
    """Return the rows of "train" or "test". They are the same under every seed, so that runs can be compared."""
    sums = [(a, "+", b, a + b) for a in range(1, 99) for b in range(1, 100 - a)]
    differences = [(a, "-", b, a - b) for a in range(2, 100) for b in range(1, a)]
    problems = sums + differences
    random.Random(0).shuffle(problems)

    test = problems[:TEST_ROWS]
    mirrored = {(b, sign, a, answer) for a, sign, b, answer in test}  # 27 + 24 would give away a held-out 24 + 27.
    train = [problem for problem in problems[TEST_ROWS:] if problem not in mirrored]
    chosen = train if split == "train" else test
    return [{"question": f"What is {a} {sign} {b}?", "answer": str(answer)} for a, sign, b, answer in chosen]
