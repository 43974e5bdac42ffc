import json
import os
from pathlib import Path

import pytest

from trainers.rewards.math import is_correct

# The file of that name in openai/grade-school-math has four models' solutions to each test question, with labels.
REAL_DATA = Path(os.environ.get("REAL_DATA", "/absent"))
MODEL_SOLUTIONS = REAL_DATA / "gsm8k/example_model_solutions.jsonl"

RIGHT = [
    ("24 + 27 = 51.", "51"),
    ("It is 72.\n#### 72\nCheck: 3 + 4", "She sold 48/2 = 24.\n#### 72"),
    (r"So \boxed{5}, as 2 + 3 shows", "5"),
    (r"\boxed{1} no, \boxed{\frac{1}{2}}", "0.5"),
    ("That makes $1,000.00 in all", "1000"),
    ("#### 1000 dollars", "1,000"),
    ("The result is -3", "-3"),
    ("The result is \N{MINUS SIGN}3", "-3"),
    ("Take 10-3", "3"),
    ("#### Step one\nWe get **8**", "8"),
    (r"\boxed{x^2 + 2x + 1}", "(x+1)^2"),
    ("It is 3/4", "0.75"),
    ("#### The answer is 72", "72"),
    ("#### 72 clips, in 2 months", "72"),
    ("#### 1. Add them\n48+24 = 72", "72"),
    (r"#### 2\sqrt{3}", r"\sqrt{12}"),
    (r"\boxed{\$18 \text{ per day}}", "18"),
    (r"\boxed{18 \, \mathrm{km/h}}", "18"),
    (r"\boxed{4 m}", "4"),
    (r"\boxed{32348}", r"\$32,\!348"),
    (r"\boxed{10\,080}", r"10,\!080"),
    (r"\boxed{864}", r"864 \mbox{ inches}^2"),
    (r"\boxed{90}", r"90^\circ"),
    (r"\boxed{t \cdot 4}", "4t"),
    (r"\boxed{\frac{1}{2} \text{ cm}}", "0.5"),
    (r"The answer is $3\sqrt{2}$", r"\sqrt{18}"),
    (r"So it is 3\sqrt{2}.", r"\sqrt{18}"),
    (r"We get \( x = \dfrac{\pi}{2} \), as claimed.", r"\frac{\pi}{2}"),
    (r"Then $3 \times 5 = 15$ apples.", "15"),
    ("It costs $5 and then $10.", "10"),
    ("The rope is 5m long.", "5"),
    ("Its area is 18 cm^2.", "18"),
    ("The answer is 5!", "5"),
    ("Answer: x = 5\nCheck: 2 + 3", "5"),
    (r"\boxed{2\sqrt{3} m}", r"\sqrt{12}"),
    ("She pays $2k a month.", "2"),
    ("答案是-5", "-5"),
    ("所以答案是5个。", "5"),
    (r"<think>\boxed{5}</think> 7", "7"),
    (r"so \boxed{5}</think>It is 7", "7"),
    ("Answer: 5\nCheck: 2 + 3", "5"),
    ("**Answer:** 18 dollars, for 9 eggs", "18"),
    ("Answer: Let us see. 3 + 4 = 7\nTwice that is 14.", "14"),
    ("Answer: 3 + 4 = 7\n7 * 2 = 14", "14"),
    ("Answer: \N{EURO SIGN}5", "5"),
    ("Final answer:\n\\[\n\\frac{2}{4}\n\\]", "0.5"),
    ("\\boxed{4} was a slip.\nAnswer: 5", "5"),
    ("\\boxed{5}\nAnswer: B", "5"),
    ("Answer: y + x", "x + y"),
    ("2 + 3 = 5, so the answer is correct.", "5"),
    ("The answer is 5. No, it is 6.", "6"),
    ("<answer>\n$\\dfrac12$\n</answer> in 3 steps", "0.5"),
    ("She makes 9 * 2 = $<<9*2=18>>18\nA: 18", "18"),
    ("Paris", "Paris"),
    (" paris.\n", "Paris"),
    ("Of these 2, the answer is Paris.", "Paris"),
    (r"\boxed{\text{New York}}", "New York"),
    ("Apollo 11", "Apollo 11"),
    ("Answer: *51*.", "51"),
    ("Answer: <b>51</b></s>", "51"),
    ("The area is 51 ft^2.", "51"),
    ("$$\n\\begin{aligned} x &= 24 + 27 \\\\ &= 51 \\end{aligned}\n$$", "51"),
    ("\\boxed{51}\nCheck the answer: 51 - 27", "51"),
    ("\\boxed{4} was a slip.\n## Final Answer: 5", "5"),
    (r"\boxed{5}, or \boxed{\frac{1}{2} \boxed{", "5"),
    (r"So \[ 2 \[ \frac{1}{2} \]", "0.5"),
    ("Answer: B", "B"),
    (r"\boxed{C}", r"\text{(C)}"),
]
WRONG = [
    ("", "0"),
    ("no number", "1"),
    ("51, or perhaps 52", "51"),
    (r"\boxed{4}, from 5", "5"),
    ("The result is -3", "3"),
    ("It is 1.5", "15"),
    ("It is 3/4", "4"),
    ("12345678901234567891", "12345678901234567890"),
    (r"\boxed{x + 2}", "x + 1"),
    (r"\boxed{3 million}", "3"),
    (r"\boxed{3 \text{ million}}", "3"),
    ("#### 3 or maybe 4", "3"),
    ("Answer: 3 or 4", "4"),
    ("Answer: 3, 4", "4"),
    (r"The answer is $3\sqrt{2}$", "2"),
    (r"The answer is $3\sqrt{2}$", "3"),
    (r"So it is 3\sqrt{2}.", "2"),
    (r"So it is $\frac{\pi}{2}$ in all.", "2"),
    ("It is x^2", "2"),
    ("It is 4t", "4"),
    ("Answer: 2k", "2"),
    (r"So we get 3 \sqrt 2", "2"),
    ("So $x > 5$", "5"),
    ("答案是-5", "5"),
    (r"\boxed{4t}", "4"),
    (r"\boxed{4m}", "4"),
    (r"\boxed{4ab}", "4"),
    (r"\boxed{\frac{1}{2} h}", "0.5"),
    (r"\boxed{4}", "4t"),
    (r"<think>\boxed{5}</think> 7", "5"),
    (r"<think>\boxed{5}</think>", "5"),
    (r"<think>Perhaps \boxed{5}, but", "5"),
    ("The answer is 24 + 27", "51"),
    (r"$24 \times 27$", "648"),
    ("Not Paris", "Paris"),
    (r"\boxed{silent}", "listen"),
    ("Apollo 12", "Apollo 11"),
]
# The kinds of answer that competition problems have.
FORMS = [
    *(r"\left( 2, \frac{\pi}{3} \right)", "a - b", r"\text{Mary}", r"\text{(B)}", r"45^\circ", r"2\sqrt{7}", "3 - 2i"),
    *(r"\pi", "x=4", r"1 \pm \sqrt{7}", r"(-\infty, 1) \cup (2, \infty)", "1,-3", "41_6", r"\$12,\!500", ".125"),
    *(r"\begin{pmatrix} 1/2 \\ -3 \end{pmatrix}", r"12\mbox{ cm}^2", r"3 \frac{1}{4}", r"x \in [-1,6]", r"\cot x"),
]
WRAPPINGS = [
    "Answer: @",
    "Answer: $@$",
    "**Answer:** \\(@\\).",
    "<answer>@</answer>",
    "\\boxed{@}",
    "The answer is $@$.",
]


