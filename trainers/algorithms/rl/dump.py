"""rollout.dump: every response of a step, as a line of JSON. An episode with several sequences has a line for each."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainers.algorithms.rl.group import Group
from trainers.data.chat.messages import as_messages
from trainers.reporting.records import write_rollouts
from trainers.rollout.episode import Trajectory
from trainers.rollout.transcript import Transcript


def dump_groups(
    folder: Path,
    step: int,
    groups: Sequence[Group],
    values_by_group: Sequence[Mapping[str, np.ndarray]],
    transcript: Transcript,
) -> None:
    """Write the step's file. A group's values, such as the advantage, have one number for each response."""

    def records() -> Iterator[dict[str, Any]]:
        for group, values in zip(groups, values_by_group, strict=True):
            for index, episode in enumerate(group.whole_episodes):
                for trajectory in episode.trajectories:
                    yield _record(group, index, trajectory, values, transcript)

    write_rollouts(folder, step, records())


def _record(
    group: Group, index: int, trajectory: Trajectory, values: Mapping[str, np.ndarray], transcript: Transcript
) -> dict[str, Any]:
    episode = group.whole_episodes[index]
    response = trajectory.response
    grade = group.grades[index]
    record = {
        "group": group.position,
        "sample": index,
        "prompt": episode.prompt or group.prompt.content,
        "response": transcript.text(response),
        "truncated": bool(response.truncated),
        "score": grade.score,
        **{name: float(numbers[index]) for name, numbers in values.items()},
        "parts": grade.parts,
        "extras": grade.extras,
        "failure": grade.failure,
        "row": group.prompt.row.columns,
        "prompt_ids": trajectory.prompt_ids.tolist(),
        "response_ids": response.ids.tolist(),
    }
    if episode.messages or response.is_own is not None:
        record["loss_mask"] = trajectory.is_own.astype(int).tolist()
    if episode.messages:
        record["messages"] = as_messages(episode.prompt or group.prompt.content, "user") + episode.messages
    if episode.stale_token_steps:
        record["sampled_log_probs"] = response.log_probs.tolist()
    return json.loads(json.dumps(record), parse_constant=lambda _: None)  # JSON has no NaN, at any depth.
