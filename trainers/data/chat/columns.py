"""A row's columns beside its prompt and answer. One that changes what the row means is never passed over."""

import re
from collections.abc import Iterator
from typing import Any

from trainers.config.errors import ConfigError
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.messages import Messages, as_messages, is_gap, squeezed
from trainers.data.row import Row

# The columns whose text belongs in the prompt, by what the row's prompt is. Messages have been made from `question`
# or `input`, which may since have been reworded.
_BESIDE_ANY = ("system_prompt", "system")
_BESIDE_MESSAGES = (*_BESIDE_ANY, "instruction", "context", "history")
_BESIDE_TEXT = (*_BESIDE_MESSAGES, "input", "question")
_BESIDE_QUESTION = (*_BESIDE_TEXT, "passage", "choices", "options")

_MEDIA_COLUMNS = frozenset(["image", "images", "video", "videos", "audio", "audios"])
_MEDIA_FILE = re.compile(r"^(data:|https?://)|\.(jpe?g|png|gif|webp|bmp|tiff?|mp[34]|avi|mov|wav|flac|ogg)\b", re.I)


def check_media(row: Row) -> None:
    for name, value in row.columns.items():
        if name.strip().lower() not in _MEDIA_COLUMNS or value in ([], [None], {}):
            continue
        # Other text under such a name is no picture: an agent's task names its container's image.
        if isinstance(value, list | dict | bytes) or _MEDIA_FILE.search(str(value)):
            raise ConfigError(
                f"{row.origin} has `{name}`, and the model would get only the row's text. Remove such rows, or that "
                "column if the text does without it."
            )


def check_columns(
    chat: ChatFormatter, prompt: str | Messages, row: Row, key: str | None, has_reader: bool = False
) -> None:
    """Refuse a row with a known column that the model would not get, unless the user has chosen with data.prompt_key.

    `key` is the value of data.prompt_key that would give this prompt, if one would. `has_reader` says that the user's
    reward or environment gets the columns. As in TRL, those beside a whole prompt are then meant for it.
    """
    if chat.data.prompt_key:
        return
    if key == "question":
        names: tuple[str, ...] = _BESIDE_QUESTION
    elif has_reader:
        names = _BESIDE_ANY
    else:
        names = _BESIDE_TEXT if isinstance(prompt, str) else _BESIDE_MESSAGES
    for name in names:
        value = row.columns.get(name)
        if is_gap(value) or value == "[]" or name in (key, chat.data.answer_key):
            continue
        if name == "question" and value is row.columns.get("problem"):  # Prompts are often rewritten from it.
            continue
        said = squeezed(" ".join(_texts(chat.with_system(as_messages(prompt, "user"), row))))
        if squeezed(str(value)) not in said and not all(squeezed(text) in said for text in _texts(value)):
            fix = f"set data.prompt_key={key} to train without it" if key else "rename the column"
            raise ConfigError(
                f"{row.origin} has `{name}`, which is not in `{key or 'messages'}`, so the model would not see it. "
                f"Put it there, or {fix}."
            )


def check_answer(answer: str | Messages, answer_key: str, row: Row) -> None:
    """Refuse to imitate an answer that the row marks as bad, or may."""
    columns = {name.strip().lower(): value for name, value in row.columns.items() if name != answer_key}
    for name in ("label", "kto_tag"):
        mark = str(columns.get(name)).lower()
        # Beside anything but TRL's `completion`, a label of 0 is the number of a class.
        if mark == "false" or (mark in ("0", "0.0") and (name == "kto_tag" or answer_key == "completion")):
            raise ConfigError(
                f"{row.origin} has `{name}`: {mark}, which marks its answer as bad, and SFT would imitate it. Remove "
                "such rows, or rename the column if it means something else."
            )
    is_pair = columns.get("chosen") and columns.get("rejected")
    if answer_key == "rejected" or (is_pair and _last_words(answer) != _last_words(columns["chosen"])):
        raise preference_error(row)


def preference_error(row: Row) -> ConfigError:
    return ConfigError(
        f"{row.origin} has `chosen` and `rejected`, and SFT imitates one answer. Set data.answer_key=chosen, or keep "
        "only the chosen answer, in `messages`."
    )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif not is_gap(value):
        yield str(value)


def _last_words(answer: Any) -> str:
    last = answer[-1] if isinstance(answer, list) else answer
    if isinstance(last, dict):
        last = last.get("content", last.get("value"))
    return squeezed("".join(_texts(last)))
