"""Where a response gives its final answer."""

import re
from dataclasses import dataclass

# Numbers.
_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![A-Za-z\d_.])\.\d+)"  # 1,000.5 or .5
# A minus after a digit, a variable or a bracket subtracts; it is not a sign.
_SIGN = r"(?:(?<![A-Za-z\d_)}])-)?"
NUMBER = rf"{_SIGN}(?:\\?\$)?{_DIGITS}"
SCALE = r"(?:hundred|thousand|[mb]illion|trillion)"
_NUMBER_OR_FRACTION = re.compile(rf"{_SIGN}\\[dt]?frac\{{\d+\}}\{{\d+\}}|{NUMBER}(?:/\d+(?!\.?\d))?")
_HEDGE = re.compile(rf"\d.*\bor\b.*\d|\d\s+{SCALE}\b")  # Neither `3 or 4` nor `3 million` is 3.

# Prose and formulas. Prose has a word outside LaTeX's commands: three letters, or one that is not Latin or Greek.
_COMMAND = re.compile(r"\\(?:text\w*|mbox|mathrm|begin|end)\s*\{[^{}]*\}|\\[A-Za-z]+")
_WORD = re.compile(r"(?<![A-Za-z])(?!(?:sqrt|sin|cos|tan|log|exp)\b)[A-Za-z]{3,}|[^\W\d_A-Za-z\u0370-\u03ff]")
# What makes a number part of an expression. The letters that are left out follow numbers as units, as in `5m`.
_STRUCTURE = re.compile(r"\\(?!text|times|cdot|div)[a-z]{2,}|[\^√π]|sqrt|(?<!\$)\d(?![ghlmsCFL])[A-Za-z]\b")
_UNSPACED = re.compile(r"[!-~√π]+")
# A formula ends at the next opening too, or a response that repeats an opening would take quadratic time.
_DISPLAYED = r"\$\$(.+?)\$\$|\\\[((?:(?!(?<!\\)\\\[).)+?)\\\]"
_BRACKETED = r"\\\(((?:(?!(?<!\\)\\\().)+?)\\\)"
# As in Markdown, a dollar sign that closes has no space before it and no digit after it, so prices are left alone.
_INLINE = r"(?<![\\\d])\$((?:\\.|[^$\\\n])+)(?<!\s)\$(?!\d)"
_FORMULA = re.compile(f"{_DISPLAYED}|{_BRACKETED}|{_INLINE}")
_DISPLAY = re.compile(_DISPLAYED, re.DOTALL)
_MARKUP = re.compile(r"</?(?:[bips]|em|strong|code)>|\\(?:begin|end)\{(?:align|aligned|equation|gather)\*?\}")

# Where an answer stands.
_MARKER = re.compile(r"(?<!#)####(?!#)\s*(\S.*)|<answer>((?s:(?!<answer>).)*?)</answer>|\\(?:boxed|fbox)\s*\{")
_LABEL = re.compile(r"(?:answer|答案)\s*[:\uff1a]\s*(?=\S)", re.IGNORECASE)
_SAYING = re.compile(r"(?:answer(?: is\b:?|\s*:)|答案[是为:\uff1a]+)\s*(?=\S)", re.IGNORECASE)
_SENTENCE = re.compile(r"(.+?)(?:\.\s|。|$)", re.MULTILINE)
_THINKING_ENDS = re.compile(r"</think>|\[/THINK\]")
_THINKING_STARTS = re.compile(r"<think>|\[THINK\]")


@dataclass(frozen=True)
class Answer:
    written: str  # As the response has it, for answers that are words.
    value: str | None  # The number or expression in it.
    is_boxed: bool = False


def final_answer(response: str) -> Answer:
    """The last one that is marked, else the one that it says is its answer, else its last number or formula."""
    text = tidy(_THINKING_STARTS.split(_THINKING_ENDS.split(response)[-1])[0])
    marked, end = marked_answer(text)
    labels = list(_LABEL.finditer(text, end))
    if labels:
        before, line = text[: labels[-1].start()], text[labels[-1].end() :].partition("\n")[0]
        is_reasoning = _is_prose(line) or re.search(r"\d.*=", line)
        # A box is not undone by `Check the answer: 5 - 2`, or by the letter of its choice.
        opens_line = re.fullmatch(r"\W*(final |最终)?", before.rpartition("\n")[2], re.IGNORECASE)
        is_aside = marked and not (opens_line and re.search(r"\d", line))
        value = None if is_reasoning or is_aside else _value(line)
        if value:
            return Answer(line, value)
    return marked or _unmarked_answer(text)


