"""Partial rollouts: the groups that go on in the next step, and how a checkpoint holds them."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from trainers.rollout.base import Response
from trainers.rollout.episode import Episode, Trajectory

_PREFIX = "unfinished/"


class Begun(NamedTuple):
    """A group that has begun. It goes on where its tokens are."""

    holder: int
    episodes: list[Episode]  # There are none but on the holder.


Unfinished = dict[int, Begun]  # By the positions of their prompts, in the order of the stream.


def aged(episode: Episode) -> Episode:
    """Return the episode as the next step finds it, with all its tokens one step older."""
    return dataclasses.replace(episode, stale_token_steps=episode.stale_token_steps + episode.own_tokens)


def to_arrays(groups: Mapping[int, list[Episode]]) -> dict[str, np.ndarray]:
    """Return the tokens of all episodes end to end, and their other fields as the bytes of JSON."""
    if not groups:
        return {}
    records = []
    trajectories = []
    prompts = []
    for position, episodes in groups.items():
        prompts.append(episodes[0].last.prompt_ids)  # Nothing that makes prompts of its own is carried over.
        fields = [_other_fields(episode) for episode in episodes]
        records.append({"position": position, "prompt_length": len(prompts[-1]), "episodes": fields})
        trajectories += [episode.last for episode in episodes]
    arrays = {
        "groups": np.frombuffer(json.dumps(records).encode(), np.uint8),
        "prompt_ids": np.concatenate(prompts),
        "ids": np.concatenate([trajectory.response.ids for trajectory in trajectories]),
        "log_probs": np.concatenate([trajectory.response.log_probs for trajectory in trajectories]),
        "is_own": np.concatenate([trajectory.is_own for trajectory in trajectories]),
    }
    return {_PREFIX + name: array for name, array in arrays.items()}


def from_arrays(stored: Mapping[str, np.ndarray]) -> dict[int, list[Episode]]:
    """Return the groups of which `to_arrays` has made these arrays."""
    arrays = {name.removeprefix(_PREFIX): array for name, array in stored.items()}
    groups = {}
    prompt_start = 0
    start = 0
    for record in json.loads(arrays["groups"].tobytes()):
        prompt_ids = arrays["prompt_ids"][prompt_start : prompt_start + record["prompt_length"]]
        prompt_start += len(prompt_ids)
        episodes = []
        for fields in record["episodes"]:
            tokens = slice(start, start + fields.pop("length"))
            start = tokens.stop
            response = _response(arrays, tokens, fields.pop("truncated"))
            episodes.append(Episode([Trajectory(prompt_ids, response)], **fields))
        groups[record["position"]] = episodes
    return groups


def _other_fields(episode: Episode) -> dict[str, Any]:
    fields = {name: value for name, value in vars(episode).items() if name != "trajectories"}
    return fields | {"length": episode.length, "truncated": bool(episode.last.response.truncated)}


def _response(arrays: Mapping[str, np.ndarray], tokens: slice, truncated: bool) -> Response:
    is_own = arrays["is_own"][tokens]
    return Response(arrays["ids"][tokens], arrays["log_probs"][tokens], truncated, None if is_own.all() else is_own)
