"""What a config trains does not depend on how many ranks run it, or on any memory budget."""

import shutil

import pytest

from tests.support import modules, runs, tiny

PPO = ["algo=ppo", "algo.critic_lr=1e-2"]
CASES = {
    "dapo": [],
    "grpo with mini-batches and epochs": ["algo=grpo", "train.mini_batch_size=2", "algo.epochs_per_rollout=2"],
    "dropped groups": [runs.reward("some_constant"), "train.batch_size=2"],
    "short and empty batches": [
        *(runs.reward("some_constant"), "train.batch_size=2", "algo.max_sampling_rounds=1", "data.shuffle=false")
    ],
    "a rank with no prompt and no sample": ["algo=grpo", "train.batch_size=1", "rollout.samples=2"],
    "long responses, masked and evaluated": [
        *("rollout.max_new_tokens=40", "algo.mask_truncated=true", "rollout.top_p=0.9", runs.HELD_OUT)
    ],
    "ppo": [*PPO, "train.mini_batch_size=2", "algo.kl_coef=0.1", "algo.kl_target=0.01", "algo.kl_horizon=50"],
    "ppo with one sample": [
        *PPO,
        "train.batch_size=1",
        "rollout.samples=1",
        "algo.loss_aggregation=seq-mean-token-mean",
    ],
    "ppo with LoRA and a reward model": [*PPO, "model.lora.rank=2", "reward=model", "reward.path=SCORER"],
    "ppo summed over tokens": [*PPO, "algo.loss_aggregation=seq-mean-token-sum", "algo.kl_coef=0", "train.steps=2"],
    "a reward that fails": [runs.reward("fussy"), "reward.max_failed=0.9", runs.HELD_OUT],
    "partial rollouts to the end of the data": [
        *("algo=dr_grpo", "rollout.max_new_tokens=20", "rollout.step_tokens=8", "train.steps=null", "train.epochs=1")
    ],
    "dr_grpo": ["algo=dr_grpo"],
    "rloo": ["algo=rloo"],
    "gspo": ["algo=gspo", "train.mini_batch_size=2"],
    "sft": ["algo=sft", "train.batch_size=5", runs.HELD_OUT, "data.workers=1"],
    "sft of one row with LoRA": ["algo=sft", "train.batch_size=1", "model.lora.rank=2"],
    "custom": ["algo=custom", f"data.dataset._target_={runs.module('Noisy')}"],
    "custom, iterable": ["algo=custom", f"data.dataset._target_={runs.module('Flowing')}", "data.workers=1"],
    "experts": ["model.path=MOE", "model.gradient_checkpointing=true"],
    "the plain path": ["model.path=MAMBA", "train.steps=2"],
}
# Each budget of the last two is smaller than one group.
LAYOUTS = {
    "1 rank, small packs": (1, ["train.micro_tokens=48"]),
    "1 rank, least budgets": (1, ["train.micro_tokens=1", "rollout.kv_tokens=1", "rollout.max_sequences=3"]),
    "2 ranks, portable kernels": (2, ["hw.kernels=portable"]),
    "3 ranks, small budgets": (3, ["train.micro_tokens=20", "rollout.kv_tokens=96"]),
}
# Three ranks with small budgets take every case. Each other layout takes those that it puts to a test of its own,
# and the rest under `-m slow`.
ONLY = {
    "1 rank, small packs": ["dapo", "gspo", "sft"],
    "1 rank, least budgets": [
        "dapo",
        "dropped groups",
        "long responses, masked and evaluated",
        "ppo",
        "ppo with LoRA and a reward model",
        "gspo",
        "sft",
        "experts",
        "the plain path",
    ],
    "2 ranks, portable kernels": [
        "grpo with mini-batches and epochs",
        "short and empty batches",
        "a rank with no prompt and no sample",
        "ppo",
        "sft",
        "custom",
        "custom, iterable",
        "experts",
    ],
}


@pytest.fixture(scope="module")
def cases(common, small, reward_model, tmp_path_factory):
    paths = {
        "model.path=MOE": f"model.path={tiny.save(tmp_path_factory.mktemp('moe'), 'qwen3_moe')}",
        "model.path=MAMBA": f"model.path={tiny.save(tmp_path_factory.mktemp('mamba'), 'mamba')}",
        "reward.path=SCORER": f"reward.path={reward_model}",
    }

    def base(overrides):
        if "algo=custom" in overrides:
            return [*modules.SETTINGS, f"data.eval_dataset._target_={runs.module('Noisy')}"]
        return (
            common if "algo=sft" in overrides else [*small, *["reward.function=null"] * ("reward=model" in overrides)]
        )

    return {case: [*base(own), *(paths.get(item, item) for item in own)] for case, own in CASES.items()}


@pytest.fixture(scope="module")
def expected(cases, tmp_path_factory):
    return {case: runs.here(tmp_path_factory.mktemp("one"), *overrides) for case, overrides in cases.items()}


def applicable(budgets, overrides):
    if "algo=custom" in overrides:
        return []
    return [budget for budget in budgets if "algo=sft" not in overrides or not budget.startswith("rollout.")]


def selections():
    for layout, (ranks, _) in LAYOUTS.items():
        marks = [pytest.mark.launch] if ranks > 1 else []
        yield pytest.param(layout, ONLY.get(layout, list(CASES)), marks=marks, id=layout)
        if layout in ONLY:
            rest = [case for case in CASES if case not in ONLY[layout]]
            yield pytest.param(layout, rest, marks=[*marks, pytest.mark.slow], id=f"{layout}, the other cases")


@pytest.mark.parametrize(("layout", "chosen"), list(selections()))
def test_samples_metrics_and_weights_are_the_same(layout, chosen, cases, expected, tmp_path, subtests):
    ranks, budgets = LAYOUTS[layout]
    folders = {case: tmp_path / case for case in chosen}
    planned = {folder: [*cases[case], *applicable(budgets, cases[case])] for case, folder in folders.items()}
    if ranks > 1:
        runs.on_ranks(ranks, planned)
    else:
        for folder, overrides in planned.items():
            runs.here(folder, *overrides)

    for case, folder in folders.items():
        with subtests.test(case):
            assert runs.metrics(folder)[-1]["world_size"] == ranks
            assert max(row.get("grad_norm", 0) for row in runs.metrics(expected[case])) > 0.01
            runs.assert_same(folder, expected[case])


@pytest.mark.launch
def test_ranks_resume_and_stop_together(small, expected, tmp_path):
    resumed, stopped = tmp_path / "resumed", tmp_path / "stopped"
    shutil.copytree(runs.here(tmp_path / "begun", *small, "train.steps=1"), resumed)
    planned = {
        resumed: [*small],
        stopped: [*small, runs.reward("constant")],
    }
    runs.on_ranks(2, planned)
    runs.assert_same(resumed, expected["dapo"])
    assert ["too hard or too easy" in path.read_text() for path in stopped.glob("error-*")] == [True, True]
