"""Tools, environments, agents and rewards, as users write them for TRL and for OpenAI's client."""

import asyncio
import json
import os
import random
import socket
import time


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Two.
    """
    return a + b


async def other() -> str:
    """Fail."""
    await asyncio.sleep(random.random() / 100)
    raise KeyError(f"no page {random.randrange(100)}")


def results(completions, **_):
    """Count the results that are right, and the model's own digits."""
    scores = []
    for messages in completions:
        right = sum(message["content"] in ("3", "34") for message in messages if message["role"] == "tool")
        own = "".join(message["content"] for message in messages if message["role"] == "assistant")
        scores.append(right + sum(map(str.isdigit, own)) / 10)
    return scores


class Tally:
    def reset(self, n, **row):
        self.target = random.randrange(100)
        self.total = 0
        return f" Reach {self.target}." if n % 2 else None

    def add(self, a: int, b: int) -> str:
        """Add.

        Args:
            a: One.
            b: Two.
        """
        total = self.total
        time.sleep(0.002)
        self.total = total + a + b
        return f"total {self.total}"

    def get_reward(self):
        return self.total / 100

    def _hidden(self):
        pass


class Quiet:
    async def reset(self, **row):
        assert "environment" not in row
        return "Say something."

    def other(self) -> str:
        """Nothing."""
        return "nothing"


class Fragile(Tally):
    def other(self) -> str:
        """End the process."""
        if self.target < 15:
            os._exit(1)
        return "fine"


class Forgetful(Tally):
    """Its score is the number of episodes that its instance has seen."""

    def __init__(self):
        self.episodes = 0

    def get_reward(self):
        self.episodes += 1
        return self.episodes + self.total / 1000


class Serving(Forgetful):
    def __init__(self):
        super().__init__()
        self.server = socket.create_server(("127.0.0.1", 0))


async def judge(completions, **_):
    await asyncio.sleep(0.3)
    return [100.0] * len(completions)


BOTH = {"tally": Tally, "quiet": Quiet}


def targets(environments, prompts, **_):
    for environment, prompt in zip(environments, prompts, strict=True):
        assert isinstance(prompt, str) or prompt[-1]["content"].endswith(f" Reach {environment.target}.")
    return [environment.target for environment in environments]


SCHEMAS = [
    {
        "type": "function",
        "function": {"name": "add", "parameters": {"type": "object", "properties": {"a": {}, "b": {}}}},
    }
]


async def agent(client, question, n, **row):
    """The loop of OpenAI's guide. For every third row it then asks about a summary, which rewrites the history."""
    messages = [{"role": "user", "content": question}]
    for _ in range(3):
        completion = await client.chat.completions.create(model="any", messages=messages, tools=SCHEMAS)
        message = completion.choices[0].message
        messages.append(message)
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            total = sum(json.loads(call.function.arguments).values())
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})
    if n % 3 == 0:
        summary = [messages[0], {"role": "assistant", "content": "..."}, {"role": "user", "content": "So?"}]
        await client.chat.completions.create(model="any", messages=summary, tools=SCHEMAS)
    return None if n == 1 else len(messages) / 10
