"""reward=model: a sequence classifier's score. It runs on the rank's own device."""

import time
from collections.abc import Callable, Sequence
from datetime import date
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, BatchEncoding

from trainers.config.errors import ConfigError
from trainers.config.schema import Config, DataConfig
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.messages import as_messages
from trainers.data.chat.sentinels import escape_tokens
from trainers.data.row import Row
from trainers.data.tokenized.prompts import Prompt
from trainers.devices import Device
from trainers.models.hf.files import ModelFiles, context_length
from trainers.rewards.base import Grade, Pending, RewardInput


class RewardModel:
    """The `Scorer` of reward=model. It scores when its grades are waited for, after the sampler has finished."""

    uses_device = True
    gives_verdicts = False

    def __init__(
        self,
        config: Config,
        key: str,
        prompts: Sequence[Prompt],
        device: Device,
        open_files: Callable[[str, str], ModelFiles],
        day: date | None,
    ) -> None:
        self.seconds = 0.0  # For which it has scored.
        self._timeout = config.reward.timeout_seconds
        files = open_files(f"{key}.path", str(config.reward.path))
        hf_config = files.config({})
        dtype = device.dtype_for(config.train.precision)
        self._chat = ChatFormatter(DataConfig(), files.tokenizer("Save it with the model."), day)

        kind = "a reward model, a sequence classifier with a score head"
        architectures = hf_config.architectures
        if architectures and not any(name.endswith("Classification") for name in architectures):
            raise ConfigError(f"{files.label} is a {architectures[0]}. Give {kind}.")
        self._class_index = _class_index(hf_config.id2label, config.reward.label, key, files.label)
        self._max_length = min(context_length(hf_config) or 2**31, self._chat.tokenizer.model_max_length)
        self._check_room(prompts, config.rollout.max_new_tokens, files.label)

        if config.command == "prepare":
            files.fetch_weights()
        if config.command in ("export", "prepare", "preview"):  # A login node may have no room for the weights.
            return
        model = files.load_model(AutoModelForSequenceClassification, kind, dtype=dtype)
        self._model = model.to(device.torch_device).eval()

    def submit(self, inputs: RewardInput) -> Pending:
        return lambda _: self._score_all(inputs)

    def close(self) -> None:
        pass

    def _check_room(self, prompts: Sequence[Prompt], new_tokens: int, model: str) -> None:
        """Refuse prompts that leave no room for a response, taken to have as many tokens as for the policy."""
        lengths = [self._encode(prompt.content, "", prompt.row)["input_ids"].shape[1] for prompt in prompts]
        longest = max(lengths)
        room = self._max_length - longest
        if new_tokens > room:
            origin = prompts[lengths.index(longest)].row.origin
            lower = f"Set rollout.max_new_tokens={room} or less, shorten" if room > 0 else "Shorten"
            raise ConfigError(
                f"{model} reads {self._max_length} tokens. The prompt of {origin} takes {longest} of them, so it "
                f"could not score a response of rollout.max_new_tokens={new_tokens}. "
                f"{lower} the prompts, or use a reward model that reads more."
            )

    @torch.inference_mode()
    def _score_all(self, inputs: RewardInput) -> list[Grade]:
        # Texts go one at a time: with padding, a classifier looks for a sequence's end by comparing with its pad id.
        start = time.monotonic()
        known: dict[tuple[str, str], Grade] = {}  # Equal responses are scored once.
        grades = []
        for prompt, turns in zip(inputs.prompts, inputs.turns, strict=True):
            text = "\n\n".join(turns)
            key = (str(prompt), text)
            if key not in known and time.monotonic() < start + self._timeout:
                known[key] = self._score(prompt, text, inputs.columns)
            grades.append(known.get(key) or Grade(failure=f"ran out of reward.timeout_seconds={self._timeout:g}"))
        self.seconds += time.monotonic() - start
        return grades

    def _score(self, prompt: str | list[dict[str, Any]], text: str, columns: dict[str, Any]) -> Grade:
        encoded = self._encode(prompt, text, Row(columns, "a response"))
        length = encoded["input_ids"].shape[1]
        if length > self._max_length:
            return Grade(failure=f"got {length} tokens for a model that reads {self._max_length}")
        logits = self._model(**encoded.to(self._model.device)).logits[0].float()  # [classes]
        score = logits[0] if self._class_index is None else logits.softmax(0)[self._class_index]
        return Grade.of(score.item())

    def _encode(self, prompt: str | list[dict[str, Any]], response: str, row: Row) -> BatchEncoding:
        """Return the model's input, as a batch of one.

        Special tokens that the response spells out stay text, or it could write a turn in which a user thanks it.
        """
        chat = self._chat
        messages = as_messages(prompt, "user")
        if not chat.template:
            question = "\n".join(message.get("content") or "" for message in messages)
            return chat.tokenizer([question], [response], split_special_tokens=True, return_tensors="pt", verbose=False)
        conversation = messages + as_messages(response, "assistant")
        messages = escape_tokens(conversation, chat.template_for({}).control_tokens)
        ids, _ = chat.tokens.encode(chat.render(messages, row), row.origin)
        return BatchEncoding({"input_ids": [ids], "attention_mask": [[1] * len(ids)]}, tensor_type="pt")


def _class_index(labels: dict[int, str], chosen: str | None, key: str, model: str) -> int | None:
    """Return the class whose probability is the score, or None where the model gives one number."""
    names: Sequence[str] = [labels[index] for index in range(len(labels))]
    if len(names) == 1 and chosen is None:
        return None
    if len(names) == 1:
        raise ConfigError(f"{model} gives one score, and has no classes. Leave out {key}.label.")
    if chosen not in names:
        other = f", and no `{chosen}`" if chosen else ""
        raise ConfigError(
            f"{model} has the classes {', '.join(names)}{other}. Name the one to reward with {key}.label."
        )
    return names.index(chosen)
