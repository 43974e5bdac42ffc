"""reward=math: 1 if a response's final answer equals the row's, else 0."""

import dataclasses
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.rewards.answers import NUMBER, SCALE, Answer, final_answer, marked_answer, tidy, unwrapped
from trainers.rewards.base import Grade, RewardInput, Rows
from trainers.user_code.base import Handler

_TEXT = re.compile(r"\\(?:text\w*|mbox|mathrm|mathbf)\s*\{([^{}]*)\}")  # \text{cm}
# A word after a space, as in `5 apples`, `5 km/h` or `5 m^2`.
_UNIT = rf"\s+(?!(?:pi|{SCALE})\b)(?:[^\W\d]{{2,}}|[ghlms]\b)(?:/[^\W\d]+)?(?:\^[23])?"
_NUMBER_WITH_UNIT = re.compile(rf"({NUMBER})(?:\s*\\?%|(?:{_UNIT})*)\.?")
_WORDS = re.compile(r"[^\W\d]{3,}(?: [^\W\d]+)*")
# Numbers and operators alone, as in `(24 + 27) * 2`.
_ARITHMETIC = re.compile(r"[-\d.,()\s]*\d[\s)]*(?:(?:[-+*\u00d7]|\\times|\\cdot|\\div)[\d.,()\s]+)+")
# math-verify drops these as units, so that `4t` would be 4.
_NO_UNIT = re.compile(rf"(?<![A-Za-z\\])(?:[A-Za-z]|ab|bc|st)(?<![\d}}] m)$|{SCALE}")


class MathReward(Handler):
    """Compares each response with the column of data.answer_key."""

    def __init__(self, config: Config, rows: Rows) -> None:
        self._key = config.data.answer_key
        for origin, columns in rows:
            if not _is_text_or_number(columns.get(self._key)):
                raise ConfigError(
                    f"{origin} has no text or number in `{self._key}` for reward=math; its columns are "
                    f"{list(columns)}. Add it, name its column with data.answer_key, or use reward=python."
                )

    def __call__(self, inputs: RewardInput) -> list[Grade]:
        answer = inputs.columns[self._key]
        if not isinstance(answer, str):
            answer = f"{Decimal(str(answer)):f}"  # Never in scientific notation.
        return [Grade(float(is_correct(turns, answer))) for turns in inputs.turns]


def is_correct(turns: Sequence[str], answer: str) -> bool:
    """Return whether the latest of the model's turns that gives an answer gives the right one."""
    gold = tidy(answer)
    marked, _ = marked_answer(gold)
    wanted = marked or Answer(gold, gold)
    for turn in reversed(turns):
        given = final_answer(turn)
        if _as_text(given.written) == _as_text(wanted.written):
            return True
        if given.value:
            return _is_equal(given, unwrapped(wanted.value or wanted.written))
        if given.written and _WORDS.fullmatch(_as_text(wanted.written)):
            break  # Where the answer is words, any turn gives one.
    return False


def _is_text_or_number(value: Any) -> bool:
    if type(value) is str:
        return bool(value.strip())
    return type(value) is int or (type(value) is float and not math.isnan(value))


def _is_equal(given: Answer, wanted: str) -> bool:
    """Compare as plain numbers, else as words, else as expressions."""
    value = unwrapped(given.value or "")
    wanted_number = _as_number(wanted)
    if wanted_number is not None:
        has_several = "," in re.sub(NUMBER, "", value) or re.search(r"\bor\b|[<>!]=", value)
        if not has_several:
            value = re.split(r"=|\\approx|≈", value)[-1].strip()  # `x = 2 + 3 = 5` gives 5.
        given_number = _as_number(value)
        if given_number is not None:
            return given_number == wanted_number
        if not given.is_boxed and _ARITHMETIC.fullmatch(value):
            return False  # To repeat the question is not to answer it.
    if _WORDS.fullmatch(_as_text(wanted)) and _WORDS.fullmatch(_as_text(value)):
        return _as_text(value) == _as_text(wanted)  # As products of letters, anagrams would be equal.
    return value == wanted or _are_equal_expressions(value, wanted)


def _as_text(text: str) -> str:
    """Return the text without markup, case or repeated spaces."""
    plain = _TEXT.sub(r"\1", unwrapped(text))
    return " ".join(plain.casefold().split())


def _as_number(text: str) -> Decimal | None:
    """Return the value of a plain number, which may have a currency's sign or a unit."""
    text = _TEXT.sub(r" \1", text)
    text = re.sub(r"\\[ ,;]|~", " ", text).replace("\\!", "")  # LaTeX's spaces.
    text = re.sub(r"\$\s+", "$", text)
    match = _NUMBER_WITH_UNIT.fullmatch(text.strip())
    if not match:
        return None
    return Decimal(re.sub(r"[\\$,]", "", match[1]))


def _are_equal_expressions(given: str, wanted: str) -> bool:
    # It takes seconds to import, and plain numbers never need it.
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

    def read(text: str) -> Any:
        rules = LatexExtractionConfig().normalization_config
        rules = dataclasses.replace(rules, units=not _NO_UNIT.search(text))
        has_formulas = len(re.findall(r"(?<!\\)\$", text)) > 1
        text = text.replace("√", "\\sqrt").replace("π", "\\pi ")
        kinds = [LatexExtractionConfig(normalization_config=rules), ExprExtractionConfig()]
        return parse(text if has_formulas else f"\\boxed{{{text}}}", kinds)

    return verify(read(wanted), read(given))
