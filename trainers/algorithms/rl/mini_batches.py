"""From scored groups to the mini-batches that each rank trains on."""

import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from trainers.algorithms.context import Context
from trainers.algorithms.losses.aggregation import assign_token_weights
from trainers.algorithms.rl.group import Group
from trainers.data.sample import Sample, split_for_rank
from trainers.engines.base import ACTOR, DoesNotFit, Engine
from trainers.models.causal_lm import PolicyOutput
from trainers.planning.fit import remedies

log = logging.getLogger(__name__)


class LocalBatch(list[Sample]):
    """This rank's part of a mini-batch."""

    is_too_large = False  # One of its sequences does not fit the rank's memory.


def make_samples(group: Group, values: Mapping[str, np.ndarray], mask_truncated: bool) -> list[Sample]:
    """Return a sample for each trajectory. `values`, such as the advantage, have one number for each episode."""
    samples = []
    for index, (episode, grade) in enumerate(zip(group.episodes, group.grades, strict=True)):
        is_excluded = not grade.has_score or (mask_truncated and episode.last.response.truncated)
        for trajectory in episode.trajectories:
            # What a tool or an environment has added carries no loss.
            loss_mask = trajectory.is_own & (not is_excluded)
            sample = Sample(trajectory.prompt_ids, trajectory.response.ids, loss_mask, episode=(group.position, index))
            sample.values["sampled_log_prob"] = trajectory.response.log_probs
            for name, numbers in values.items():
                sample.fill(name, numbers[index])
            samples.append(sample)
    return samples


def make_mini_batches(
    context: Context,
    samples_by_group: Sequence[list[Sample]],
    is_needed: Callable[[Sample], bool] = lambda _: True,
) -> list[LocalBatch]:
    """Return this rank's part of each mini-batch that has any loss, weighted as a part of the whole.

    A sample that is not needed counts in the loss's denominator, and is not computed.
    """
    config = context.config
    size = config.train.mini_batch_size or config.train.batch_size
    count = len(samples_by_group)
    starts = list(range(0, count, size))
    if config.rollout.step_tokens:  # The number of groups varies, and a few left over would make a noisy update.
        updates = math.ceil(config.train.batch_size / size)
        starts = [count * update // updates for update in range(updates)]

    batches = []
    for start, stop in itertools.pairwise([*starts, count]):
        groups = samples_by_group[start:stop]
        samples = [sample for group in groups for sample in group if sample.loss_mask.any()]
        if not samples:
            continue
        assign_token_weights(samples, config.algo.loss_aggregation, config.rollout.max_new_tokens)

        samples = [sample for sample in samples if is_needed(sample)]
        computed_tokens = sum(sample.loss_mask.sum() for sample in samples)
        for sample in samples:
            sample.fill("mean_weight", 1 / computed_tokens)  # Metrics are means over the tokens that are computed.
        batches.append(LocalBatch(split_for_rank(samples, context.peers.rank, context.peers.size)))

    if samples_by_group and not batches:
        log.warning("No response of a step carries loss, so it trains nothing. See algo.mask_truncated.")
    return batches


def store_outputs(
    context: Context, engine: Engine, batches: Sequence[LocalBatch], *, role: str, name: str, phase: str
) -> None:
    """Run a role's model without a gradient, and keep its log-probs or values in the samples under `name`."""
    # Each batch goes alone, and so in the packs of its update. Then rounding never moves a ratio away from 1.
    for batch in batches:
        context.peers.stop_if_asked()
        with context.timer(phase):
            try:
                for pack, output in engine.infer(role, batch):
                    pack.set_values(name, output.log_probs if isinstance(output, PolicyOutput) else output)
            except DoesNotFit:
                batch.is_too_large = True


def drop_too_large(context: Context, engine: Engine, batches: Sequence[LocalBatch]) -> list[LocalBatch]:
    """Return the batches whose outputs every rank could store. The others count as skipped updates."""
    context.peers.barrier()
    flags_by_rank = context.peers.all_gather_object([batch.is_too_large for batch in batches])
    kept = []
    for batch, flags in zip(batches, zip(*flags_by_rank, strict=True), strict=True):
        if any(flags):
            engine.skip(ACTOR, "one sequence does not fit a device's memory", f"Try {remedies(context.config)}.")
        else:
            kept.append(batch)
    return kept
