"""Pairs with long prompts, made of questions and answers. No two prompts share a worked example."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

SHOTS = 4
PAIRS = 64


def read(path: Path) -> list[dict[str, Any]]:
    """Return pairs of a question behind worked examples, its answer, and the answer to another question."""
    rows = iter(json.loads(line) for line in path.read_text().splitlines())
    pairs = []
    for _ in range(PAIRS):
        shots = [next(rows) for _ in range(SHOTS)]
        asked = next(rows)
        other = next(rows)
        text = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in shots)
        pairs.append(
            {
                "prompt": [{"role": "user", "content": f"{text}Question: {asked['question']}"}],
                "chosen": [{"role": "assistant", "content": asked["answer"]}],
                "rejected": [{"role": "assistant", "content": other["answer"]}],
            }
        )
    return pairs


def as_samples(pairs: list[dict[str, Any]], model: str) -> list[dict[str, list[int]]]:
    """Return the ids of both sides of each pair, as rollouts/ would have them."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    samples = []
    for pair in pairs:
        prompt_ids = tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True)["input_ids"]
        for side in ("chosen", "rejected"):
            response_ids = tokenizer.encode(pair[side][0]["content"] + tokenizer.eos_token)
            samples.append({"prompt_ids": prompt_ids, "response_ids": response_ids})
    return samples
