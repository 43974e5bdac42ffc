"""Rows of preferences as tokens. Each response is rendered and masked as SFT would do it."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trainers.config.errors import ConfigError
from trainers.data.chat.columns import check_columns, check_media
from trainers.data.chat.formatter import read_tools
from trainers.data.chat.messages import as_messages
from trainers.data.chat.preferences import (
    Content,
    Preference,
    has_empty_response,
    is_labelled,
    read_labelled,
    read_pair,
)
from trainers.data.images.image import Images
from trainers.data.images.reader import stored_images
from trainers.data.row import Row
from trainers.data.sample import Sample
from trainers.data.tokenized.sft import RenderedExample, SftEncoder, SftExample
from trainers.data.tree import common_prefix_length


class Flaw(enum.IntEnum):
    """Why a row can teach nothing. The cache stores these numbers."""

    NONE = 0
    EMPTY = 1
    EQUAL = 2
    CUT_TO_NOTHING = 3


class Side(NamedTuple):
    """One response behind its prompt."""

    ids: np.ndarray  # [tokens]
    is_target: np.ndarray  # [tokens]
    is_good: bool
    images: Images = ()

    def sample(self) -> Sample:
        return Sample.of(self.ids, self.is_target, self.images)


@dataclass(frozen=True)
class PreferenceExample:
    """A tokenized row: the two sides of a pair, with the chosen one first, or a single one."""

    sides: list[Side]
    margin: float
    flaw: Flaw
    is_cut: bool


class RenderedPreference(NamedTuple):
    preference: Preference
    sides: list[RenderedExample]  # There are none if a response is empty.


@dataclass(frozen=True)
class PreferenceEncoder:
    """The `RowEncoder` of preferences. A record has the tokens of its sides end to end."""

    sft: SftEncoder
    takes_labels: bool = False  # A row may be one response with a label.
    scores_whole: bool = False  # A reward model reads whole texts, so a pair needs no common prompt.

    @property
    def fields(self) -> dict[str, pa.DataType]:
        return {
            "is_target": pa.list_(pa.bool_()),
            "side_lengths": pa.list_(pa.int32()),
            "is_good": pa.bool_(),  # of the first side
            "margin": pa.float64(),
            "flaw": pa.int8(),
            "is_cut": pa.bool_(),
            "is_chat": pa.bool_(),
            "has_calls": pa.bool_(),
            "ends_with_pad": pa.bool_(),
            # These count tokens.
            "sides": pa.int8(),
            "longest_side": pa.int32(),
            "longest_prompt": pa.int32(),
            "longest_response": pa.int32(),
            "packed": pa.int32(),  # Those that both sides share count once.
            "targets": pa.int32(),
        }

    def key(self) -> Any:
        pad_id = self.sft.turns.chat.tokenizer.pad_token_id
        return ["preferences", self.takes_labels, self.scores_whole, pad_id, self.sft.key()]

    def render(self, row: Row) -> RenderedPreference:
        check_media(row)
        read = read_labelled if self.takes_labels and is_labelled(row) else read_pair
        preference = read(row, self.sft.data)
        if self.scores_whole and not np.isfinite(preference.margin):
            raise ConfigError(f"{row.origin}: `margin` must be a number. Correct it, or rename the column.")
        if has_empty_response(preference):
            return RenderedPreference(preference, [])
        first, *_ = preference.responses
        check_columns(self.sft.turns.chat, preference.prompt or first, row, preference.prompt_column)
        sides = [self._render_side(preference.prompt, response, row) for response in preference.responses]
        return RenderedPreference(preference, sides)

    def encode(self, row: Row, rendered: RenderedPreference | None = None) -> dict[str, Any]:
        preference, rendered_sides = rendered or self.render(row)
        sides = [self.sft(row, side) for side in rendered_sides]
        shared = common_prefix_length(sides[0].ids, sides[1].ids) if len(sides) == 2 else 0
        if sides and not preference.prompt and not self.scores_whole:
            _mask_common_start(sides, shared, row)

        prompt_lengths = [int(side.is_target.argmax()) for side in sides]
        lengths = [len(side.ids) for side in sides]
        pad_id = self.sft.turns.chat.tokenizer.pad_token_id
        return {
            "ids": np.concatenate([np.zeros(0, np.int32), *(side.ids for side in sides)]),
            "is_target": np.concatenate([np.zeros(0, bool), *(side.is_target for side in sides)]),
            "side_lengths": lengths,
            "is_good": preference.is_good,
            "margin": preference.margin,
            "flaw": _find_flaw(sides),
            "is_cut": any(side.is_cut for side in sides),
            "is_chat": any(side.is_chat for side in sides),
            "has_calls": any(side.has_calls for side in sides),
            "ends_with_pad": any(side.ids[-1] == pad_id for side in sides),
            "sides": len(preference.responses),
            "longest_side": max(lengths, default=0),
            "longest_prompt": max(prompt_lengths, default=0),
            "longest_response": max(np.subtract(lengths, prompt_lengths), default=0),
            "packed": sum(lengths) - shared,
            "targets": sum(np.count_nonzero(side.is_target) for side in sides),
        }

    def decode(self, record: Mapping[str, Any]) -> PreferenceExample:
        sides: list[Side] = []
        images = stored_images(record)
        start = 0
        for length in record["side_lengths"]:
            tokens = slice(start, start + length)
            is_good = record["is_good"] and not sides
            sides.append(Side(record["ids"][tokens], record["is_target"][tokens], is_good, images))
            start = tokens.stop
        return PreferenceExample(sides, record["margin"], Flaw(record["flaw"]), record["is_cut"])

    def _render_side(self, prompt: Content, response: Content, row: Row) -> RenderedExample:
        if isinstance(response, str) and not prompt:
            return self._render_transcript(response, row)
        begins_as_reply = as_messages(response, "assistant")[0]["role"] == "assistant"
        if not prompt and begins_as_reply:
            raise _no_prompt_error(row)
        if not (begins_as_reply or self.scores_whole):
            raise ConfigError(
                f"{row.origin}: `chosen` and `rejected` differ before the assistant's turn, so they answer different "
                "prompts. Correct the row."
            )
        return self.sft.render_pair(prompt or [], response, row, is_completion=True)

    def _render_transcript(self, text: str, row: Row) -> RenderedExample:
        """Return a text that has its prompt in it, as Anthropic's HH writes them. No template is applied."""
        chat = self.sft.turns.chat
        if chat.system_prompt_for(row) or read_tools(row):
            raise ConfigError(
                f"{row.origin} has whole texts, to which no system prompt or tool can be added. Leave those out, or "
                "give the prompt a column of its own."
            )
        if chat.template and chat.template_for({}).is_rendered(text):
            return RenderedExample(text, loss_spans=[(0, len(text.rstrip()))], is_chat=True)
        return self.sft.render_plain(prompt="", completion=text)


def _mask_common_start(sides: list[SftExample], shared: int, row: Row) -> None:
    """Take the loss off the tokens that both sides begin with, which are their prompt."""
    if shared == 0:
        raise _no_prompt_error(row)
    for side in sides:
        side.is_target[:shared] = False


def _find_flaw(sides: list[SftExample]) -> Flaw:
    if not sides:
        return Flaw.EMPTY
    are_equal = len(sides) == 2 and np.array_equal(sides[0].ids, sides[1].ids)
    if not are_equal and all(side.is_target.any() for side in sides):
        return Flaw.NONE
    if any(side.is_cut for side in sides):
        return Flaw.CUT_TO_NOTHING
    return Flaw.EQUAL if are_equal else Flaw.EMPTY


def _no_prompt_error(row: Row) -> ConfigError:
    return ConfigError(
        f"{row.origin} has no `prompt`, and `chosen` and `rejected` do not begin with one; its columns are "
        f"{list(row.columns)}. Name its column with data.prompt_key."
    )
