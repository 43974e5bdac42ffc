"""reward=model: a sequence classifier's score. It runs on the rank's own device."""

import logging
import time
from collections.abc import Callable, Sequence

import torch
from transformers import AutoModelForSequenceClassification

from trainers.config.errors import ConfigError
from trainers.config.schema import Config, DataConfig
from trainers.data.chat import Chat
from trainers.data.prompts import as_messages
from trainers.data.sources import Row
from trainers.devices import Device
from trainers.models.files import ModelFiles, context_length
from trainers.rewards.base import Attempts

log = logging.getLogger(__name__)


class RewardModel:
    uses_device, gives_verdicts = True, False

    def __init__(self, config: Config, key: str, device: Device, open_files: Callable[[str, str], ModelFiles]) -> None:
        files = open_files(f"{key}.path", str(config.reward.path))
        settings, dtype = files.config({}), device.dtype_for(config.train.precision)
        self._timeout = config.reward.timeout_seconds
        self._chat = Chat(DataConfig(), files.tokenizer("Save it with the model."))
        kind = "a reward model, a sequence classifier with a score head"
        if settings.architectures and not any(name.endswith("Classification") for name in settings.architectures):
            raise ConfigError(f"{files.label} is a {settings.architectures[0]}. Give {kind}.")
        self._label = _label(settings.id2label, config.reward.label, key, files.label)
        self._longest = min(context_length(settings) or 2**31, self._chat.tokenizer.model_max_length)
        if self._longest <= config.rollout.max_new_tokens:
            log.warning(
                f"{files.label} reads {self._longest} tokens, so it cannot score the longest responses, and they "
                f"will be left out. Lower rollout.max_new_tokens={config.rollout.max_new_tokens}."
            )
        if config.command == "prepare":
            files.fetch_weights()
        if config.command in ("prepare", "preview"):  # a login node may have no room for it
            return
        self._model = files.weights(AutoModelForSequenceClassification, kind, dtype=dtype).to(device.place).eval()

    @torch.inference_mode()
    def score(self, attempts: Attempts) -> list[float | str]:
        # One at a time: with padding, a classifier looks for a sequence's end by comparing with its pad id.
        deadline, late = time.monotonic() + self._timeout, f"ran out of reward.timeout_seconds={self._timeout:g}"
        texts = dict.fromkeys(attempts.texts)
        scores = {text: self._score(attempts, text) if time.monotonic() < deadline else late for text in texts}
        return [scores[text] for text in attempts.texts]

    def close(self) -> None:
        pass

    def _score(self, attempts: Attempts, text: str) -> float | str:
        tokenizer, messages = self._chat.tokenizer, as_messages(attempts.prompt, "user")
        if self._chat.template:
            rendered = self._chat.render(
                [*messages, *as_messages(text, "assistant")], Row(attempts.columns, "a response")
            )
            inputs = tokenizer(rendered, add_special_tokens=False, return_tensors="pt", verbose=False)
        else:
            prompt = "\n".join(message.get("content") or "" for message in messages)
            inputs = tokenizer(prompt, text, return_tensors="pt", verbose=False)
        if (length := inputs["input_ids"].shape[1]) > self._longest:
            return f"got {length} tokens for a model that reads {self._longest}"
        logits = self._model(**inputs.to(self._model.device)).logits[0].float()
        score = logits[0] if self._label is None else logits.softmax(0)[self._label]
        return score.item() if score.isfinite() else f"returned {score.item()}"


def _label(labels: dict[int, str], chosen: str | None, key: str, model: str) -> int | None:
    """The class whose probability is the score, or None where the model gives one number."""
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
