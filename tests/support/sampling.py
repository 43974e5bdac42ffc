"""Requests for the built-in sampler, and a call of it."""

import numpy as np

from tests.support import runs, tiny
from trainers.config.schema import Config, RolloutConfig, TrainConfig
from trainers.rollout.base import Request
from trainers.rollout.builtin import BuiltinSampler

STOPS = frozenset({tiny.EOS})


def requests(lengths=(3, 33, 64, 1, 20), vocabulary=tiny.VOCABULARY):
    return [Request(np.random.default_rng(n).integers(vocabulary, size=n, dtype=np.int32), (0, n)) for n in lengths]


def sample(model, asked, sampling, micro_tokens=4096, **budgets):
    config = Config(rollout=RolloutConfig(**budgets), train=TrainConfig(micro_tokens=micro_tokens))
    with BuiltinSampler(config, runs.CPU).serve(model, lambda: None) as generate:
        groups = dict(generate(asked, sampling))
    return [groups[index] for index in range(len(asked))]


def tokens(groups):
    return [[response.ids.tolist() for response in group] for group in groups]
