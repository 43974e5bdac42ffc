"""Scores go to all ranks, and tokens only to the one that trains them."""

from collections import Counter

import numpy as np
import pytest

from tests.support.threads import on_threads
from trainers.algorithms.rl.delivery import deal_samples, send_to_first, share_groups
from trainers.algorithms.rl.mini_batches import plan_samples
from trainers.config.schema import AlgoConfig
from trainers.data.row import Row
from trainers.data.sample import Sample, split_for_rank
from trainers.data.tokenized.prompts import Prompt
from trainers.distributed.links import HostLinks
from trainers.rewards.base import Grade
from trainers.rollout.base import Response
from trainers.rollout.episode import Episode, Trajectory

RANKS = 4
PROMPTS = {position: Prompt("q", np.full(900, position), Row({}, "row")) for position in range(10, 16)}
HOLDERS = dict(zip(PROMPTS, [2, 1, 2, 0, 1, 2], strict=True))  # The last rank has sampled nothing.
TEXT = "x" * 50_000


def graded(position):
    """Two episodes, of which the second has rewritten its prompt once."""
    random = np.random.default_rng(position)

    def trajectory(prompt_ids):
        length = random.integers(2000, 6000)
        ids, log_probs = random.integers(99, size=length, dtype=np.int32), random.random(length, np.float32)
        return Trajectory(prompt_ids, Response(ids, log_probs, False, is_own=ids > 9))

    row_ids = PROMPTS[position].ids
    episodes = [
        Episode([trajectory(row_ids)], messages=[{"role": "tool", "content": TEXT}]),
        Episode([trajectory(row_ids), trajectory(np.arange(position))]),
    ]
    return episodes, [Grade(position, extras={"why": TEXT}), Grade(0.5)]


def groups_of(peers):
    own = {position: graded(position) for position, holder in HOLDERS.items() if holder == peers.rank}
    return share_groups(peers, PROMPTS, own)


def contents(sample):
    arrays = [sample.prompt_ids, sample.response_ids, sample.loss_mask, sample.values["sampled_log_prob"]]
    return [array.tolist() for array in arrays]


@pytest.fixture
def received(monkeypatch):
    sizes, exchange = Counter(), HostLinks.exchange

    def counted(links, outgoing, sources):
        messages = exchange(links, outgoing, sources)
        sizes[links._rank] += sum(map(len, messages.values()))
        return messages

    monkeypatch.setattr(HostLinks, "exchange", counted)
    return sizes


def test_a_rank_receives_all_scores_and_the_tokens_of_its_own_samples_alone(received):
    def deal(peers):
        groups = groups_of(peers)
        assert [group.scores.tolist() for group in groups] == [[position, 0.5] for position in PROMPTS]
        planned = [sample for group in groups for sample in plan_samples(group, {}, AlgoConfig(kind="group"))]
        return deal_samples(peers, [planned[:16], [], planned[16:]])

    trajectories = [one for position in PROMPTS for episode in graded(position)[0] for one in episode.trajectories]
    whole = [
        Sample(one.prompt_ids, one.response.ids, one.is_own, {"sampled_log_prob": one.response.log_probs})
        for one in trajectories
    ]
    for rank, batches in enumerate(on_threads(RANKS, deal)):
        expected = [split_for_rank(batch, rank, RANKS) for batch in (whole[:16], [], whole[16:])]
        assert [list(map(contents, batch)) for batch in batches] == [list(map(contents, batch)) for batch in expected]
        own_bytes = 9 * sum(len(sample.response_ids) for batch in batches for sample in batch)
        assert 0 < received[rank] < own_bytes + 6000


def test_what_is_shown_or_saved_goes_to_the_first_rank_alone(received):
    found = on_threads(RANKS, lambda peers: send_to_first(peers, groups_of(peers), lambda group: group.grades))
    assert found == [[graded(position)[1] for position in PROMPTS], [], [], []]
    assert max(received[rank] for rank in range(1, RANKS)) < 6000
