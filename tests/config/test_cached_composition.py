"""The tests' own cache of compositions gives what Hydra gives."""

import pytest
from omegaconf import OmegaConf

from tests.support import composition
from trainers.config.loading import arguments, compose


@pytest.mark.parametrize(
    "words",
    [
        ["train.steps=2", "algo=ppo", "algo.gamma=0.5", "train.steps=3", "algo=grpo", "logger=[]"],
        ["evaluate", "hw=cuda8", "hw.env.NAME=a b", "~hw.env.NAME", "model.config.hidden_size=8"],
        ["optim.lr=0.5", "experiment=sft_zero3_multinode", "launcher=local"],
    ],
    ids=" ".join,
)
def test_a_cached_composition_is_hydras_and_leaves_no_trace(words):
    overrides = arguments.parse(words).overrides
    composition.from_cache([*overrides, "seed=7"])
    cached, fresh = composition.from_cache(overrides), composition.from_files(overrides)
    assert OmegaConf.to_container(cached) == OmegaConf.to_container(fresh)
    assert composition.to_config(cached) == compose.to_config(fresh)
