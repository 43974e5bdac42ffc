"""Hybrids and mixtures of experts: the runs of a tree, the balancing loss, and two ranks."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from tests.support import runs, tiny
from trainers.config.errors import ConfigError
from trainers.data.tree import Tree
from trainers.models.recurrent.runs import SHORTEST_FORK, cut_into_runs, in_waves
from trainers.planning.shape import Shape


@pytest.mark.parametrize("seed", range(40))
def test_runs_give_each_token_its_own_past_and_waves_come_after_their_parents(seed):
    random, sequences = np.random.default_rng(seed), [np.zeros(0, int)]
    for _ in range(random.integers(1, 12)):
        earlier = sequences[random.integers(len(sequences))]
        added = random.integers(2, size=random.integers(1, 60))
        sequences.append(np.append(earlier[: random.integers(len(earlier) + 1)], added))
    tree = Tree.of(sorted(sequences[1:], key=list) if seed % 2 else sequences[1:])
    last_tokens = {int(path[-1]) for path in tree.paths} if seed % 3 else set()
    found, histories = cut_into_runs(tree, last_tokens), {None: []}
    for wave in in_waves(found):
        histories |= {index: histories[found[index].parent] + found[index].tokens.tolist() for index in wave}

    pasts = {token: path[: place + 1].tolist() for path in tree.paths for place, token in enumerate(path)}
    assert all(history == pasts[history[-1]] for history in list(histories.values())[1:])
    assert {token for run in found for token in run.tokens} == set(pasts)
    assert last_tokens <= {run.tokens[-1] for run in found} and len(histories) == len(found) + 1


def test_a_prompt_is_scanned_once_for_its_group():
    prompt = np.arange(SHORTEST_FORK)
    found = cut_into_runs(Tree.of([np.append(prompt, np.full(9, token)) for token in range(4)]))
    assert [(len(run.tokens), run.parent) for run in found] == [(SHORTEST_FORK, None), *[(9, 0)] * 4]


@pytest.mark.parametrize("case", ["qwen3_5", "qwen3_next", "granite_mamba2"])
def test_the_estimate_counts_a_hybrid_s_parameters(case):
    stock = tiny.model(case)
    assert Shape.of(stock.config.to_dict()).parameters == pytest.approx(stock.num_parameters(), rel=0.12)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for case in [*tiny.HYBRIDS, "qwen3_moe", "gpt_oss_sinks", "phimoe_window_in_mask", "llama4_tuned"]:
        tiny.save(root / case, case)
    return root


@pytest.mark.parametrize("case", ["qwen3_moe", "gpt_oss_sinks", "granite_mamba2", "llama4_tuned"])
def test_the_balancing_loss_and_its_gradient_are_the_stock_ones_over_the_whole_batch(case, models, common, tmp_path):
    texts = ["12345+6", "12345-abc", "e d"]  # The first two begin alike, and count twice there.
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
    words = [*common, "algo=sft", f"model.path={models / case}", f"data.train={rows}", "train.steps=1"]
    words = [word for word in words if not word.startswith("optim.eps")]
    words += [
        "optim._target_=torch.optim.SGD",
        "optim.lr=1",
        "optim.max_grad_norm=0",
        "optim.weight_decay=0",
        "optim.warmup=0",
    ]
    run = runs.here(tmp_path / "run", *words, "model.router_loss=0.7", "train.micro_tokens=12")

    stock = AutoModelForCausalLM.from_pretrained(models / case, attn_implementation="eager")
    ids = [torch.tensor([[*tiny.tokenizer().encode(text), tiny.EOS]]) for text in texts]
    outputs = [stock(one[:, :-1], output_router_logits=True) for one in ids]
    logits = torch.cat([output.logits[0] for output in outputs])
    loss = torch.nn.functional.cross_entropy(logits, torch.cat([one[0, 1:] for one in ids]))
    layers = tuple(torch.cat(layer) for layer in zip(*(output.router_logits for output in outputs), strict=True))
    top_k = stock.config.num_experts_per_tok
    balancing = load_balancing_loss_func(layers, layers[0].shape[1], top_k)
    (loss + 0.7 * balancing).backward()

    trained = AutoModelForCausalLM.from_pretrained(run / "final")
    for (name, before), after in zip(stock.named_parameters(), trained.parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, atol=2e-5, rtol=1e-4, msg=name)
    loads = torch.stack([layer.topk(top_k).indices.flatten().bincount(minlength=layer.shape[1]) for layer in layers])
    (row,) = runs.metrics(run)
    assert (row["loss"], row["experts/balancing_loss"]) == pytest.approx((loss.item(), balancing.item()), rel=1e-5)
    assert row["experts/max_load"] == pytest.approx((loads.amax(1) / loads.float().mean(1)).max().item())
    assert row["experts/idle"] == pytest.approx((loads == 0).float().mean().item())


GEMMA4 = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16, "head_dim": 8}
GEMMA4 |= {"global_head_dim": 8, "vocab_size_per_layer_input": 32, "hidden_size_per_layer_input": 8}


def saved(folder, family, settings):
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **tiny.COMMON | settings))
    stock.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return stock


def test_a_router_that_returns_an_order_to_sort_by_is_counted(sft, tmp_path):
    saved(tmp_path / "model", "jetmoe", {"num_local_experts": 4, "num_experts_per_tok": 2, "kv_channels": 8})
    run = runs.here(tmp_path / "run", *sft, f"model.path={tmp_path / 'model'}", "train.steps=1")
    assert 1 <= runs.metrics(run)[-1]["experts/max_load"] <= 2


def test_a_router_s_own_softmax_is_not_taken_again(common, tmp_path):
    stock = saved(tmp_path / "model", "gemma4_text", GEMMA4)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "12345+6"}])
    words = [word for word in common if not word.startswith("optim.eps")]
    words += ["algo=sft", f"model.path={tmp_path / 'model'}", f"data.train={rows}", "train.steps=1"]
    words += ["optim._target_=torch.optim.SGD", "optim.lr=1", "optim.max_grad_norm=0", "optim.weight_decay=0"]
    run = runs.here(tmp_path / "run", *words, "optim.warmup=0", "model.router_loss=0.7")

    ids = torch.tensor([[*tiny.tokenizer().encode("12345+6"), tiny.EOS]])
    output = stock(ids[:, :-1], output_router_logits=True)
    balancing = load_balancing_loss_func(tuple(layer.log() for layer in output.router_logits), 4, 2)
    (torch.nn.functional.cross_entropy(output.logits[0], ids[0, 1:]) + 0.7 * balancing).backward()
    trained = AutoModelForCausalLM.from_pretrained(run / "final")
    for (name, before), after in zip(stock.named_parameters(), trained.parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, atol=2e-5, rtol=1e-4, msg=name)


def test_the_weight_is_by_default_the_config_s_and_needs_experts(models, sft, tmp_path):
    words = [*sft, f"model.path={models / 'qwen3_moe'}"]
    typed = runs.here(tmp_path / "typed", *words, "model.router_loss=0.5")
    runs.assert_same(runs.here(tmp_path / "config", *words, "model.config.router_aux_loss_coef=0.5"), typed)
    off = runs.here(tmp_path / "off", *words, "model.router_loss=0")
    assert runs.metrics(off)[0]["experts/max_load"] == runs.metrics(typed)[0]["experts/max_load"]
    assert runs.metrics(off)[0]["grad_norm"] != runs.metrics(typed)[0]["grad_norm"]
    with pytest.raises(ConfigError, match="needs a mixture of experts"):
        runs.here(tmp_path / "dense", *sft, "model.router_loss=0.5")


BALANCED = "model.router_loss=0.5"
MESH = "engine=mesh"
# By name: the model, whether it samples, what both runs have, and the layout of the one on two ranks.
LAYOUTS = {
    "ddp": ("lfm2", True, [], ["engine=ddp"]),
    "zero2": ("qwen3_next", True, [BALANCED], ["engine=zero2", "train.micro_tokens=20"]),
    "zero3": ("granite_mamba2", True, [BALANCED], ["engine=zero3", "model.gradient_checkpointing=true"]),
    "zero3, LoRA": (
        "qwen3_5",
        False,
        ["model.lora.rank=2", "model.lora.dropout=0.3"],
        ["engine=zero3", "train.micro_tokens=1"],
    ),
    "cp": ("qwen3_next", True, [BALANCED], [MESH, "engine.cp=2", "engine.ep=2"]),
    "cp, Mamba": ("granite_mamba2", False, [BALANCED], [MESH, "engine.cp=2"]),
    "cp, LoRA": ("lfm2", False, ["model.lora.rank=2", "model.lora.dropout=0.3"], [MESH, "engine.cp=2"]),
    "pp": (
        "qwen3_next",
        False,
        [BALANCED, "model.lora.rank=2", "model.lora.dropout=0.3"],
        [MESH, "engine.pp=2", "model.gradient_checkpointing=true", "train.micro_tokens=1"],
    ),
    "tp": ("qwen3_moe", False, [BALANCED], [MESH, "engine.tp=2"]),
    "sp": ("qwen3_moe", False, [BALANCED], [MESH, "engine.tp=2", "engine.sp=true"]),
}


@pytest.fixture(scope="module")
def words_of(models, small, sft):
    def words_of(name):
        case, samples, both, _ = LAYOUTS[name]
        return [*([*small, "algo=grpo"] if samples else sft), f"model.path={models / case}", *both]

    return words_of


@pytest.fixture(scope="module")
def on_two(words_of, tmp_path_factory):
    root = tmp_path_factory.mktemp("two")
    runs.on_ranks(2, {root / name: [*words_of(name), *LAYOUTS[name][3]] for name in LAYOUTS})
    return root


@pytest.mark.launch
@pytest.mark.parametrize("name", LAYOUTS)
def test_two_ranks_equal_one(name, words_of, on_two, tmp_path):
    runs.assert_same(on_two / name, runs.here(tmp_path, *words_of(name)))
    assert runs.summary(tmp_path)["fast_path"]
