"""Hands episodes to the reward, as the text, ids and messages that it reads."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from trainers.algorithms.context import Context
from trainers.algorithms.rl.group import Group
from trainers.config.errors import ConfigError
from trainers.config.schema import RewardConfig
from trainers.data.tokenized.prompts import Prompt
from trainers.rewards.base import Conversation, Grade, RewardInput, Scorer
from trainers.rewards.scorers import Mix, describe, open_scorer
from trainers.rollout.agents.loading import EpisodeCode
from trainers.rollout.episode import Episode
from trainers.rollout.transcript import Transcript


class Grader:
    """The run's reward on this rank, together with what its environment or agent gives.

    An environment's reward is added to that of `reward=`. An agent's takes its place. So does either where `reward=`
    has not been given. Beside `eval.reward` they are only reported, as parts.
    """

    def __init__(
        self,
        context: Context,
        prompts: Sequence[Prompt],
        transcript: Transcript,
        code: EpisodeCode | None,
        held_out_reward: RewardConfig | None = None,
    ) -> None:
        """`prompts` stand for all when the reward checks its rows."""
        reward = held_out_reward or context.config.reward
        self._context = context
        self._reward = reward
        self._transcript = transcript
        self._code = code
        self._own_names = code.reward_names if code and not held_out_reward else []
        self._is_fallback = bool(code and self._own_names and (reward.is_default or code.is_agent))
        self._scores_alone = bool(held_out_reward)
        self._scorer: Scorer | None = None
        self._grade_without_scorer = Grade()
        algo = context.config.algo
        is_unused = not algo.needs.reward or (reward.is_default and not algo.needs_scores)
        if is_unused and not held_out_reward:
            return
        if code and reward.is_default and code.always_gives_rewards:
            return
        host = code.host if code and code.description.environments else None
        config = dataclasses.replace(context.config, reward=reward)
        key = "eval.reward" if held_out_reward else "reward"
        try:
            self._scorer = open_scorer(config, prompts, context.device, context.model.open, context.day, host, key)
        except ConfigError as error:
            if not (reward.is_default and self._own_names):
                raise
            self._grade_without_scorer = Grade(failure=f"has no episode's own to go by, and {error}".rstrip("."))

    @property
    def has_scores(self) -> bool:
        """Whether anything may score the episodes."""
        return bool(self._scorer or self._own_names)

    @property
    def expects_scores(self) -> bool:
        """Whether a run without any score is a mistake. Beside a teacher, an agent need not give one."""
        return bool(self._scorer) or self._context.config.algo.needs_scores

    @property
    def gives_verdicts(self) -> bool:
        """Whether scores of only 0 and 1 mean wrong and right."""
        if self._own_names and not self._is_fallback:
            return False
        return self._scorer.gives_verdicts if self._scorer else True

    def has_scored(self, groups: Sequence[Group]) -> bool:
        """Return whether figures of the groups' scores would mean anything."""
        return self.expects_scores or any(grade.has_score for group in groups for grade in group.grades)

    def describe(self) -> str:
        """Return what the plan calls the reward."""
        names = [" or ".join(self._own_names)] if self._own_names else []
        if self._scorer:
            names.append(describe(self._reward))
        return (", or else " if self._is_fallback else " + ").join(names)

    def submit(
        self, prompt: Prompt, episodes: list[Episode], on_progress: Callable[[], None]
    ) -> Callable[[], list[Grade]]:
        """Start to grade a group while others are still sampled, and return a function that waits for the grades.

        An episode that has been dropped is not shown to the reward.
        """
        shown = [episode for episode in episodes if self._is_shown(episode)]
        pending = self._scorer.submit(self._reward_input(prompt, shown)) if self._scorer and shown else None

        def wait() -> list[Grade]:
            on_progress()
            grades = iter(pending(on_progress) if pending else [self._grade_without_scorer] * len(shown))
            return [self._total(episode, next(grades) if self._is_shown(episode) else Grade()) for episode in episodes]

        return wait

    def part_seconds(self) -> dict[str, float]:
        """Return for how long each part of a mix has been at work on this rank so far."""
        if not isinstance(self._scorer, Mix):
            return {}
        return {name: part.seconds for name, part in self._scorer.scorers.items()}

    def preview(self, prompt: Prompt) -> str:
        """Return a sentence on how the row's own answer is scored, unless that takes weights or an episode."""
        if self._code and self._code.makes_prompts and self.has_scores:
            return "The reward is not tried, since it needs an episode."
        if not self._scorer or self._scorer.uses_device:
            return ""
        answer = prompt.row.columns.get(self._context.config.data.answer_key)
        text = "" if answer is None else str(answer)
        tokenizer = self._context.model.tokenizer
        rendered = tokenizer.decode(prompt.ids.tolist())
        conversation = Conversation(prompt.content, rendered, [{"role": "assistant", "content": text}])
        inputs = RewardInput(
            prompt=prompt.content,
            texts=[text],
            ids=[tokenizer.encode(text, add_special_tokens=False)],
            columns=prompt.row.columns,
            rendered=rendered,
            raw_texts=[text],
            turns=[[text]],
            conversations=[conversation] if self._code else [],
            has_tools=bool(self._code and self._code.has_calls),
        )
        pending = self._scorer.submit(inputs)
        (grade,) = pending(self._context.peers.heartbeat)

        subject = "an empty response" if answer is None else f"the answer, {answer!r:.80},"
        if grade.has_score:
            return f"On {subject} the reward gives {grade.score:g}."
        return f"On {subject} the reward {grade.failure or 'returned None'}."

    def close(self) -> None:
        if self._scorer:
            self._scorer.close()

    def _is_shown(self, episode: Episode) -> bool:
        if episode.failure or (self._is_fallback and episode.rewards):
            return False
        return episode.length > 0 or not self._code  # An agent may never have asked the model.

    def _total(self, episode: Episode, grade: Grade) -> Grade:
        """Combine the episode's own reward with the grade that `reward=` has given it, if any."""
        if episode.failure:
            return Grade(failure=episode.failure, is_dropped=True)
        if not episode.rewards:
            return grade
        own_score = math.fsum(episode.rewards.values())
        if self._is_fallback:
            return Grade(own_score)
        grade = dataclasses.replace(grade, parts=grade.parts | episode.rewards)
        if grade.failure or self._scores_alone:
            return grade
        return dataclasses.replace(grade, score=own_score + (grade.score if grade.has_score else 0.0))

    def _reward_input(self, prompt: Prompt, episodes: list[Episode]) -> RewardInput:
        decode = self._context.model.tokenizer.decode
        responses = [episode.last.response for episode in episodes]
        response_ids = [response.ids.tolist() for response in responses]
        rendered = decode(prompt.ids.tolist())
        conversations = []
        for episode in episodes if self._code else ():
            own_rendered = decode(episode.last.prompt_ids.tolist()) if episode.prompt else rendered
            conversations.append(Conversation(episode.prompt or prompt.content, own_rendered, episode.messages))
        return RewardInput(
            prompt=prompt.content,
            texts=[self._transcript.text(response) for response in responses],
            ids=response_ids,
            columns=prompt.row.columns,
            rendered=rendered,
            raw_texts=[decode(ids) for ids in response_ids],
            turns=[self._transcript.own_words(response) for response in responses],
            steps=self._context.steps,
            conversations=conversations,
            has_tools=bool(self._code and self._code.has_calls),
            environments=[episode.instance for episode in episodes if episode.instance],
        )
