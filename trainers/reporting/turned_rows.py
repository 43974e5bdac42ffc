"""The held-out rows that turned right or wrong between two evaluations, of one run or of two."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from trainers.reporting import held_out_responses

SHOWN_ROWS = 20  # in each direction

RowKey = tuple[str | None, str, int]  # the set, the row's columns, and how often the set had the same row before


class SavedEvaluation(NamedTuple):
    """One file of held-out responses."""

    label: str
    run: Path
    step: int


@dataclass
class Outcome:
    """What the responses to one row came to."""

    place: str
    prompt: str
    pictures: list[str] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    verdicts: list[bool] = field(default_factory=list)
    responses: dict[bool | None, str] = field(default_factory=dict)  # the first of each verdict

    @property
    def is_right(self) -> bool:
        """Whether more than half of the responses are right."""
        return 2 * sum(self.verdicts) > len(self.verdicts)

    @property
    def response(self) -> str:
        """A response that agrees with the row's verdict."""
        return self.responses[self.is_right if self.verdicts else None]

    @property
    def result(self) -> str:
        if len(self.verdicts) > 1:
            return f"{sum(self.verdicts)} of {len(self.verdicts)} right"
        return f"reward {fmean(self.rewards):.4g}"


class Direction(NamedTuple):
    """The rows that moved one way."""

    title: str
    total: int
    shown: list[tuple[Outcome, Outcome]]  # each before and after


@dataclass(frozen=True)
class Turns:
    """How one evaluation differs from another. Without any direction, the summary says why."""

    before: str
    after: str
    summary: str
    directions: list[Direction] = field(default_factory=list)

    @classmethod
    def between(cls, before: SavedEvaluation, after: SavedEvaluation) -> "Turns":
        """Match the rows by their sets and their content, so that neither their order nor their files matter."""
        try:
            old = _outcomes(before)
            new = _outcomes(after)
        except (OSError, ValueError, LookupError, TypeError):
            return cls(before.label, after.label, "The saved responses cannot be read.")
        pairs = [(old[key], new[key]) for key in new if key in old]
        if not pairs:
            return cls(before.label, after.label, "The two have no scored row in common.")

        has_verdicts = all(was.verdicts and now.verdicts for was, now in pairs)
        better, worse = ("turned right", "turned wrong") if has_verdicts else ("scored higher", "scored lower")

        def gain(pair: tuple[Outcome, Outcome]) -> float:
            was, now = pair
            return now.is_right - was.is_right if has_verdicts else fmean(now.rewards) - fmean(was.rewards)

        pairs.sort(key=lambda pair: -abs(gain(pair)))
        risen = [pair for pair in pairs if gain(pair) > 0]
        fallen = [pair for pair in pairs if gain(pair) < 0]
        summary = f"Of {len(pairs):,} rows, {len(risen):,} {better} and {len(fallen):,} {worse}."
        unmatched = len(old) + len(new) - 2 * len(pairs)
        if unmatched:
            summary += f" Another {unmatched:,} are in only one of the two."
        directions = [
            Direction(title.capitalize(), len(moved), moved[:SHOWN_ROWS])
            for title, moved in ((better, risen), (worse, fallen))
            if moved
        ]
        return cls(before.label, after.label, summary, directions)


def _outcomes(evaluation: SavedEvaluation) -> dict[RowKey, Outcome]:
    outcomes: dict[RowKey, Outcome] = {}
    repeats: Counter[tuple[str | None, str]] = Counter()
    outcome = Outcome("", "")
    for record in held_out_responses.read(evaluation.run, evaluation.step):
        if record["reward"] is None:  # The run has no reward.
            continue
        if record["sample"] == 0:  # A row's responses follow one another.
            content = (record["set"], json.dumps(record["row"], sort_keys=True))
            place = f"{record['set']}, row {record['index'] + 1}" if record["set"] else f"row {record['index'] + 1}"
            outcome = Outcome(place, _last_text(record["prompt"]), record.get("pictures", []))
            outcomes[*content, repeats[content]] = outcome
            repeats[content] += 1
        outcome.rewards.append(record["reward"])
        if record["correct"] is not None:
            outcome.verdicts.append(record["correct"])
        outcome.responses.setdefault(record["correct"], record["response"])
    return outcomes


def _last_text(prompt: Any) -> str:
    """Return a prompt's text, or that of its last message."""
    return prompt if isinstance(prompt, str) else str(prompt[-1].get("content") or "")
