"""Context and expert parallelism, LoRA under tp and sharded nf4 give the weights of one process, on real ranks."""

import shutil

import pytest

from tests.support import runs, tiny
from trainers.config.errors import ConfigError

UNEVEN = "train.micro_tokens=12"
CHECKPOINTED = "model.gradient_checkpointing=true"
PPO = ["algo=ppo", "algo.critic_lr=1e-2", "algo.kl_coef=0.1"]
NF4 = ["model.quantize=nf4", "model.lora.rank=2"]
# A case is a base, the family of its model, and its own keys.
CASES = {
    "sft": ("sft", "llama", ["train.batch_size=5", runs.HELD_OUT]),
    "one row": ("sft", "llama", ["train.batch_size=1", CHECKPOINTED]),
    "pretrain": ("pretrain", "qwen3", ["data.max_length=37"]),
    "windows and soft caps": ("sft", "gemma2_soft_caps", []),
    "a head with a bias": ("sft", "phi_head_bias", []),
    "sinks and experts": ("sft", "gpt_oss_sinks", []),
    "experts": ("sft", "qwen3_moe", ["train.batch_size=5", CHECKPOINTED, runs.HELD_OUT]),
    "shared experts": ("sft", "qwen2_moe_window_in_mask", []),
    "experts with no token": ("sft", "sparse", ["train.batch_size=1"]),
    "experts under Muon": ("sft", "qwen3_moe", ["optim=muon", "optim.lr=1e-3"]),
    "grpo": ("rl", "llama", ["algo=grpo", "train.mini_batch_size=2", "algo.entropy_coef=0.1"]),
    "ppo with experts": ("rl", "qwen3_moe", PPO),
    "dpo": ("dpo", "llama", []),
    "reward model": ("reward_model", "llama", []),
    "LoRA": ("sft", "qwen3", ["model.lora.rank=2", "train.batch_size=5", CHECKPOINTED]),
    "LoRA with experts": ("sft", "qwen3_moe", ["model.lora.rank=2"]),
    "LoRA with embeddings": ("dpo", "llama", ["model.lora.rank=2", "model.lora.train_embeddings=true"]),
    "nf4": ("dpo", "llama", [*NF4, CHECKPOINTED]),
    "nf4 of Conv1D": ("sft", "gpt2", NF4),
    "nf4 in PPO": ("rl", "llama", [*NF4, *PPO]),
}
TRIALS = {
    2: [
        *((case, "cp=2") for case in ("sft", "windows and soft caps", "sinks and experts", "grpo", "reward model")),
        *((case, "ep=2") for case in ("experts", "sinks and experts", "shared experts", "LoRA with experts")),
        ("ppo with experts", "cp=2 ep=2"),
        *((case, "tp=2") for case in ("LoRA", "LoRA with embeddings", "windows and soft caps", "a head with a bias")),
        ("LoRA", "tp=2 sp=true"),
        *((case, layout) for case in ("nf4", "nf4 in PPO") for layout in ("zero3", "")),
        ("nf4 of Conv1D", "zero3"),
        ("nf4", "pp=2"),
    ],
    4: [
        ("one row", "cp=4"),  # It has fewer key-value heads than ranks.
        *((case, "cp=2") for case in ("pretrain", "grpo", "dpo")),
        ("sft", "cp=2 tp=2"),
        ("pretrain", "cp=2 tp=2 sp=true"),
        ("sft", "cp=2 pp=2"),
        ("LoRA", "cp=2 tp=2 sp=true"),
        ("LoRA", "tp=2"),
        *((case, "ep=2") for case in ("experts", "experts under Muon", "ppo with experts")),
        ("experts with no token", "ep=4"),
        ("experts", "ep=2 tp=2"),
        ("experts", "ep=2 tp=2 sp=true"),
        ("experts", "ep=2 pp=2"),
        ("experts", "ep=4 cp=2"),
    ],
}


def engine(layout):
    if layout == "zero3":
        return ["engine=zero3"]
    return ["engine=mesh", *(f"engine.{word}" for word in layout.split())]


@pytest.fixture(scope="module")
def cases(common, small, sft, on_preferences, tmp_path_factory):
    bases = on_preferences | {"sft": sft, "rl": small, "pretrain": [*common, "algo=pretrain"]}
    models = {"sparse": tiny.save(tmp_path_factory.mktemp("model"), "qwen3_moe", num_experts=32, num_experts_per_tok=1)}
    for family in {family for _, family, _ in CASES.values()} - models.keys():
        models[family] = tiny.save(tmp_path_factory.mktemp("model"), family)
    return {
        case: [*bases[base], f"model.path={models[family]}", "train.steps=2", UNEVEN, *words]
        for case, (base, family, words) in CASES.items()
    }


@pytest.fixture(scope="module")
def expected(cases, tmp_path_factory):
    return {case: runs.here(tmp_path_factory.mktemp("one"), *words) for case, words in cases.items()}


@pytest.fixture(scope="module")
def actual(cases, tmp_path_factory):
    folders = {}
    for ranks, trials in TRIALS.items():
        own = {(ranks, *trial): tmp_path_factory.mktemp("mesh") for trial in trials}
        runs.on_ranks(ranks, {folder: [*cases[case], *engine(layout)] for (_, case, layout), folder in own.items()})
        folders |= own
    return folders


@pytest.mark.launch
@pytest.mark.parametrize(("ranks", "case", "layout"), [(ranks, *one) for ranks in TRIALS for one in TRIALS[ranks]])
def test_each_layout_trains_what_one_process_does(ranks, case, layout, actual, expected):
    folder = actual[ranks, case, layout]
    assert not [path.read_text() for path in folder.glob("error-*")]
    runs.assert_same(folder, expected[case])


@pytest.mark.launch
@pytest.mark.parametrize("layout", ["ep=2", "ep=2 tp=2 sp=true", "ep=4 cp=2"])
def test_one_process_resumes_what_the_ranks_have_saved(layout, actual, cases, tmp_path):
    resumed = shutil.copytree(actual[4, "experts", layout], tmp_path / "resumed")
    runs.here(resumed, *cases["experts"], "train.steps=4")
    whole = runs.here(tmp_path / "whole", *cases["experts"], "train.steps=4", "eval.every=2")
    runs.assert_same(resumed, whole)


@pytest.mark.parametrize(
    ("case", "words", "message"),
    [
        ("sft", ["engine.cp=2", "hw.devices=3"], "engine.cp=2 does not divide the 3 data-parallel ranks"),
        ("sft", ["engine.cp=3", "hw.devices=3"], "does not divide the model's 4 attention heads"),
        ("sft", ["engine.cp=4", "engine.tp=2", "hw.devices=8"], "2 attention heads on each tensor rank"),
        ("sft", ["engine.ep=2", "hw.devices=2"], "engine.ep needs a mixture of experts"),
        ("experts", ["engine.ep=3", "hw.devices=3"], "does not divide the model's 4 experts"),
        ("nf4", ["engine.tp=2", "hw.devices=2"], "cannot split quantized layers"),
    ],
)
def test_a_mesh_that_does_not_fit_the_model_is_refused_before_any_launch(case, words, message, cases):
    with pytest.raises(ConfigError, match=message):
        runs.previewed(*cases[case], "engine=mesh", *words)
