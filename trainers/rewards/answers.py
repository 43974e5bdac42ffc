"""Finding the final answer in a response."""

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
_HEADING = re.compile(r"(\d+\. )?[^\W\d]{2,}\W")
_SENTENCE = re.compile(r"(.+?)(?:\.\s|。|$)", re.MULTILINE)
_THINKING_ENDS = re.compile(r"</think>|\[/THINK\]")
_THINKING_STARTS = re.compile(r"<think>|\[THINK\]")


@dataclass(frozen=True)
class Answer:
    """An answer that a text gives."""

    written: str  # As the response has it, for answers that are words.
    value: str | None  # The number or expression in it.
    is_boxed: bool = False


def final_answer(response: str) -> Answer:
    """Return the last marked answer, else what the response says is its answer, else its last number or formula."""
    text = tidy(_without_thinking(response))
    marked, end = marked_answer(text)
    labelled = _labelled_answer(text, start=end, follows_marked=marked is not None)
    return labelled or marked or _unmarked_answer(text)


def marked_answer(text: str) -> tuple[Answer | None, int]:
    """Return what is in the last box or `<answer>` tags, or follows the last `####`, and where that ends."""
    limit = len(text)  # No box closes beyond one that is left open.
    for marker in reversed(list(_MARKER.finditer(text))):
        line, tagged = marker.groups()
        is_box = line is None and tagged is None
        if is_box:
            boxed = _braced(text, marker.end(), limit)
            if boxed is None:
                limit = marker.start()
            elif boxed.strip():
                return Answer(boxed.strip(), boxed.strip(), is_boxed=True), marker.end() + len(boxed)
            continue
        if line and _HEADING.match(line) and text[marker.end() :].strip():
            continue  # These are Markdown's `####`.
        inner = (line or tagged or "").strip()
        if inner:
            nested, _ = marked_answer(inner)
            return nested or Answer(inner, _value(inner)), marker.end()
    return None, 0


def tidy(text: str) -> str:
    """Return the text without markup, with one spelling of minus, powers and thousands, and each formula on a line."""
    text = _MARKUP.sub("", text)
    text = re.sub("[\N{MINUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}]", "-", text)
    text = re.sub(r"(?<=\d)\*\*(?=\d)", "^", text).replace("**", "")
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!\s*|\\,)(?=\d{3})", ",", text)
    text = re.sub(r"<<[^<>=]*=[^<>]*>>", "", text)  # GSM8K's notes for a calculator.
    return _DISPLAY.sub(lambda display: " ".join(display[0].split()), text).strip()


def unwrapped(text: str) -> str:
    """Return the text without a full stop, and without the delimiters of a formula that is all of it."""
    text = text.strip().removesuffix(".").removesuffix("。").strip()
    formula = _FORMULA.match(text)
    if formula and formula.end() == len(text):
        return _inside(formula).removesuffix(".")
    return text


def _without_thinking(response: str) -> str:
    """Return what follows the last thinking that is closed, up to any that is left open."""
    after_thinking = _THINKING_ENDS.split(response)[-1]
    return _THINKING_STARTS.split(after_thinking)[0]


def _labelled_answer(text: str, start: int, follows_marked: bool) -> Answer | None:
    """Return the rest of the line after the last `Answer:` beyond `start`, if that states a value."""
    labels = list(_LABEL.finditer(text, start))
    if not labels:
        return None
    label = labels[-1]
    line = text[label.end() :].partition("\n")[0]
    is_reasoning = _is_prose(line) or re.search(r"\d.*=", line)
    if is_reasoning:
        return None
    if follows_marked:
        # A box is not undone by `Check the answer: 5 - 2`, or by the letter of its choice.
        before_label = text[: label.start()].rpartition("\n")[2]
        opens_line = re.fullmatch(r"\W*(final |最终)?", before_label, re.IGNORECASE)
        if not (opens_line and re.search(r"\d", line)):
            return None
    value = _value(line)
    return Answer(line, value) if value else None


def _unmarked_answer(text: str) -> Answer:
    """Return the sentence after a closing `the answer is`, or else the whole text with its last value."""
    sayings = list(_SAYING.finditer(text))
    sentence = _SENTENCE.match(text, sayings[-1].end()) if sayings else None
    if sentence and not re.search(r"\d", text[sentence.end(1) :]):
        return Answer(sentence[1], _value(sentence[1]) or _last_value(text))
    return Answer(text, _last_value(text))


def _value(statement: str) -> str | None:
    """Return the number or expression that is stated: `72 clips, in total` and `It is 72` both mean 72."""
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
        is_lone_number = len(numbers) == 1 and not has_structure and not has_operator
        return numbers[0][0] if is_lone_number else statement
    opens_with_number = numbers and numbers[0].start() == 0
    if opens_with_number and "=" not in statement and not has_structure:
        return numbers[0][0]
    return _last_value(statement)


def _last_value(text: str) -> str | None:
    """Return the last number with all of the expression that it is part of, or else the last formula."""
    # `3 \sqrt 2` is one expression, and `5 cm^2` ends in no number of its own.
    text = re.sub(r"(?<=\d) (?=\\(?:sqrt|pi))|(?<=\\sqrt) |(?<=[ ckm]m|ft|in|yd)\^[23]\b", "", text)
    numbers = list(_NUMBER_OR_FRACTION.finditer(text))
    formulas = list(_FORMULA.finditer(text))
    if not numbers:
        return _formula_value(formulas[-1]) if formulas else None

    number = numbers[-1]
    for formula in formulas:
        if formula.start() < number.end() <= formula.end():
            return _formula_value(formula)
    word_start = text.rfind(" ", 0, number.end()) + 1
    for word in _UNSPACED.finditer(text, word_start):
        if word.end() >= number.end():
            expression = word[0].rpartition("=")[2]
            return expression.strip("$.,;:") if _STRUCTURE.search(expression) else number[0]
    return number[0]


def _formula_value(formula: re.Match[str]) -> str | None:
    inside = _inside(formula)
    return _value(inside) if _is_prose(inside) else inside


def _is_prose(text: str) -> bool:
    return bool(_WORD.search(_COMMAND.sub(" ", text)))


def _inside(formula: re.Match[str]) -> str:
    """Return a formula without its delimiters."""
    return formula[formula.lastindex or 0].strip()


def _braced(text: str, start: int, limit: int) -> str | None:
    """Return what stands between a brace just before `start` and the one that closes it, if one does."""
    depth = 1
    for end in range(start, limit):
        if text[end] == "{":
            depth += 1
        elif text[end] == "}":
            depth -= 1
        if depth == 0:
            return text[start:end]
    return None
