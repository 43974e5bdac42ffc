"""Prompts that an environment or an agent makes while the run goes on."""

import functools
import json

import numpy as np

from trainers.config.errors import ConfigError
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.messages import Messages
from trainers.data.chat.rendering import render_prompt
from trainers.data.images.image import Images
from trainers.data.row import Row

_TEMPLATE_COLUMNS = ("tools", "system", "chat_template_kwargs")


class PromptMaker:
    """Renders and checks them as it would a row's."""

    def __init__(self, chat: ChatFormatter, max_length: int) -> None:
        self._chat = chat
        self._max_length = max_length
        self._cached = functools.lru_cache(maxsize=64)(self._encode)  # A group's episodes often begin alike.

    def encode(self, messages: Messages, row: Row) -> np.ndarray:
        """Return the prompt's ids. Raise ConfigError if the template fails on it, or if it is too long."""
        columns = {name: row.columns.get(name) for name in _TEMPLATE_COLUMNS}
        return self._cached(json.dumps([messages, columns, row.origin]), row.images)

    def _encode(self, arguments: str, images: Images) -> np.ndarray:
        messages, columns, origin = json.loads(arguments)
        text = render_prompt(self._chat, messages, Row(columns, origin, images=images))
        ids, _ = self._chat.tokens.encode(text, origin, limit=self._max_length)
        if len(ids) > self._max_length:
            raise ConfigError(
                f"The prompt exceeds the maximum context length of {self._max_length} tokens. Raise data.max_length."
            )
        return np.array(ids, dtype=np.int32)
