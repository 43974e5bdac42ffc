"""reward=math: 1 if a response's final answer equals the row's, else 0."""

import logging
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.rewards.base import Attempts

log = logging.getLogger(__name__)

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
# A minus after a digit or a bracket subtracts; it is not a sign.
_SIGN = r"(?:(?<![\w)])-)?"
_NUMBER = rf"{_SIGN}(?:\\?\$)?{_DIGITS}"
_NUMBER_OR_FRACTION = re.compile(rf"{_SIGN}\\[dt]?frac\{{\d+\}}\{{\d+\}}|{_NUMBER}(?:/\d+(?!\.?\d))?")
_NUMBER_WITH_UNIT = re.compile(
    rf"({_NUMBER})(?:\s*\\?%|(?:\s+(?!(?:pi|hundred|thousand|[mb]illion|trillion)\b)[^\W\d]{{2,}})*)\.?"
)
_WORD = re.compile(r"(?<![\\\w])(?!(?:sqrt|sin|cos|tan|log|exp)\b)[^\W\d]{3,}")
_HEDGE = re.compile(r"\d.*\bor\b.*\d|\d\s+(hundred|thousand|[mb]illion|trillion)\b")
_MARKER = re.compile(r"(?<!#)####(?!#)\s*(\S.*)|\\(?:boxed|fbox)\s*\{")


class MathReward:
    def __init__(self, config: Config) -> None:
        self._key = config.data.answer_key

    def check(self, rows: Sequence[tuple[str, dict[str, Any]]]) -> None:
        for origin, columns in rows:
            answer = columns.get(self._key)
            if type(answer) not in (str, int, float) or not str(answer).strip() or answer != answer:
                raise ConfigError(
                    f"{origin} has no text or number in `{self._key}` for reward=math; its columns are "
                    f"{list(columns)}. Add it, name its column with data.answer_key, or use reward=python."
                )

    def __call__(self, attempts: Attempts) -> list[float]:
        answer = attempts.columns[self._key]
        answer = answer if isinstance(answer, str) else f"{Decimal(str(answer)):f}"
        return [float(is_correct(text, answer)) for text in attempts.texts]


def warn_of_words(answers: Sequence[Any]) -> None:
    """A response that is right, and marks no answer, would score 0 on all of them."""
    if not re.search(r"[\d\\]", "".join(str(answer or 0) for answer in answers)):
        log.warning(
            f"reward=math finds an answer such as {answers[0]!r:.40} only after #### or in \\boxed{{}}. "
            "For another rule, use reward=python."
        )


def is_correct(response: str, answer: str) -> bool:
    given, wanted = final_answer(response), marked_answer(answer) or _tidy(answer)
    if given is None:
        return False
    numbers = _as_number(given), _as_number(wanted)
    if None not in numbers:
        return numbers[0] == numbers[1]
    return given == wanted or _are_equal_expressions(given, wanted)


def final_answer(response: str) -> str | None:
    """What follows the last `####` or is in the last box, else the last number."""
    numbers = _NUMBER_OR_FRACTION.findall(_tidy(response))
    return marked_answer(response) or (numbers[-1] if numbers else None)


def marked_answer(text: str) -> str | None:
    for marker in reversed(list(_MARKER.finditer(text))):
        if (line := marker[1]) is None:
            found = _braced(text, marker.end())
        elif re.match(r"(\d+\. )?[^\W\d]{2,}\W", line) and text[marker.end() :].strip():
            found = None  # a Markdown heading
        else:
            found = marked_answer(line) or _without_prose(line)
        if found and found.strip():
            return _tidy(found)
    return None


def _without_prose(line: str) -> str:
    """`72 clips, in total` and `The answer is 72` both mean 72."""
    numbers = list(_NUMBER_OR_FRACTION.finditer(_tidy(line)))
    if not (numbers and _WORD.search(line)) or _HEDGE.search(line):
        return line
    return numbers[0 if numbers[0].start() == 0 else -1][0]


def _braced(text: str, start: int) -> str | None:
    depth = 1
    for end in range(start, len(text)):
        depth += (text[end] == "{") - (text[end] == "}")
        if depth == 0:
            return text[start:end]
    return None


def _tidy(text: str) -> str:
    return text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace("**", "").strip()


def _as_number(text: str) -> Decimal | None:
    plain = _NUMBER_WITH_UNIT.fullmatch(text)
    return Decimal(re.sub(r"[\\$,]", "", plain[1])) if plain else None


def _are_equal_expressions(given: str, wanted: str) -> bool:
    from math_verify import parse, verify  # takes seconds, and plain numbers never need it

    def read(text: str) -> Any:
        return parse(text if "$" in text else f"\\boxed{{{text}}}")

    return verify(read(wanted), read(given))
