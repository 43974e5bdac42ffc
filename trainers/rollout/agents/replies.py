"""rollout.environment as a function: it answers each of the model's turns, in the user's role."""

from collections.abc import Sequence
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema import RolloutConfig
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.row import Row
from trainers.rollout.agents.player import Play, Player
from trainers.rollout.transcript import Transcript, own_turns
from trainers.user_code.host import Host

# Characters of private use, which no template treats specially.
_TURN_PLACEHOLDER = "\ue000"
_REPLY_PLACEHOLDER = "\ue001"


class ReplyPlayer(Player):
    """The model has called nothing, so a failure is no message for it. Its episode is dropped."""

    def __init__(self, config: RolloutConfig, host: Host, chat: ChatFormatter, transcript: Transcript) -> None:
        super().__init__(config, transcript, host)
        self._tokenizer = chat.tokenizer
        self._transcript = transcript
        prefix, suffix = _text_around_reply(chat)
        self._prefix_ids = self._encode(prefix)
        self._suffix_ids = self._encode(suffix)

    async def answer(self, play: Play) -> Sequence[int]:
        episode = play.episode
        texts = self._note_turn(play)
        if episode.turns >= self.config.max_turns:
            return []
        outcome = await self.ask(play, "reply", texts, play.prompt.row.columns)
        episode.calls += 1
        episode.failure = outcome.failure
        if outcome.value is None:
            return []

        # A retrieved page must not be able to close its turn, or open another.
        ids = self._encode(outcome.value, split_special_tokens=True)[: self.config.max_reply_tokens]
        episode.messages.append({"role": "user", "content": self._tokenizer.decode(ids)})
        prefix_ids = self._prefix_ids
        if prefix_ids[:1] == [episode.last.response.ids[-1]]:  # The model has closed its turn as the template would.
            prefix_ids = prefix_ids[1:]
        return prefix_ids + ids + self._suffix_ids

    def note_cut_turn(self, play: Play) -> None:
        self._note_turn(play)

    def _note_turn(self, play: Play) -> list[str]:
        """Add the latest turn to the messages, and return the texts of all."""
        texts = [self._transcript.turn(turn) for turn in own_turns(play.episode.last.response)]
        play.episode.messages.append({"role": "assistant", "content": texts[-1]})
        play.episode.turns += 1
        return texts

    def _encode(self, text: str, **options: Any) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"]


def _text_around_reply(chat: ChatFormatter) -> tuple[str, str]:
    """Return what the template writes between the model's words and a reply, and from there to its next turn."""
    messages = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": _TURN_PLACEHOLDER},
        {"role": "user", "content": _REPLY_PLACEHOLDER},
    ]
    text = chat.render(messages, Row({}, "a conversation of three turns"), add_generation_prompt=True)
    _, _, after_turn = text.partition(_TURN_PLACEHOLDER)
    prefix, placeholder, suffix = after_turn.partition(_REPLY_PLACEHOLDER)
    if not placeholder:
        raise ConfigError("The chat template does not show a second turn of the user's. Check data.chat_template.")
    return prefix, suffix
