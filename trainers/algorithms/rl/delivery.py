"""What ranks send each other of a rollout: summaries to all, and tokens only to the rank that needs them.

Every rank makes each call. All know who holds a group and who needs it, so nothing has to be asked for.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from trainers.algorithms.rl.group import EpisodeSummary, Group, TrajectorySize
from trainers.data.sample import Sample, balanced_owners
from trainers.data.tokenized.prompts import Prompt
from trainers.distributed.peers import Peers
from trainers.rewards.base import Grade
from trainers.rollout.base import Response
from trainers.rollout.episode import Episode, Trajectory

T = TypeVar("T")

Graded = tuple[list[Episode], list[Grade]]

# A trajectory as it travels. It has a prompt only if that is not its group's, which all ranks have.
_Tokens = tuple[np.ndarray | None, Response]


@dataclass(eq=False)
class PlannedSample:
    """A sample as every rank knows it, before its tokens go to the one that trains it."""

    group: Group
    episode: int  # Its index in the group.
    trajectory: int  # Its index in the episode.
    values: dict[str, float] = field(default_factory=dict)  # Each of its response tokens gets these.

    @property
    def size(self) -> TrajectorySize:
        return self.group.episodes[self.episode].sizes[self.trajectory]


def share_groups(peers: Peers, prompts: Mapping[int, Prompt], own: Mapping[int, Graded]) -> list[Group]:
    """Return each prompt's group. `own` has those that this rank has sampled, by their positions."""
    own_summaries = {
        position: (list(map(EpisodeSummary.of, episodes)), [replace(grade, extras={}) for grade in grades])
        for position, (episodes, grades) in own.items()
    }
    groups = {}
    for holder, summaries in enumerate(peers.all_gather_object(own_summaries)):
        for position, (episodes, grades) in summaries.items():
            groups[position] = Group(position, prompts[position], episodes, grades, holder)
    for position, (held, grades) in own.items():
        groups[position] = replace(groups[position], grades=grades, held=held)
    return [groups[position] for position in prompts]


def send_to_first(peers: Peers, groups: Sequence[Group], read: Callable[[Group], T]) -> list[T]:
    """Call `read` on each group's holder. Return the results in order on the first rank, and none on the others."""
    if not groups:
        return []
    own = {group.position: read(group) for group in groups if group.holder == peers.rank}
    peers.barrier()  # A rank that has failed can still call the others away.
    holders = {group.holder for group in groups} if peers.rank == 0 else set()
    received = peers.exchange_objects({0: own} if own else {}, holders)
    return [received[group.holder][group.position] for group in groups] if peers.rank == 0 else []


def deal_samples(peers: Peers, batches: Sequence[Sequence[PlannedSample]]) -> list[list[Sample]]:
    """Return this rank's part of each batch, with its tokens. The parts are those of `split_for_rank`."""
    own_batches = []
    outgoing: dict[int, list[_Tokens]] = defaultdict(list)
    for batch in batches:
        owners = balanced_owners(_computed_tokens(batch), peers.size).tolist()
        own_batches.append([planned for planned, owner in zip(batch, owners, strict=True) if owner == peers.rank])
        for planned, owner in zip(batch, owners, strict=True):
            if planned.group.holder == peers.rank:
                outgoing[owner].append(_tokens_of(planned))

    peers.barrier()  # A rank that has failed can still call the others away.
    holders = {planned.group.holder for batch in own_batches for planned in batch}
    arrivals = {holder: iter(tokens) for holder, tokens in peers.exchange_objects(outgoing, holders).items()}
    return [[_sample(planned, next(arrivals[planned.group.holder])) for planned in batch] for batch in own_batches]


def _computed_tokens(batch: Sequence[PlannedSample]) -> np.ndarray:
    """Return the tokens of each sample, without a prompt that the one before it has too."""
    counts = []
    previous_checksum = None
    for planned in batch:
        size = planned.size
        shares_prompt = size.prompt_checksum == previous_checksum
        counts.append(size.response_tokens + (0 if shares_prompt else size.prompt_tokens))
        previous_checksum = size.prompt_checksum
    return np.array(counts)


def _tokens_of(planned: PlannedSample) -> _Tokens:
    trajectory = planned.group.whole_episodes[planned.episode].trajectories[planned.trajectory]
    has_groups_prompt = np.array_equal(trajectory.prompt_ids, planned.group.prompt.ids)
    return None if has_groups_prompt else trajectory.prompt_ids, trajectory.response


def _sample(planned: PlannedSample, tokens: _Tokens) -> Sample:
    prompt_ids, response = tokens
    trajectory = Trajectory(planned.group.prompt.ids if prompt_ids is None else prompt_ids, response)
    # What a tool or an environment has added carries no loss.
    sample = Sample(
        trajectory.prompt_ids, response.ids, loss_mask=trajectory.is_own, images=planned.group.prompt.images
    )
    sample.values["sampled_log_prob"] = response.log_probs
    for name, value in planned.values.items():
        sample.fill(name, value)
    return sample
