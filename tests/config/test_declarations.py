"""What follows from a key's one declaration."""

import pytest

from tests.support import runs
from trainers.config import inputs
from trainers.config.errors import ConfigError
from trainers.config.loading.usage import usage
from trainers.config.schema import KEYS
from trainers.run import identity

# Checkpoints have stored these by name.
STORED_IDENTITY = """
    algo.name algo._target_ algo.critic_path optim.name seed model.path model.tokenizer model.shape model.config
    model.quantize model.module model.weights model.revision model.resize_embeddings model.lora.rank model.lora.alpha
    model.lora.targets model.lora.init model.lora.train_embeddings data.source data.repo data.subset data.train
    data.dataset data.shuffle data.split data.system_prompt
"""


def test_no_stored_identity_key_is_lost():
    assert set(STORED_IDENTITY.split()) <= set(identity.KEYS)


def test_each_key_is_described_and_refers_to_real_keys():
    for declared in KEYS.values():
        assert declared.description.endswith(".") and "|" not in declared.description, declared.name
        others = [declared.at_most, *(condition.waived_by for condition in declared.requires)]
        assert all(name in KEYS for name in others if name), declared.name


def test_help_explains_a_key_or_a_block():
    gamma = "algo.gamma\n  The discount for each token. It must be from 0 to 1. It needs a critic."
    assert usage(["--help", "algo.gamma"]) == gamma
    assert (
        "model.lora.alpha\n" in usage(["-h", "model.lora"]) and "model.path" not in usage(["-h", "model.lora"]).split()
    )
    assert "Common keys" in usage(["train", "--help"]) and "train.batch_size" in usage(["--help"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("algo.policy_loss=cisp", "it must be clip, cispo, FILE.py:NAME"),
        ("algo.advantage=my.py", "it must be FILE.py:NAME"),
        ("algo.entropy_coef=-1", "it must be 0 or more"),
        ("algo=sft algo.entropy_coef=1", "no effect under algo=sft"),
        ("algo=ppo algo.advantage=my.py:f", "no effect under algo=ppo"),
        ("algo.advantage=my.py:f algo.scale_advantages=false", "no effect without the built-in advantages"),
        ("algo.policy_loss=cispo algo.clip_low=0.1", "no effect without algo.policy_loss=clip"),
        ("checkpoint.best=loss", "begins with eval/"),
        ("checkpoint.best=eval/mine", "Add checkpoint.best_goal"),
        ("checkpoint.best=eval/reward data.eval=null", "no effect without data.eval"),
        ("checkpoint.best_goal=maximize", "no effect without checkpoint.best"),
        ("callbacks=[my.py]", "a list of FILE.py:NAME"),
        ("preview callbacks=[my.py:A]", "no effect without the `train` command"),
    ],
)
def test_a_mistake_with_users_code_or_the_best_model_is_refused(words, message):
    with pytest.raises(ConfigError, match=message):
        runs.job(*words.split())


def test_a_presets_keys_yield_to_users_functions():
    runs.job("algo=rloo", "algo.advantage=<python-0a1b>:f", "algo.options.scale=2")
    runs.job("algo=dapo", "algo.policy_loss=cispo", "algo.clip_high=4")
    runs.job("algo.policy_loss=my.py:f", "algo.clip_low=0.1", "algo.options.scale=2")


def test_nodes_must_have_a_callbacks_file_and_a_resume_ignores_it(tmp_path):
    (tmp_path / "my.py").write_text("# mine")
    first, second, loss = (f"{tmp_path}/my.py:{name}" for name in ("A", "B", "loss"))
    config = runs.job(f"callbacks=[{first},{second},<python>:C]", f"algo.policy_loss={loss}").config
    assert config.callbacks == [first, second, "<python>:C"]
    assert set(inputs.digests(config)) == {f"callbacks={first}", f"callbacks={second}", f"algo.policy_loss={loss}"}
    with_callbacks = identity.of(config)
    config.callbacks = []
    assert with_callbacks == identity.of(config)
