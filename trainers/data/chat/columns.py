"""A row's prompt, and the columns beside it. One that changes what the row means is never passed over."""

from collections.abc import Iterable, Iterator
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.messages import Messages, as_messages, is_chat, read_messages, without_whitespace
from trainers.data.images import cells
from trainers.data.row import Row, is_missing

PROMPT_COLUMNS = ("prompt", "question")
LABEL_COLUMNS = ("label", "kto_tag")  # of TRL, and of LLaMA-Factory

# The columns whose text belongs in the prompt, by what the row's prompt is. Messages have been made from `question`
# or `input`, which may since have been reworded.
_BESIDE_ANY = ("system_prompt", "system")
_BESIDE_MESSAGES = (*_BESIDE_ANY, "instruction", "context", "history")
_BESIDE_TEXT = (*_BESIDE_MESSAGES, "input", "question")
_BESIDE_QUESTION = (*_BESIDE_TEXT, "passage", "choices", "options")

_MEDIA_COLUMNS = frozenset(["image", "images", "video", "videos", "audio", "audios"])


def read_prompt(row: Row, prompt_key: str | None) -> str | Messages:
    """Return the text or the messages in the column that data.prompt_key names, or else in a usual one."""
    candidates = (prompt_key,) if prompt_key else PROMPT_COLUMNS
    column = row.find(candidates)
    if column is None:
        raise ConfigError(
            f"{row.origin} has no {quote_columns(candidates)}; its columns are "
            f"{list(row.columns)}. Add it, or name the prompt's column with data.prompt_key."
        )
    content = row.columns[column]
    if isinstance(content, str) and content.strip():
        return content
    if is_chat(content):
        return read_messages(content, row.origin)
    raise ConfigError(f"{row.origin}: `{column}` must be some text, or messages: {{role, content}}, each with text.")


def answer_columns(data: DataConfig) -> list[str]:
    """Return the columns in which a row's answer is looked for, in order."""
    return ["completion", "answer"] if data.answer_key == "answer" else [data.answer_key]


def check_media(row: Row) -> None:
    """Refuse a row with a column of video or audio, or of images that have not been read."""
    for name, value in row.columns.items():
        if name.strip().lower() not in _MEDIA_COLUMNS or value in ([], [None], {}):
            continue
        if row.images and name.strip().lower() in cells.COLUMNS:
            continue
        # Other text under such a name is no picture: an agent's task names its container's image.
        if isinstance(value, list | dict | bytes) or cells.MEDIA_FILE.search(str(value)):
            raise ConfigError(
                f"{row.origin} has `{name}`, and the model would get only the row's text. Remove such rows, or that "
                "column if the text does without it. docs/images.md lists the models that read images."
            )


def check_columns(
    chat: ChatFormatter, prompt: str | Messages, row: Row, prompt_column: str | None, has_reader: bool = False
) -> None:
    """Refuse a row with a known column that the model would not get, unless the user has chosen with data.prompt_key.

    `prompt_column` is the value of data.prompt_key that would give this prompt, if one would. `has_reader` says that
    the user's reward or environment gets the columns. As in TRL, those beside a whole prompt are then meant for it.
    """
    if chat.data.prompt_key:
        return
    for name in _columns_to_show(prompt, prompt_column, has_reader):
        value = row.columns.get(name)
        if is_missing(value) or value == "[]" or name in (prompt_column, chat.data.answer_key):
            continue
        if name == "question" and value is row.columns.get("problem"):  # Prompts are often rewritten from it.
            continue
        if occurs_in(value, chat.with_system_prompt(as_messages(prompt, "user"), row)):
            continue
        fix = f"set data.prompt_key={prompt_column} to train without it" if prompt_column else "rename the column"
        raise ConfigError(
            f"{row.origin} has `{name}`, which is not in `{prompt_column or 'messages'}`, so the model would not see "
            f"it. Put it there, or {fix}."
        )


def check_answer(answer: str | Messages, answer_column: str, row: Row) -> None:
    """Refuse to train on an answer that the row labels as bad, or may."""
    columns = {name.strip().lower(): value for name, value in row.columns.items() if name != answer_column}
    for name in LABEL_COLUMNS:
        label = str(columns.get(name)).lower()
        # Beside anything but TRL's `completion`, a label of 0 is the number of a class.
        zero_means_bad = name == "kto_tag" or answer_column == "completion"
        if label == "false" or (zero_means_bad and label in ("0", "0.0")):
            raise ConfigError(
                f"{row.origin} has `{name}`: {label}, which marks its answer as bad, and SFT would imitate it. Remove "
                "such rows, use algo=kto, or rename the column if it means something else."
            )
    if answer_column == "rejected":
        raise preference_error(row)
    if columns.get("chosen") and columns.get("rejected") and _last_reply(answer) != _last_reply(columns["chosen"]):
        raise preference_error(row)


def preference_error(row: Row) -> ConfigError:
    return ConfigError(
        f"{row.origin} has `chosen` and `rejected`, and SFT imitates one answer. Set data.answer_key=chosen, or train "
        "on both with algo=dpo."
    )


def quote_columns(names: Iterable[str]) -> str:
    """Return names as an error message lists them: `prompt` or `question`."""
    return " or ".join(f"`{name}`" for name in names)


def _columns_to_show(prompt: str | Messages, prompt_column: str | None, has_reader: bool) -> tuple[str, ...]:
    if prompt_column == "question":
        return _BESIDE_QUESTION
    if prompt_column == "chosen":  # A pair's sides have the prompt, and a column of its own may repeat it.
        return (*_BESIDE_MESSAGES, "prompt")
    if has_reader:
        return _BESIDE_ANY
    return _BESIDE_TEXT if isinstance(prompt, str) else _BESIDE_MESSAGES


def occurs_in(value: Any, messages: Messages) -> bool:
    """Return whether the messages hold a cell's text, whole or item by item."""
    conversation = without_whitespace("".join(_texts(messages)))
    if without_whitespace(str(value)) in conversation:
        return True
    return all(without_whitespace(text) in conversation for text in _texts(value))


def _texts(value: Any) -> Iterator[str]:
    """Yield each leaf of nested lists and dicts as text."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif not is_missing(value):
        yield str(value)


def _last_reply(answer: Any) -> str:
    """Return the text of an answer, or of its last message, in a form for comparing."""
    last = answer[-1] if isinstance(answer, list) else answer
    if isinstance(last, dict):
        last = last.get("content", last.get("value"))
    return without_whitespace("".join(_texts(last)))
