"""Serves one episode's requests for chat completions from the model, and records their ids."""

import asyncio
import collections
import logging
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema import RolloutConfig
from trainers.data.chat.formatter import read_tools
from trainers.data.chat.messages import Messages, is_chat, read_messages
from trainers.data.chat.tool_calls import function_of
from trainers.data.row import Row
from trainers.rollout.agents.conversation import Exchange, find_parent
from trainers.rollout.agents.endpoint import Body, Refusal
from trainers.rollout.agents.framing import Framing
from trainers.rollout.agents.parsing import ParsedTurn, TurnParser
from trainers.rollout.agents.player import Play
from trainers.rollout.agents.prompting import PromptMaker
from trainers.rollout.base import Response
from trainers.rollout.episode import Trajectory
from trainers.rollout.stop_strings import StopStrings

log = logging.getLogger(__name__)

OUT_OF_TURNS = "max_turns_exceeded"
OUT_OF_TOKENS = "max_new_tokens_exceeded"

# The loss is right only for tokens that were drawn as the config says. These values of a request change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "seed": (),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "parallel_tool_calls": (True,),
}


@dataclass(frozen=True)
class Service:
    """What the episodes of a run share."""

    config: RolloutConfig
    framing: Framing
    prompts: PromptMaker
    parser_for: Callable[[bool], TurnParser]  # It is told whether a request has tools, and may raise ConfigError.


class Completions:
    """The model, as one agent sees it."""

    def __init__(self, service: Service, play: Play) -> None:
        self._service = service
        self._play = play
        self._requests = 0
        self._repeats: collections.Counter[int] = collections.Counter()  # By the checksums of the contexts.
        self.exchanges: list[Exchange] = []
        self.last_refusal: Refusal | None = None

    async def complete(self, body: Body) -> list[Exchange]:
        """Return an exchange for each of the choices that the request asks for."""
        self.last_refusal = None
        try:
            self._warn_of_settings(body)
            choices = min(_count(body, "n") or 1, self._service.config.max_turns + 1)
            return await asyncio.gather(*(self._exchange(body) for _ in range(choices)))
        except ConfigError as error:
            self.last_refusal = Refusal(str(error))
        except Refusal as refusal:
            self.last_refusal = refusal
        raise self.last_refusal

    async def _exchange(self, body: Body) -> Exchange:
        config = self._service.config
        if not is_chat(body.get("messages")):
            raise Refusal("`messages` must be a list of messages, each with a role.")
        messages = read_messages(body["messages"], "The request")
        columns = {name: self._play.prompt.row.columns.get(name) for name in ("system", "chat_template_kwargs")}
        columns |= {name: body[name] for name in ("tools", "chat_template_kwargs") if body.get(name)}
        row = Row(columns, "The request")
        tools = read_tools(row)
        parser = self._service.parser_for(bool(tools))
        stops = [*_stop_strings(body), *config.stop]
        wanted_tokens = _count(body, "max_completion_tokens") or _count(body, "max_tokens")

        parent = find_parent(self.exchanges, messages, tools)
        before = self._context(parent, messages, row)
        room = config.max_new_tokens - len(before.response.ids)
        if room <= 0:
            raise Refusal(f"The episode has used up rollout.max_new_tokens={config.max_new_tokens}.", OUT_OF_TOKENS)
        self._requests += 1
        number = self._requests
        if number > config.max_turns:
            raise Refusal(f"The episode has used up rollout.max_turns={config.max_turns}.", OUT_OF_TURNS)

        drawn, has_met_stop = await self._draw(before, min(room, wanted_tokens or room), stops, parser)
        callable_tools = [] if body.get("tool_choice") == "none" else tools
        message, calls = parser.parse(before.ids, drawn.ids.tolist(), callable_tools)
        if has_met_stop:
            message, calls = _without_stop(ParsedTurn(message, calls), stops)
        exchange = Exchange(
            number=number,
            answered_after=self._requests,
            parent=parent,
            messages=[*messages, message],
            tools=tools,
            trajectory=before.with_drawn(drawn).ended(truncated=drawn.truncated and len(drawn.ids) == room),
            drawn=len(drawn.ids),
            is_cut=drawn.truncated,
            calls=calls,
        )
        self.exchanges.append(exchange)
        return exchange

    def _context(self, parent: Exchange | None, messages: Messages, row: Row) -> Trajectory:
        if parent is None:
            return Trajectory(self._service.prompts.encode(messages, row))
        answer = parent.messages[-1]
        names = [function_of(call)["name"] for call in answer.get("tool_calls", ())]
        last_id = int(parent.trajectory.response.ids[-1])
        added = self._service.framing.after_turn(last_id, names, messages[len(parent.messages) :], row)
        return parent.trajectory.with_added(added)

    async def _draw(
        self, before: Trajectory, max_tokens: int, stops: list[str], parser: TurnParser
    ) -> tuple[Response, bool]:
        """Return the model's turn, and whether it ends with the token that completes a stop string."""
        # The context chooses the random numbers, and not the order in which an agent's requests arrive.
        checksum = zlib.crc32(before.ids.tobytes())
        self._repeats[checksum] += 1
        stream = (checksum, self._repeats[checksum])

        stop_strings = StopStrings(stops, parser.transcript.turn)
        return await stop_strings.draw(self._play.policy, Trajectory(before.ids), max_tokens, 0, stream)

    def _warn_of_settings(self, body: Body) -> None:
        config = self._service.config
        neutral = _NEUTRAL | {name: (getattr(config, name),) for name in ("temperature", "top_p", "top_k")}
        for name, values in neutral.items():
            if body.get(name) is not None and body[name] not in values:
                log.warning(f"The agent's `{name}` has no effect: the model is sampled as the rollout block says.")


def _without_stop(parsed: ParsedTurn, stops: list[str]) -> ParsedTurn:
    content = parsed.message["content"]
    for stop in stops:
        content = content.partition(stop)[0]
    return ParsedTurn(parsed.message | {"content": content}, parsed.calls)


def _count(body: Body, name: str) -> int | None:
    value = body.get(name)
    if value is not None and not (isinstance(value, int) and value > 0):
        raise Refusal(f"`{name}` must be a whole number above 0.")
    return value


def _stop_strings(body: Body) -> list[str]:
    stop = body.get("stop") or []
    stops = [stop] if isinstance(stop, str) else stop
    if not (isinstance(stops, list) and all(isinstance(one, str) and one for one in stops)):
        raise Refusal("`stop` must be some text, or a list of texts.")
    return stops
