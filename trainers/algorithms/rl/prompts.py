"""The prompts of an RL run."""

import numpy as np

from trainers.algorithms.context import Context
from trainers.config.reward_mix import parts_of
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.turns import TurnFinder
from trainers.data.tokenized.mixture import Mixture
from trainers.data.tokenized.prompts import Prompt, PromptEncoder, check_prompts

# This many of the longest prompts are checked against a reward model, whose own tokens may order them otherwise.
LONG_PROMPTS = 256


class PromptData:
    """The training and held-out prompts, tokenized and checked. Opening it also sets the model's stop tokens."""

    def __init__(self, context: Context) -> None:
        config = context.config
        self.chat = ChatFormatter(config.data, context.model.tokenizer, context.day)
        self.train = self._read(context, "train")
        self.held_out = list(self._read(context, "eval")) if config.data.eval else []
        self.stream = self.train.stream(config.seed, config.data.shuffle)

        held_out_lengths = [len(prompt.ids) for prompt in self.held_out]
        self.max_length = max([int(self.train.column("length").max()), *held_out_lengths])

        has_messages = bool(self.train.column("has_messages").any())
        self.chat.set_tokenizer_template(has_messages)
        if has_messages or self.chat.template:
            # A base model's files may not call the token that closes a turn an EOS.
            closing_token = TurnFinder(self.chat, context.model.stop_ids).closing_token
            if closing_token:
                context.model.end_with(closing_token)

    def representatives(self) -> list[Prompt]:
        """Return the prompts that stand for all when the reward checks its rows: each form, and the longest."""
        _, first_of_each_form = np.unique(self.train.column("signature"), return_index=True)
        longest = np.argsort(self.train.column("length"))[-LONG_PROMPTS:]
        indices = dict.fromkeys([*sorted(first_of_each_form), *longest])
        return [self.train[index] for index in indices] + self.held_out

    def _read(self, context: Context, split: str) -> Mixture[Prompt]:
        config = context.config
        rewards = [config.reward, *parts_of(config.reward).values()]
        has_user_code = bool(config.rollout.environment) or any(reward.function for reward in rewards)
        prompts = context.table(split, PromptEncoder(config.data.prompt_key, self.chat, has_user_code))
        check_prompts(prompts, config.rollout.max_new_tokens, context.model.context_length, config.data.max_length)
        return prompts