def marked_answer(text: str) -> tuple[Answer | None, int]:
    """Return what is in the last box or `<answer>` tags, or follows the last `####`, and where that ends."""
    limit = len(text)  # No box closes beyond one that is left open.
    for marker in reversed(list(_MARKER.finditer(text))):
        line, tagged = marker.groups()
        if line is None and tagged is None:
            boxed = _braced(text, marker.end(), limit)
            if boxed is None:
                limit = marker.start()
            elif boxed.strip():
                return Answer(boxed.strip(), boxed.strip(), is_boxed=True), marker.end() + len(boxed)
            continue
        is_heading = line and re.match(r"(\d+\. )?[^\W\d]{2,}\W", line) and text[marker.end() :].strip()
        inner = (line or tagged or "").strip()
        if inner and not is_heading:
            return marked_answer(inner)[0] or Answer(inner, _value(inner)), marker.end()
    return None, 0


def tidy(text: str) -> str:
    """Return it without markup, with one spelling of minus, powers and thousands, and each formula on one line."""
    text = _MARKUP.sub("", text)
    text = re.sub("[\N{MINUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}]", "-", text)
    text = re.sub(r"(?<=\d)\*\*(?=\d)", "^", text).replace("**", "")
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!\s*|\\,)(?=\d{3})", ",", text)
    text = re.sub(r"<<[^<>=]*=[^<>]*>>", "", text)  # GSM8K's notes for a calculator.
    return _DISPLAY.sub(lambda display: " ".join(display[0].split()), text).strip()


def unwrapped(text: str) -> str:
    """Return it without a full stop, and without the delimiters of a formula that is all of it."""
    text = text.strip().removesuffix(".").removesuffix("。").strip()
    formula = _FORMULA.match(text)
    if formula and formula.end() == len(text):
        return _inside(formula).removesuffix(".")
    return text


def _unmarked_answer(text: str) -> Answer:
    sayings = list(_SAYING.finditer(text))
    said = _SENTENCE.match(text, sayings[-1].end()) if sayings else None
    if said and not re.search(r"\d", text[said.end(1) :]):
        return Answer(said[1], _value(said[1]) or _last_value(text))
    return Answer(text, _last_value(text))


def _value(statement: str) -> str | None:
    """`72 clips, in total` and `It is 72` both mean 72."""
    statement = unwrapped(statement.rstrip("!. ").strip("*"))
    if re.fullmatch(r"\(?[^\W\d]+\)?", statement):
        return None  # A word, or a choice's letter.
    if _HEDGE.search(statement):
        return statement
    numbers = list(_NUMBER_OR_FRACTION.finditer(statement))
    has_structure = _STRUCTURE.search(statement)
    if not _is_prose(statement):
        # A lone number may have a currency's sign, or brackets around it.
        has_operator = re.search(r"[-+*/<>!]", _NUMBER_OR_FRACTION.sub("", statement))
        return numbers[0][0] if len(numbers) == 1 and not (has_structure or has_operator) else statement
    if numbers and numbers[0].start() == 0 and "=" not in statement and not has_structure:
        return numbers[0][0]
    return _last_value(statement)


def _last_value(text: str) -> str | None:
    """Return the last number, with all of the expression that it is part of."""
    # `3 \sqrt 2` is one expression, and `5 cm^2` ends in no number of its own.
    text = re.sub(r"(?<=\d) (?=\\(?:sqrt|pi))|(?<=\\sqrt) |(?<=[ ckm]m|ft|in|yd)\^[23]\b", "", text)
    numbers = list(_NUMBER_OR_FRACTION.finditer(text))
    last = numbers[-1].end() if numbers else 0
    for formula in reversed(list(_FORMULA.finditer(text))):
        if formula.start() < last <= formula.end() or not numbers:
            return _value(_inside(formula)) if _is_prose(_inside(formula)) else _inside(formula)
    for word in _UNSPACED.finditer(text, text.rfind(" ", 0, last) + 1):
        if word.end() >= last > 0:
            expression = word[0].rpartition("=")[2]
            return expression.strip("$.,;:") if _STRUCTURE.search(expression) else numbers[-1][0]
    return numbers[-1][0] if numbers else None


def _is_prose(text: str) -> bool:
    return bool(_WORD.search(_COMMAND.sub(" ", text)))


def _inside(formula: re.Match[str]) -> str:
    return formula[formula.lastindex or 0].strip()


def _braced(text: str, start: int, limit: int) -> str | None:
    """Return what stands between a brace just before `start` and the one that closes it, if one does."""
    depth = 1
    for end in range(start, limit):
        depth += (text[end] == "{") - (text[end] == "}")
        if depth == 0:
            return text[start:end]
    return None
