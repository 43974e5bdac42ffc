"""The requests of one agent's episode, and the sequences of ids that they come to.

A request whose messages extend an earlier exchange goes on from that exchange's ids. Any other is rendered anew. So the
exchanges form trees, and each leaf is a sequence to train on.
"""

import json
from dataclasses import dataclass
from typing import Any

from trainers.data.chat.messages import Message, Messages
from trainers.data.chat.tool_calls import function_of
from trainers.data.row import parse_if_json
from trainers.rollout.agents.parsing import Call
from trainers.rollout.base import Response
from trainers.rollout.episode import Trajectory

Gist = tuple[str, str, str]  # A message's role, its text, and its calls as JSON.


@dataclass(eq=False)
class Exchange:
    """A request and the model's answer to it."""

    number: int  # Requests are numbered as they arrive.
    answered_after: int  # The number of the latest request that had arrived when it was answered.
    parent: "Exchange | None"
    messages: Messages  # The request's, and then the answer.
    tools: list[Any]
    trajectory: Trajectory  # From the root's prompt to the end of the answer.
    drawn: int  # The tokens of the answer.
    is_cut: bool  # A limit of tokens has ended the answer.
    calls: list[Call]  # The answer's, with those that cannot be read.
    is_delivered: bool = False  # The agent has been sent the answer. Only then is it trained on.

    def __post_init__(self) -> None:
        self._gists = [_gist(message) for message in self.messages]

    def matches(self, gists: list[Gist], tools: list[Any]) -> bool:
        """Return whether a request with these tools has sent back this exchange's messages."""
        return self._gists == gists and self.tools == tools

    def lineage(self) -> list["Exchange"]:
        """Return it and its ancestors."""
        exchanges = [self]
        while exchanges[-1].parent:
            exchanges.append(exchanges[-1].parent)
        return exchanges


def find_parent(exchanges: list[Exchange], messages: Messages, tools: list[Any]) -> Exchange | None:
    """Return the exchange that the messages go on from, if they add to one something other than the model's words."""
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not turns or turns[-1] == len(messages) - 1:
        return None
    history = [_gist(message) for message in messages[: turns[-1] + 1]]
    matches = [exchange for exchange in exchanges if exchange.matches(history, tools)]
    return max(matches, key=lambda exchange: exchange.number, default=None)


def first_and_last(exchanges: list[Exchange]) -> tuple[Exchange, Exchange]:
    """Return the episode's ends. Requests that were in flight together arrive in any order, so their ids decide."""
    first_answer = min(exchange.answered_after for exchange in exchanges)
    last_request = max(exchange.number for exchange in exchanges)
    first = [exchange for exchange in exchanges if exchange.number <= first_answer]
    last = [exchange for exchange in exchanges if exchange.answered_after >= last_request]
    return min(first, key=_ids), max(last, key=_ids)


def trajectories_of(exchanges: list[Exchange], latest: Exchange) -> list[Trajectory]:
    """Return a sequence for each leaf, with the latest last. Each answer carries loss in just one of them."""
    parents = {exchange.parent for exchange in exchanges}
    others = [exchange for exchange in exchanges if exchange not in parents and exchange is not latest]
    others.sort(key=_ids)

    trained = set(latest.lineage())
    trajectories = []
    for leaf in others:
        is_own = leaf.trajectory.is_own.copy()
        for exchange in trained.intersection(leaf.lineage()):
            is_own[: len(exchange.trajectory.response.ids)] = False
        trained.update(leaf.lineage())
        response = leaf.trajectory.response
        masked = Response(response.ids, response.log_probs, response.truncated, is_own)
        trajectories.append(Trajectory(leaf.trajectory.prompt_ids, masked))
    return [*trajectories, latest.trajectory]


def _ids(exchange: Exchange) -> list[int]:
    return exchange.trajectory.ids.tolist()


def _gist(message: Message) -> Gist:
    """Return what must be the same in a message that an agent sends back. Libraries drop and add all else."""
    functions = [function_of(call) for call in message.get("tool_calls", ())]
    calls = [(function["name"], parse_if_json(function.get("arguments"), "a call") or {}) for function in functions]
    return message["role"], message["content"].strip(), json.dumps(calls, sort_keys=True)
