"""A config that an older release has stored lacks the newer keys."""

import pytest

from tests.support import runs
from trainers.config.errors import ConfigError
from trainers.config.schema import CheckpointConfig, LoraConfig, TensorBoardConfig
from trainers.config.stored import from_dict, to_dict
from trainers.run import identity


@pytest.fixture
def stored():
    return to_dict(runs.job("algo=sft", "hw.micro_tokens=77", "optim.lr=0.5", "train.micro_tokens=5").config)


def test_a_missing_key_or_block_takes_its_default(stored):
    del stored["hw"]["kernels"], stored["optim"]["betas"], stored["checkpoint"], stored["model"]["lora"]
    del stored["logger"]["tensorboard"]["dir"], stored["engine"]["adjustable"]
    config = from_dict(stored)
    assert config.engine.adjustable == []  # Such a config does not say which keys its user has set.
    assert (config.hw.kernels, config.optim.betas) == ("auto", [0.9, 0.999])
    assert (config.checkpoint, config.model.lora) == (CheckpointConfig(), LoraConfig())
    assert config.logger.tensorboard == TensorBoardConfig()
    del stored["logger"]
    assert from_dict(stored).logger.tensorboard is None


def test_only_a_default_is_read_as_a_reference(stored):
    del stored["optim"]["lr"], stored["train"]["micro_tokens"]
    stored["data"]["system_prompt"] = "${algo.name}"
    config = from_dict(stored)
    assert (config.optim.lr, config.train.micro_tokens, config.data.system_prompt) == (1e-5, 77, "${algo.name}")
    del stored["algo"]["default_lr"]
    assert from_dict(stored).optim.lr == 1e-6


def test_a_missing_key_with_no_default_is_named(stored):
    del stored["engine"]
    with pytest.raises(ConfigError, match=r"lacks engine\.name, which has no default"):
        from_dict(stored)


def test_any_algorithm_may_choose_its_kernels_and_stays_the_same_run():
    custom = ["algo=custom", "model.module._target_=a.B", "data.dataset._target_=a.C"]
    portable = runs.job(*custom, "hw.kernels=portable").config
    assert identity.values(portable) == identity.values(runs.job(*custom).config)
    with pytest.raises(ConfigError, match="one of auto, native, portable"):
        runs.job("hw.kernels=fast")
