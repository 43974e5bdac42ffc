import pytest

from trainers.rewards.math import is_correct


@pytest.mark.parametrize(
    ("response", "answer"),
    [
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
    ],
)
def test_right_answers(response, answer):
    assert is_correct(response, answer)


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("", "0"),
        ("no number", "1"),
        ("51, or perhaps 52", "51"),
        (r"\boxed{4}, from 5", "5"),
        ("The result is -3", "3"),
        ("It is 1.5", "15"),
        ("It is 3/4", "4"),
        ("12345678901234567891", "12345678901234567890"),
        (r"\boxed{x + 2}", "x + 1"),
    ],
)
def test_wrong_answers(response, answer):
    assert not is_correct(response, answer)
