"""A calculator as a tool, for products that the model cannot work out. `python tool.py FOLDER` writes the data."""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any

from transformers.utils import get_json_schema

Message = dict[str, Any]


def multiply(a: int, b: int) -> int:
    """Multiply.

    Args:
        a: A number.
        b: A number.
    """
    return int(a) * int(b)  # The model may send text, which * would repeat.


TOOLS = [get_json_schema(multiply)]


def is_right(message: Message, answer: str) -> bool:
    """Return whether the model has written this message, and its last number is the answer."""
    numbers = re.findall(r"\d+", (message["content"] or "").replace(",", ""))
    return message["role"] == "assistant" and numbers[-1:] == [answer]


def score(completions: list[list[Message]], answer: list[str], **_: Any) -> list[float]:
    """Only the final answer counts. A call earns nothing."""
    return [float(is_right(messages[-1], wanted)) for messages, wanted in zip(completions, answer, strict=True)]


async def agent(client: Any, prompt: list[Message], answer: str, **_: Any) -> float:
    """Play the same task in a loop of your own. The client is an `openai.AsyncOpenAI`."""
    messages = list(prompt)
    for _turn in range(2):
        completion = await client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
        message = completion.choices[0].message
        messages.append(message.model_dump(exclude_none=True))
        if not message.tool_calls:
            return float(is_right(message.model_dump(), answer))
        for call in message.tool_calls:
            try:
                result = str(multiply(**json.loads(call.function.arguments)))
            except (TypeError, ValueError) as error:
                result = str(error)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return 0.0


def question(a: int, b: int) -> dict[str, Any]:
    return {"prompt": [{"role": "user", "content": f"What is {a} * {b}?"}], "answer": str(a * b)}


def demonstration(a: int, b: int, calls: bool) -> dict[str, Any]:
    """Return a chat that ends with the right answer, with or without a call before it."""
    messages = question(a, b)["prompt"]
    if calls:
        call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "name": "multiply", "content": str(a * b)})
    messages.append({"role": "assistant", "content": f"It is {a * b}."})
    return {"messages": messages, "tools": TOOLS}


def make_rows() -> dict[str, list[dict[str, Any]]]:
    """Return the rows of each file. One demonstration in three calls, so that RL has to find out that it pays."""
    pairs = [(a, b) for a in range(101, 1000) for b in range(101, a)]  # No product also occurs as b * a.
    pairs = random.Random(0).sample(pairs, 512)
    return {
        "sft": [demonstration(a, b, calls=number % 3 == 0) for number, (a, b) in enumerate(pairs[:192])],
        "rl": [question(a, b) for a, b in pairs[192:448]],
        "held_out": [question(a, b) for a, b in pairs[448:]],
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in make_rows().items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
