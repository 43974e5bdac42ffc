"""From scored groups to the mini-batches that each rank trains on."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from trainers.algorithms.context import Context
from trainers.algorithms.losses.aggregation import token_weights
from trainers.algorithms.rl.delivery import PlannedSample, deal_samples
from trainers.algorithms.rl.group import Group
from trainers.config.schema import AlgoConfig, Config
from trainers.data.sample import Sample
from trainers.engines.base import ACTOR, DoesNotFit, Engine
from trainers.models.causal_lm import PolicyOutput
from trainers.planning.fit import remedies

log = logging.getLogger(__name__)


class LocalBatch(list[Sample]):
    """This rank's part of a mini-batch."""

    is_too_large = False  # One of its sequences does not fit the rank's memory.


def plan_samples(group: Group, values: Mapping[str, np.ndarray], algo: AlgoConfig) -> list[PlannedSample]:
    """Return a sample for each trajectory with loss. `values`, such as the advantage, are by episode."""
    samples = []
    for index, (episode, grade) in enumerate(zip(group.episodes, group.grades, strict=True)):
        teaches = grade.has_score if algo.needs_scores else not grade.is_dropped
        if teaches and not (algo.mask_truncated and episode.is_truncated):
            samples += plan_episode(group, index, {name: numbers[index] for name, numbers in values.items()})
    return samples


def plan_episode(group: Group, index: int, values: Mapping[str, float]) -> list[PlannedSample]:
    """Return a sample for each of the episode's trajectories in which the model has drawn a token."""
    sizes = group.episodes[index].sizes
    return [PlannedSample(group, index, number, dict(values)) for number, size in enumerate(sizes) if size.own_tokens]


def make_mini_batches(
    context: Context,
    samples_by_group: Sequence[list[PlannedSample]],
    is_needed: Callable[[PlannedSample], bool] = lambda _: True,
) -> list[LocalBatch]:
    """Return this rank's part of each mini-batch that has any loss, weighted as a part of the whole.

    A sample that is not needed counts in the loss's denominator, and is neither sent nor computed.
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
        samples = list(itertools.chain.from_iterable(samples_by_group[start:stop]))
        if not samples:
            continue
        _assign_weights(samples, config)

        samples = [sample for sample in samples if is_needed(sample)]
        computed_tokens = sum(sample.size.own_tokens for sample in samples)
        for sample in samples:
            sample.values["mean_weight"] = 1 / computed_tokens  # Metrics are means over the tokens that are computed.
        batches.append(samples)

    if samples_by_group and not batches:
        log.warning("No response of a step carries loss, so it trains nothing. See algo.mask_truncated.")
    return [LocalBatch(samples) for samples in deal_samples(context.peers, batches)]


def _assign_weights(samples: Sequence[PlannedSample], config: Config) -> None:
    """Give the samples of a whole mini-batch their `weight`. Those of one episode count as a single sequence."""
    token_counts: Counter[tuple[int, int]] = Counter()
    for sample in samples:
        token_counts[sample.group.position, sample.episode] += sample.size.own_tokens
    weights = token_weights(list(token_counts.values()), config.algo.loss_aggregation, config.rollout.max_new_tokens)
    weight_by_episode = dict(zip(token_counts, weights, strict=True))
    for sample in samples:
        sample.values["weight"] = weight_by_episode[sample.group.position, sample.episode]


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
    own_too_large = {str(index): 1.0 for index, batch in enumerate(batches) if batch.is_too_large}
    too_large = context.peers.all_reduce_dict(own_too_large)
    kept = []
    for index, batch in enumerate(batches):
        if str(index) in too_large:
            engine.skip(ACTOR, "one sequence does not fit a device's memory", f"Try {remedies(context.config)}.")
        else:
            kept.append(batch)
    return kept