@pytest.mark.parametrize(("response", "answer"), RIGHT)
def test_right_answers(response, answer):
    assert is_correct([response], answer)


@pytest.mark.parametrize(("response", "answer"), WRONG)
def test_wrong_answers(response, answer):
    assert not is_correct([response], answer)


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_any_kind_of_answer_is_found_however_it_is_marked(wrapping):
    for answer, other in zip(FORMS, [*FORMS[1:], FORMS[0]], strict=True):
        response = "First, 6 + 1 = 7.\n" + wrapping.replace("@", answer)
        assert is_correct([response], answer), response
        assert not is_correct([response], other) and not is_correct([response], "7"), response


def test_the_latest_turn_that_gives_an_answer_counts():
    assert is_correct([r"\boxed{4}", "Then it is 5.", "Thank you."], "5")
    assert not is_correct([r"\boxed{4}", "Then it is 5."], "4")
    assert not is_correct(["Paris", "London"], "Paris")


@pytest.mark.skipif(not MODEL_SOLUTIONS.exists(), reason="REAL_DATA has no gsm8k/example_model_solutions.jsonl")
def test_real_solutions_are_graded_as_they_are_labelled():
    rows = [json.loads(line) for line in MODEL_SOLUTIONS.read_text().splitlines()]
    models = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
    disagreements = []
    for row in rows:
        answer = row["ground_truth"].rpartition("A:")[2].strip()
        for model in models:
            if is_correct([row[model]["solution"]], answer) != row[model]["is_correct"]:
                disagreements.append((answer, row[model]))
    assert disagreements == []
    assert len(rows) * len(models) == 5276
