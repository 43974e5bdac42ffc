"""The prompts of an RL run."""

import dataclasses
import math

import numpy as np

from trainers.algorithms.context import Context
from trainers.algorithms.held_out import read_sets
from trainers.config.errors import ConfigError
from trainers.config.reward_mix import held_out_reward, parts_of
from trainers.config.schema import DataConfig
from trainers.data.chat.turns import TurnFinder
from trainers.data.tokenized.mixture import Mixture
from trainers.data.tokenized.prompts import Prompt, PromptEncoder, check_prompts, without_overlong
from trainers.rollout.agents.loading import EpisodeCode

# This many of the longest prompts are checked against a reward model, whose own tokens may order them otherwise.
LONG_PROMPTS = 256
MADE_PROMPT_TOKENS = 4096  # By default, a prompt that an environment or an agent makes may add this many to a row's.


class PromptData:
    """The training and held-out prompts, tokenized and checked. Opening it also sets the model's stop tokens."""

    def __init__(self, context: Context, code: EpisodeCode | None = None) -> None:
        config = context.config
        self._code = code
        self.chat = context.chat_formatter()
        if code:
            code.check_template(self.chat, context.model)
        self.overlong: dict[str, int] = {}  # The prompts that are left out, by the keys that name their data.
        self.train = self._read(context, config.data, "train")
        self.sets = read_sets(context, lambda data: self._read(context, data, "eval"))
        self.held_out = [prompt for held_out in self.sets for prompt in held_out.rows]
        self._order = self.train.order(config.seed, config.data.shuffle)

        held_out_lengths = [len(prompt.ids) for prompt in self.held_out]
        self.max_length = max([int(self.train.column("length").max()), *held_out_lengths])
        if code and code.makes_prompts:
            room = (context.model.context_length or math.inf) - config.rollout.max_new_tokens
            self.max_length = int(min(room, config.data.max_length or self.max_length + MADE_PROMPT_TOKENS))

        has_messages = bool(self.train.column("has_messages").any() or (code and code.makes_prompts))
        self.chat.set_tokenizer_template(has_messages)
        if has_messages or self.chat.template:
            # A base model's files may not call the token that closes a turn an EOS.
            closing_token = TurnFinder(self.chat, context.model.stop_ids).closing_token
            if closing_token:
                context.model.end_with(closing_token)
        if code:
            code.stop_at_calls(self.chat, context.model)

    def at(self, position: int) -> Prompt:
        """Return the prompt at a position of the endless stream."""
        return self.train[self._order[position]]

    def representatives(self) -> list[Prompt]:
        """Return the training prompts that stand for all when a reward checks rows: each form, and the longest."""
        _, first_of_each_form = np.unique(self.train.column("signature"), return_index=True)
        longest = np.argsort(self.train.column("length"))[-LONG_PROMPTS:]
        indices = dict.fromkeys([*sorted(first_of_each_form), *longest])
        return [self.train[index] for index in indices]

    def _read(self, context: Context, data: DataConfig, split: str) -> Mixture[Prompt]:
        config = context.config
        rewards = [reward for reward in (config.reward, held_out_reward(config)) if reward]
        rewards += [part for mix in rewards for part in parts_of(mix).values()]
        has_user_code = bool(config.rollout.environment) or any(reward.function for reward in rewards)
        encoder = PromptEncoder(config.data.prompt_key, self.chat, has_user_code)
        if self._code:
            encoder = dataclasses.replace(encoder, toolbox=self._code.toolbox, for_agent=self._code.is_agent)
        prompts = context.table(split, encoder, data)
        if data.drop_overlong:
            key = data.key_of(split)
            kept = without_overlong(prompts, key, *_prompt_limit(context))
            self.overlong[key] = len(prompts) - len(kept)
            prompts = kept
        check_prompts(prompts, config.rollout.max_new_tokens, context.model.context_length, config.data.max_length)
        return prompts


def _prompt_limit(context: Context) -> tuple[int, str]:
    """Return the most tokens that a prompt may have, and what sets that."""
    config = context.config
    limits = []
    if config.data.max_length:
        limits.append((config.data.max_length, "data.max_length"))
    if context.model.context_length:
        room = context.model.context_length - config.rollout.max_new_tokens
        limits.append((max(room, 0), "the model's context less rollout.max_new_tokens"))
    if not limits:
        raise ConfigError("data.drop_overlong has no limit to go by, since the model names none. Set data.max_length.")
    return min(limits)
