"""Every engine trains what one process does, with real DeepSpeed and real ranks on gloo."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import chat_base, modules, runs, tiny
from trainers.config.errors import ConfigError
from trainers.data.corpus.indexed import write_indexed

pytestmark = pytest.mark.launch

# Packs so small that ranks have different numbers of them.
UNEVEN = "train.micro_tokens=24"
COUNTING = "algo._target_=tests.support.engines.Counting"
CASES = {
    "sft": ["SFT", "train.batch_size=5", UNEVEN, runs.HELD_OUT, "eval.every=1", "optim.weight_decay=0.1"],
    "dapo": ["RL", UNEVEN, "train.mini_batch_size=2", "model.gradient_checkpointing=true"],
    "ppo": [
        "RL",
        "algo=ppo",
        "algo.critic_lr=1e-2",
        "algo.kl_coef=0.1",
        UNEVEN,
        "rollout.offload=true",
        "train.steps=2",
    ],
    "lora, with a new token": [
        *("RL", "algo=grpo", "model.lora.rank=2", "model.gradient_checkpointing=true", "rollout.offload=true"),
        "NEW_TOKEN",
    ],
    "lora, with the embeddings": ["SFT", "model.path=QWEN", "model.lora.rank=2", "model.lora.train_embeddings=true"],
    "unused experts, and an idle rank": ["SFT", "model.path=MOE", "train.batch_size=1"],
    "no advantage anywhere": [
        "RL",
        "algo=dr_grpo",
        runs.reward("some_constant"),
        "train.batch_size=1",
        "data.shuffle=false",
    ],
    "own module": ["OWN", f"model.module._target_={runs.module('Choosing')}", "eval.max_rows=5"],
    "own module, from a file and in blocks": ["OWN", "STACK", "eval.max_rows=5"],
}
ENGINES = {
    "zero1": ["engine=zero1"],
    "zero2": ["engine=zero2"],
    "zero3": ["engine=zero3"],
    "mesh": ["engine=mesh"],
}
# Stages 1 and 2 share our code, and differ in when DeepSpeed reduces, which matters where ranks' passes differ.
ZERO1_CASES = ["sft", "lora, with a new token", "unused experts, and an idle rank", "own module"]
PAIRS = [(engine, case) for engine in ENGINES for case in (ZERO1_CASES if engine == "zero1" else CASES)]
OFFLOADED = {f"zero{stage}": [f"engine=zero{stage}", "engine.offload=true"] for stage in (1, 2, 3)}
MESH = ["engine=mesh", "engine.tp=2", "engine.sp=true"]
MESHES = {
    "tp 2 x pp 2 with sp, tied": ("sft", [*MESH, "engine.pp=2"]),
    "tp 2 x pp 2 with sp, from scratch": ("pretrain", [*MESH, "engine.pp=2"]),
    "tp 2 x dp 2": ("qwen3", ["engine=mesh", "engine.tp=2"]),
    "tp 2 with sp x dp 2": ("qwen3", MESH),
    "tp 2 with sp x dp 2, experts": ("unused experts, and an idle rank", MESH),
    "pp 2 x dp 2, tied": ("sft", ["engine=mesh", "engine.pp=2"]),
    "pp 2 x dp 2, LoRA": ("sft with LoRA", ["engine=mesh", "engine.pp=2"]),
    "pp 4, in two rounds": ("many passes", ["engine=mesh", "engine.pp=4"]),
    "zero3": ("one step of dapo", ["engine=zero3"]),
}
MORE_CASES = {
    "qwen3": ["SFT", "model.path=QWEN", "train.batch_size=5", UNEVEN, "model.gradient_checkpointing=true"],
    "sft with LoRA": ["SFT", "model.lora.rank=2", "train.batch_size=5", UNEVEN, "NEW_TOKEN"],
    "one step of dapo": [*CASES["dapo"], "train.steps=1"],
    "pretrain": ["PRETRAIN", runs.HELD_OUT],
    "many passes": ["PRETRAIN", "train.batch_size=35", "train.steps=1"],
    "wide": ["SFT", "model.path=WIDE", "optim.max_grad_norm=0"],
}
# As the examples of transformers have it.
USERS_JSON = {
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}},
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 500,
        "stage3_param_persistence_threshold": "auto",
        "sub_group_size": 1e3,
    },
    **dict.fromkeys(["gradient_accumulation_steps", "gradient_clipping", "train_batch_size"], "auto"),
}


@pytest.fixture(scope="module")
def cases(common, small, sft, model_folder, tmp_path_factory):
    def saved(case, **changes):
        return [f"model.path={tiny.save(tmp_path_factory.mktemp('model'), case, **changes)}"]

    shape = [f"model.config.{key}" for key in ("hidden_size=32", "intermediate_size=48", "initializer_range=0.2")]
    words = {
        "SFT": sft,
        "RL": small,
        "OWN": [
            *modules.SETTINGS,
            *(f"data.{key}._target_={runs.module('Noisy')}" for key in ("dataset", "eval_dataset")),
        ],
        "STACK": modules.save_stack(tmp_path_factory.mktemp("stack") / "start.safetensors"),
        "PRETRAIN": [
            *common[1:],
            "algo=pretrain",
            f"model.tokenizer={model_folder}",
            "data.max_length=15",
            UNEVEN,
            *shape,
        ],
        "NEW_TOKEN": chat_base.with_new_token(tmp_path_factory.mktemp("tokenizer")),
        "model.path=MOE": saved("qwen3_moe", num_experts=32, num_experts_per_tok=1),
        "model.path=QWEN": saved("qwen3", attention_bias=True),
        "model.path=WIDE": saved("llama", hidden_size=64, intermediate_size=128),
    }
    return {
        case: [word for item in own for word in words.get(item, [item])] for case, own in (CASES | MORE_CASES).items()
    }


@pytest.fixture(scope="module")
def expected(cases, tmp_path_factory):
    return {case: runs.here(tmp_path_factory.mktemp("one"), *overrides) for case, overrides in cases.items()}


def column(folder, name):
    return [row[name] for row in runs.metrics(folder) if row["step"]]


def zero2_runs(root, cases):
    """Return runs with what ZeRO-2 does only on an accelerator, or with billions of parameters."""
    (root / "overlap.json").write_text(
        json.dumps({"zero_optimization": {"overlap_comm": True, "reduce_bucket_size": 500}})
    )
    eight_bits = [*cases["wide"], "engine=zero2", "optim=adamw_8bit", COUNTING]
    split = [*eight_bits, "engine._target_=tests.support.engines.SmallPartitions"]
    return {
        root / "overlap": [*cases["sft"], "engine=zero2", f"engine.deepspeed_json={root}/overlap.json"],
        root / "split": split,
        (root / "split, resumed", "first"): [*split, "train.steps=2"],
        root / "split, resumed": split,
        root / "too large": [*eight_bits, "engine._target_=tests.support.engines.TinyPartitions"],
    }


def router_runs(root, cases):
    """Return runs in bf16 of a family that keeps its routers' biases in fp32. A shift of all biases changes nothing."""
    experts = {"moe_num_experts": 8, "moe_k": 2, "moe_intermediate_size": 16, "moe_layer_start_index": 0}
    sizes = {"vocab_size": tiny.VOCABULARY, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = AutoConfig.for_model("ernie4_5_moe", initializer_range=0.2, eos_token_id=tiny.EOS, **sizes, **experts)
    planned = {}
    for shift in (0, 100):
        torch.manual_seed(0)
        stock, model = AutoModelForCausalLM.from_config(config), root / f"biases near {shift}"
        for name, parameter in stock.named_parameters():
            if name.endswith("e_score_correction_bias"):
                parameter.data = shift + 0.1 * torch.randn_like(parameter)
        stock.save_pretrained(model)
        tiny.tokenizer().save_pretrained(model)
        words = [*cases["sft"], f"model.path={model}", "train.precision=bf16", "train.steps=1"]
        planned |= {model / engine: [*words, f"engine={engine}"] for engine in ("zero2", "zero3")}
    planned[model / "lora"] = [*words, "engine=zero2", "model.lora.rank=2"]
    planned[model / "offload"] = [*words, *OFFLOADED["zero3"]]
    planned[model / "mesh"] = [*words, "engine=mesh"]
    return planned


@pytest.fixture(scope="module")
def on_two(cases, tmp_path_factory):
    """The folder of all runs on two ranks. Later ones go on from copies of earlier ones."""
    root = tmp_path_factory.mktemp("two")
    (root / "users.json").write_text(json.dumps(USERS_JSON))
    planned = {root / engine / case: [*cases[case], *ENGINES[engine]] for engine, case in PAIRS}
    for engine in ("zero3", "mesh"):
        planned[root / engine / "own module, from a file and in blocks"].append("model.blocks=[Block]")
    planned |= {root / engine / "offload": [*cases["sft"], *own] for engine, own in OFFLOADED.items()}
    planned[root / "json"] = [*cases["sft"], "engine=zero3", f"engine.deepspeed_json={root}/users.json"]
    planned[root / "auto"] = [*cases["sft"], "hw.memory_gib=0.001"]
    for engine, own in ENGINES.items():
        planned[root / engine / "bf16"] = [*cases["sft"], *own, "train.precision=bf16"]
        planned[root / engine / "fp16"] = [*cases["sft"], *own, "train.precision=fp16"]
        eight_bits = [*cases["wide"], *own, "optim=adamw_8bit", COUNTING]
        planned[root / engine / "8-bit"] = eight_bits
        planned[root / engine / "8-bit, resumed", "first"] = [*eight_bits, "train.steps=2"]
        planned[root / engine / "8-bit, resumed"] = eight_bits
        runs.here(root / engine / "from one rank", *cases["ppo"], "train.steps=1")
        planned[root / engine / "from one rank"] = [*cases["ppo"], *own]
        planned[root / engine / "to one rank"] = [*cases["ppo"], *own, "train.steps=1"]
    planned |= zero2_runs(root, cases) | router_runs(root, cases)
    runs.on_ranks(2, planned)
    return root


@pytest.fixture(scope="module")
def on_four(cases, model_folder, rows_file, tmp_path_factory):
    root = tmp_path_factory.mktemp("four")
    planned = {root / name: [*cases[case], *own] for name, (case, own) in MESHES.items()}
    counted = [*cases["sft"], COUNTING]
    planned[root / "resumed", "first"] = [*counted, *MESH, "engine.pp=2", "train.steps=1"]
    planned[root / "resumed", "second"] = [*counted, "engine=zero2", "train.steps=2"]
    planned[root / "resumed"] = [*counted, *MESH, "engine.pp=2"]
    scaled = ["hw=cpu", "launcher=local", "train.steps=2", "train.batch_size=4", "checkpoint.every=0"]
    splits = dict.fromkeys(["train", "test"], runs.lines(rows_file))
    on_gsm8k = [f"model.path={model_folder}", f"data.repo={tiny.write_repository(root / 'gsm8k', splits)}"]
    write_indexed(root / "corpus", ((np.arange(5, 20), True) for _ in range(40)), tiny.VOCABULARY)
    recipes = {
        "sft_zero3_multinode": [*on_gsm8k, "data.max_length=64", "data.workers=1"],
        "grpo_qwen25_7b_ascend": [*on_gsm8k, "rollout.max_new_tokens=8", "reward=python", runs.reward("digits")],
        "pretrain_llama7b_dtk": [
            "model=llama_tiny",
            f"model.tokenizer={model_folder}",
            f"data.train={root}/corpus",
            "data.max_length=16",
            "hw.peak_tflops=1",  # Measuring it takes a CPU without bf16 several seconds on each rank.
        ],
    }
    planned |= {root / name: [f"experiment={name}", *scaled, *own] for name, own in recipes.items()}
    runs.on_ranks(4, planned)
    return root


@pytest.mark.parametrize(("engine", "case"), PAIRS)
def test_loss_norm_and_weights_are_those_of_one_process(engine, case, on_two, expected):
    assert max(row.get("grad_norm", 0) for row in runs.metrics(expected[case])) > 0.01
    assert runs.config(on_two / engine / case)["engine"]["name"] == engine
    runs.assert_same(on_two / engine / case, expected[case])


@pytest.mark.parametrize("name", [*(f"{engine}/offload" for engine in OFFLOADED), "json", "overlap", "auto"])
def test_offload_a_users_json_and_auto_change_nothing(name, on_two, expected):
    assert runs.config(on_two / name)["engine"]["name"].startswith("zero") or name == "auto"
    runs.assert_same(on_two / name, expected["sft"])


@pytest.mark.parametrize("name", MESHES)
def test_four_ranks(name, on_four, expected):
    assert runs.metrics(on_four / name)[-1]["world_size"] == 4
    runs.assert_same(on_four / name, expected[MESHES[name][0]])


def test_a_run_goes_from_a_mesh_to_zero_and_back(on_four, expected):
    runs.assert_same(on_four / "resumed", expected["sft"])
    assert column(on_four / "resumed", "timing/steps_of_this_start") == [1, 1, 1]
    model = AutoModelForCausalLM.from_pretrained(on_four / "resumed" / "final")
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("engine", ENGINES)
def test_a_run_goes_from_one_rank_to_two_and_back(engine, on_two, cases, expected):
    runs.assert_same(on_two / engine / "from one rank", expected["ppo"])
    runs.assert_same(runs.here(on_two / engine / "to one rank", *cases["ppo"]), expected["ppo"])
    assert column(on_two / engine / "from one rank", "world_size") == [1, 2]
    assert column(on_two / engine / "to one rank", "world_size") == [2, 1]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("engine", ENGINES)
def test_16_bits_follow_fp32_over_fp32_masters(engine, precision, on_two, expected):
    folder = on_two / engine / precision
    for row, wanted in zip(runs.results(folder), runs.results(expected["sft"]), strict=True):
        assert row == pytest.approx(wanted, rel=0.05) and row != wanted
    assert all((tensor != tensor.bfloat16()).float().mean() > 0.9 for tensor in runs.weights(folder).values())


@pytest.mark.parametrize("engine", ENGINES)
def test_8_bit_moments_follow_adamw_and_resume_only_as_they_were_laid_out(engine, on_two, cases, expected):
    folder = on_two / engine / "8-bit"
    losses = [[row["loss"] for row in runs.metrics(one)] for one in (folder, expected["wide"])]
    assert losses[0] == pytest.approx(losses[1], rel=0.05) and losses[0] != losses[1]
    runs.assert_same(on_two / engine / "8-bit, resumed", folder, tolerance=0)
    assert column(on_two / engine / "8-bit, resumed", "timing/steps_of_this_start") == [1, 2, 1]
    with pytest.raises(ConfigError, match=f"laid out for engine={engine} .*on 2 ranks, which cannot be resharded"):
        runs.here(folder, *cases["wide"], "optim=adamw_8bit", COUNTING, "train.steps=4")


def test_biases_that_need_fp32_keep_it_or_are_refused(on_two):
    small, large = on_two / "biases near 0", on_two / "biases near 100"
    assert column(large / "zero3", "loss") == pytest.approx(column(small / "zero3", "loss"), abs=1e-4)
    assert column(small / "zero2", "loss") == pytest.approx(column(small / "zero3", "loss"), rel=0.01)
    for name in ("zero2", "lora", "offload", "mesh"):
        assert "e_score_correction_bias need fp32" in (large / name / "error-0.txt").read_text()


def test_no_partition_is_too_large_for_8_bit_moments(on_two):
    sizes = json.loads((on_two / "split" / "partitions-0.json").read_text())
    assert max(sizes) <= 10_000 < sum(sizes) / 2
    # The blocks of the moments begin elsewhere, so they are rounded otherwise.
    losses = [[row["loss"] for row in runs.metrics(on_two / name)] for name in ("split", "zero2/8-bit")]
    assert losses[0] == pytest.approx(losses[1], rel=2e-3)
    runs.assert_same(on_two / "split, resumed", on_two / "split", tolerance=0)
    assert column(on_two / "split, resumed", "timing/steps_of_this_start") == [1, 2, 1]
    assert "cannot step a partition of 4,096 elements" in (on_two / "too large" / "error-0.txt").read_text()


@pytest.mark.parametrize(
    ("name", "engine"),
    [("sft_zero3_multinode", "zero3"), ("grpo_qwen25_7b_ascend", "zero3"), ("pretrain_llama7b_dtk", "mesh")],
)
def test_a_recipe_trains_once_it_is_scaled_down(name, engine, on_four):
    assert (runs.config(on_four / name)["engine"]["name"], runs.summary(on_four / name)["steps"]) == (engine, 2)
    assert all(row["grad_norm"] > 0 for row in runs.metrics(on_four / name)[1:])


@pytest.mark.slow
def test_zero1_on_the_cases_that_it_shares_with_zero2(cases, expected, tmp_path):
    rest = [case for case in CASES if case not in ZERO1_CASES]
    runs.on_ranks(2, {tmp_path / case: [*cases[case], *ENGINES["zero1"]] for case in rest})
    for case in rest:
        runs.assert_same(tmp_path / case, expected[case])
