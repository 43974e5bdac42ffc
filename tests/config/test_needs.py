"""An algorithm from outside the package declares its needs in YAML, and the checks and the planning follow them."""

import json

import pytest
import yaml

from launchers.control import grace
from launchers.sweep import comparison
from tests.support import runs
from trainers import launch
from trainers.commands import train
from trainers.config import objective
from trainers.config.errors import ConfigError
from trainers.config.stored import from_dict, to_dict
from trainers.distributed.peers import Peers
from trainers.planning.memory import GIB, estimate
from trainers.planning.run_setup import RunSetup
from trainers.planning.shape import find_shape
from trainers.run import changes

ALGORITHMS = {
    "preferences": {"needs": {"rows": "pairs", "frozen": ["reference"]}},
    "imitation": {"needs": {"rows": "prompts", "frozen": ["teacher"], "sampler": True}},
    "guided": {"needs": {"rows": "demonstrations", "frozen": ["teacher"]}},
    "shorthand": {"kind": "group"},
    "inherited": {"defaults": ["grpo", "_self_"], "kind": "ppo"},
    "both": {"kind": "group", "needs": {"rows": "pairs"}},
    "neither": {},
}
CODE = """
from trainers.algorithms.supervised import Supervised
from trainers.engines.base import Role


class Mine(Supervised):
    def roles(self):
        teacher = Role(lambda: self.context.model.policy(1.0, self.longest, False), trainable=False)
        return super().roles() | {"teacher": teacher}
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conf")
    (folder / "mine.py").write_text(CODE)
    (folder / "algo").mkdir()
    for name, keys in ALGORITHMS.items():
        file = {**keys, "name": name, "_target_": f"{folder}/mine.py:Mine"}
        (folder / "algo" / f"{name}.yaml").write_text(yaml.safe_dump(file))
    return lambda *words: launch.compose_job(launch.parse([f"--config-dir={folder}", "hw=cpu", *words]))


def test_an_algorithm_with_needs_of_its_own_is_trained_and_resumed(job, sft, tmp_path):
    for steps in (1, 2):
        config = job(*sft, "algo=guided", f"train.steps={steps}", f"output_dir={tmp_path}").config
        train.run(config, runs.CPU, Peers(), {})
    assert [row["step"] for row in runs.metrics(tmp_path)] == [1, 2]
    assert json.loads((tmp_path / "checkpoints/step-2/state.json").read_text())["roles"] == ["actor", "teacher"]


@pytest.mark.parametrize(
    ("algorithm", "read", "unread"),
    [
        ("preferences", "data.system_prompt=a data.drop_thinking=true", "rollout.samples=4 algo.kl_coef=1 reward=math"),
        ("imitation", "rollout.samples=1 eval.samples=2", "reward=math algo.kl_coef=1 algo.baseline=leave-one-out"),
        ("shorthand", "algo.baseline=leave-one-out", "algo.gamma=0.5"),
        ("inherited", "algo.gamma=0.5 rollout.samples=1", "algo.baseline=leave-one-out"),
    ],
)
def test_the_needs_decide_which_keys_apply(algorithm, read, unread, job):
    job(f"algo={algorithm}", *read.split())
    for word in unread.split():
        with pytest.raises(ConfigError, match=f"{word.partition('=')[0]} has no effect under algo={algorithm}"):
            job(f"algo={algorithm}", word)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("algo=neither", "algo.needs.rows has no value"),
        ("algo=both", "Set algo.kind=null"),
        ("algo=guided algo.needs.rows=pair", "one of prompts"),
        ("algo=guided algo.needs.trained=[teacher]", "a list that has `actor`"),
        ("algo=guided algo.needs.trained=[actor,teacher]", "names a role twice"),
        ("algo=imitation algo.needs.rows=custom", "no language model to sample from"),
        ("algo=imitation algo.needs.group_baseline=true", "Set algo.needs.sampler and reward too"),
        ("algo=preferences engine=mesh engine.tp=2", "leave them at 1"),
    ],
)
def test_needs_that_cannot_be_met_are_refused(words, message, job):
    with pytest.raises(ConfigError, match=message):
        job(*words.split())


@pytest.mark.parametrize(("algorithm", "kind"), [("grpo", "group"), ("sft", "sft"), ("inherited", "ppo")])
def test_another_key_may_refer_to_the_kind(algorithm, kind, job):
    assert job(f"algo={algorithm}", "wandb.group=${algo.kind}").config.wandb.group == kind


def test_each_frozen_role_is_planned_for(job):
    def planned(algorithm, *more):
        made = job(f"algo={algorithm}", "model=qwen3_8b", "engine=ddp", *more)
        load = RunSetup(made.config, find_shape(made.config.model, False), 1024, 8, "bf16", 80 * GIB)
        return estimate(load, made.config.engine).weights, grace.estimated_bytes(made)

    parameters = 8.19e9
    for algorithm in ("preferences", "imitation"):
        assert planned(algorithm) == pytest.approx((2 * 2 * parameters, (12 + 4) * parameters), rel=0.01)
    # Under LoRA the reference is the actor's own base, and a teacher is another model.
    assert planned("preferences", "model.lora.rank=1")[0] == pytest.approx(2 * parameters, rel=0.01)
    assert planned("imitation", "model.lora.rank=1")[0] == pytest.approx(2 * 2 * parameters, rel=0.01)


def test_a_sweep_ranks_by_what_the_algorithm_measures(job):
    preferences, imitation = (job(f"algo={name}").config for name in ("preferences", "imitation"))
    assert objective.metric(preferences) == objective.metric(imitation) == "eval/loss"
    assert "algo.needs.rows" in comparison.difference([preferences, imitation], "eval/loss", have_run=False)
    terms = comparison.meaning(runs.job("algo=sft").config, "eval/loss")
    in_an_old_study = {key: value for key, value in terms.items() if key != "algo.needs.rows"} | {"algo.kind": "sft"}
    assert comparison.upgraded(in_an_old_study) == terms
    before_any_job = runs.composed("algo=sft", "algo.kind=group")  # as Optuna's direction is resolved
    assert objective.goal(before_any_job) == "maximize"


@pytest.mark.parametrize(("algorithm", "kind"), [("dapo", "group"), ("ppo", "ppo"), ("sft", "sft")])
def test_a_stored_config_with_only_a_kind_is_the_same_run(algorithm, kind):
    config = runs.job(f"algo={algorithm}").config
    stored = to_dict(config)
    del stored["algo"]["needs"], stored["algo"]["policy_loss"], stored["checkpoint"]["best"], stored["callbacks"]
    assert stored["algo"]["kind"] == kind
    assert from_dict(stored) == config
    assert changes.changed(changes.settings(stored), changes.settings(config)) == []
