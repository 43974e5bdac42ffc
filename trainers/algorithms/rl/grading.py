"""Hands responses to the reward, as the text and ids that it reads."""

from collections.abc import Callable, Sequence

from trainers.algorithms.context import Context
from trainers.data.tokenized.prompts import Prompt
from trainers.rewards.base import Grade, RewardInput
from trainers.rewards.scorers import Mix, open_scorer
from trainers.rollout.agents.environment import Episodes
from trainers.rollout.base import Response
from trainers.rollout.transcript import Transcript


class Grader:
    """The run's reward on this rank."""

    def __init__(self, context: Context, prompts: Sequence[Prompt], transcript: Transcript) -> None:
        """`prompts` stand for all when the reward checks its rows."""
        self._context = context
        self._transcript = transcript
        self._scorer = open_scorer(context.config, prompts, context.device, context.model.open, context.day)

    @property
    def gives_verdicts(self) -> bool:
        """Whether scores of only 0 and 1 mean wrong and right."""
        return self._scorer.gives_verdicts

    def submit(
        self, prompt: Prompt, responses: list[Response], episodes: Episodes | None, on_progress: Callable[[], None]
    ) -> Callable[[], list[Grade]]:
        """Start to grade a group while others are still sampled, and return a function that waits for the grades.

        A response whose environment has failed is not shown to the reward.
        """
        failures = [episodes.failure(response) if episodes else None for response in responses]
        complete = [response for response, failure in zip(responses, failures, strict=True) if not failure]
        pending = self._scorer.submit(self._reward_input(prompt, complete)) if complete else None

        def wait() -> list[Grade]:
            on_progress()
            grades = iter(pending(on_progress) if pending else ())
            return [Grade(failure=failure, is_dropped=True) if failure else next(grades) for failure in failures]

        return wait

    def part_seconds(self) -> dict[str, float]:
        """Return for how long each part of a mix has been at work on this rank so far."""
        if not isinstance(self._scorer, Mix):
            return {}
        return {name: part.seconds for name, part in self._scorer.scorers.items()}

    def preview(self, prompt: Prompt) -> str:
        """Return a sentence on how the row's own answer is scored, unless scoring takes a model's weights."""
        if self._scorer.uses_device:
            return ""
        answer = prompt.row.columns.get(self._context.config.data.answer_key)
        text = "" if answer is None else str(answer)
        tokenizer = self._context.model.tokenizer
        inputs = RewardInput(
            prompt=prompt.content,
            texts=[text],
            ids=[tokenizer.encode(text, add_special_tokens=False)],
            columns=prompt.row.columns,
            rendered=tokenizer.decode(prompt.ids.tolist()),
            raw_texts=[text],
            turns=[[text]],
        )
        pending = self._scorer.submit(inputs)
        (grade,) = pending(self._context.peers.heartbeat)

        subject = "an empty response" if answer is None else f"the answer, {answer!r:.80},"
        if grade.has_score:
            return f"On {subject} the reward gives {grade.score:g}."
        return f"On {subject} the reward {grade.failure or 'returned None'}."

    def close(self) -> None:
        self._scorer.close()

    def _reward_input(self, prompt: Prompt, responses: list[Response]) -> RewardInput:
        decode = self._context.model.tokenizer.decode
        response_ids = [response.ids.tolist() for response in responses]
        return RewardInput(
            prompt=prompt.content,
            texts=[self._transcript.text(response) for response in responses],
            ids=response_ids,
            columns=prompt.row.columns,
            rendered=decode(prompt.ids.tolist()),
            raw_texts=[decode(ids) for ids in response_ids],
            turns=[self._transcript.own_words(response) for response in responses],
            steps=self._context.steps,
        )
