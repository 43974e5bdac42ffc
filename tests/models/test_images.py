"""Models that read images, against the stock processor and the stock model on one sequence at a time."""

import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoImageProcessor, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import reopened, runs, seeing, tiny
from tests.support.packs import gradients
from tests.support.sampling import sample
from trainers.algorithms.context import Context
from trainers.algorithms.rl.prompts import PromptData
from trainers.config.errors import ConfigError
from trainers.data.sample import Sample
from trainers.devices.cpu import Cpu
from trainers.distributed.peers import Peers
from trainers.models.causal_lm import PackedLM
from trainers.models.vision.families import Qwen
from trainers.rollout.base import Request, Sampling

PICTURES = {"a.png": (24, 16), "b.png": (24, 16), "c.png": (9, 40)}
IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


# The first two have the same text, and the last two the same beginning and image.
PROMPTS = [
    ([user(text("12345678"), IMAGE, text("1+2?"))], ["a.png"]),
    ([user(text("12345678"), IMAGE, text("1+2?"))], ["b.png"]),
    ([user(text("12345678 ab"))], []),
    ([user(IMAGE, text("a"), IMAGE), {"role": "assistant", "content": "3"}, user(IMAGE)], ["c.png", "a.png", "c.png"]),
    ([user(IMAGE, text("b"))], ["c.png"]),
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for seed, (name, size) in enumerate(PICTURES.items()):
        seeing.picture(seed, size).save(root / name)
    rows = [{"prompt": prompt, "images": names, "answer": "3"} for prompt, names in PROMPTS]
    tiny.write_rows(root / "prompts.jsonl", rows)
    tiny.write_rows(root / "pairs.jsonl", [row | {"chosen": "12", "rejected": "13a"} for row in rows])
    for case in seeing.CASES:
        seeing.save(root / case, case)
    return root


def words_for(files, case, algo):
    data = files / ("pairs.jsonl" if algo in ("dpo", "kto") else "prompts.jsonl")
    words = [f"algo={algo}", f"model.path={files / case}", "data=file", f"data.train={data}", "data.eval=null"]
    words += [
        "train.steps=2",
        "train.batch_size=5",
        "optim.lr=1e-2",
        "optim.eps=1e-3",
        "train.precision=fp32",
        "logger=[]",
    ]
    if algo in ("grpo", "ppo"):
        words += [
            "reward=python",
            runs.reward("digits_of_chats"),
            "rollout.samples=3",
            "rollout.max_new_tokens=6",
            "rollout.dump=true",
        ]
    return words


def opened(files, case, *words):
    """The model, our prompts, the stock model, and the stock inputs for those."""
    context = Context(runs.job(*words_for(files, case, "grpo"), *words).config, runs.CPU, Peers())
    prompts = list(PromptData(context).train)
    model = context.model.policy(1.0, 256).load()
    assert type(model) is PackedLM
    stock = AutoModelForImageTextToText.from_pretrained(files / case, attn_implementation="eager")
    processor = seeing.stock_processor(files / case)
    pictures = {name: seeing.picture(seed, size) for seed, (name, size) in enumerate(PICTURES.items())}
    inputs = [seeing.stock_inputs(processor, prompt, [pictures[name] for name in names]) for prompt, names in PROMPTS]
    assert [prompt.ids.tolist() for prompt in prompts] == [one["input_ids"][0].tolist() for one in inputs]
    return model, prompts, stock, inputs


@pytest.mark.parametrize("budget", [1, 4096])
@pytest.mark.parametrize("case", seeing.CASES)
def test_tokens_log_probs_and_gradients_equal_the_stock_models(case, budget, files):
    model, prompts, stock, inputs = opened(files, case, "model.freeze_vision=false")
    samples, expected = [], []
    for prompt, stock_input in zip(prompts, inputs, strict=True):
        for response in ([5, 6, 7], [5, 9, 8, 7, 0]):
            samples.append(Sample(prompt.ids, np.array(response), np.ones(len(response), bool), images=prompt.images))
            expected.append(seeing.stock_log_probs(stock, stock_input, response))
    torch.cat(expected).sum().backward()
    for pack in model.split(samples, budget):
        log_probs = model(pack).log_probs
        pack.set_values("log_prob", log_probs)
        log_probs.sum().backward()

    found = np.concatenate([one.values["log_prob"] for one in samples])
    assert found == pytest.approx(torch.cat(expected).tolist(), abs=5e-5)
    assert not torch.allclose(expected[0], expected[2], atol=1e-3)  # The image matters.
    scale = max(gradient.abs().max().item() for gradient in gradients(stock).values())
    torch.testing.assert_close(gradients(model.hf_model), gradients(stock), atol=3e-5 * scale, rtol=0)


@pytest.mark.parametrize(("lookahead", "budgets"), [(1, {}), (8, {"kv_tokens": 1})], ids=str)
@pytest.mark.parametrize("case", seeing.CASES)
def test_the_sampler_agrees_and_never_draws_an_image_s_token(case, lookahead, budgets, files, monkeypatch):
    monkeypatch.setattr(Cpu, "lookahead", lookahead)
    model, prompts, stock, inputs = opened(files, case)
    for one in (model.hf_model, stock):  # It would otherwise be drawn too rarely to tell.
        one.get_output_embeddings().weight.data[seeing.IMAGE] *= 4
    asked = [Request(prompt.ids, (index,), images=prompt.images) for index, prompt in enumerate(prompts)]
    for group, stock_input in zip(sample(model, asked, Sampling(3, 34, frozenset()), **budgets), inputs, strict=True):
        for response in group:
            assert seeing.IMAGE not in response.ids
            expected = seeing.stock_log_probs(stock, stock_input, response.ids)
            assert response.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_an_image_is_encoded_once_for_sampling_the_update_and_the_reference(files, tmp_path, monkeypatch):
    counts, encode = [], Qwen.encode
    monkeypatch.setattr(
        Qwen, "encode", lambda self, model, images, to: counts.append(len(images)) or encode(self, model, images, to)
    )
    runs.here(tmp_path, *words_for(files, "qwen3_vl", "grpo"), "algo.kl_coef=0.1")
    assert sum(counts) == len(PICTURES)
    assert "<img" in (tmp_path / "report.html").read_text() and runs.summary(tmp_path)["fast_path"]


TRAINS_TOWER = "model.freeze_vision=false"
LORA = "model.lora.rank=2"
# By name: the model, the algorithm, what both runs have, and the layout of the one on two ranks.
LAYOUTS = {
    "ddp": ("qwen2_5_vl", "grpo", [TRAINS_TOWER], ["engine=ddp"]),
    "zero2": ("gemma3", "sft", [TRAINS_TOWER], ["engine=zero2", "train.micro_tokens=1"]),
    "zero3": ("qwen3_5", "grpo", ["algo.kl_coef=0.1"], ["engine=zero3", "train.micro_tokens=1"]),
    "zero3, tower": ("idefics3", "dpo", [TRAINS_TOWER, LORA], ["engine=zero3", "train.micro_tokens=1"]),
    "mesh": (
        "qwen3_vl_moe",  # How its experts are stored depends on the shapes of the model's parameters.
        "sft",
        [TRAINS_TOWER],
        ["engine=mesh", "train.micro_tokens=1", "model.gradient_checkpointing=true"],
    ),
    "mesh, LoRA": ("smolvlm", "ppo", [LORA], ["engine=mesh"]),
    "cp": ("gemma3", "kto", [], ["engine=mesh", "engine.cp=2"]),
    "cp, deepstack": ("qwen3_vl", "dpo", [TRAINS_TOWER], ["engine=mesh", "engine.cp=2"]),
    "tp": ("qwen2_5_vl", "sft", [], ["engine=mesh", "engine.tp=2"]),
}


@pytest.fixture(scope="module")
def on_two(files, tmp_path_factory):
    root = tmp_path_factory.mktemp("two")
    planned = {
        root / name: [*words_for(files, case, algo), *both, *own] for name, (case, algo, both, own) in LAYOUTS.items()
    }
    runs.on_ranks(2, planned)
    return root


@pytest.mark.launch
@pytest.mark.parametrize("name", LAYOUTS)
def test_two_ranks_equal_one_with_text_mixed_in(name, files, on_two, tmp_path):
    case, algo, both, _ = LAYOUTS[name]
    runs.assert_same(on_two / name, runs.here(tmp_path, *words_for(files, case, algo), *both))
    weights = runs.weights(tmp_path)
    if LORA not in both:
        before = load_file(files / case / "model.safetensors")
        assert before.keys() == weights.keys()
        weights = {key: value for key, value in weights.items() if not torch.equal(value, before[key])}
    assert any("vis" in key for key in weights) == (TRAINS_TOWER in both)


def test_a_run_with_images_resumes_with_partial_rollouts(files, tmp_path):
    runs.assert_resumes(tmp_path, *words_for(files, "qwen3_5", "grpo"), "rollout.step_tokens=4")


@pytest.mark.parametrize("case", ["qwen2_5_vl", "qwen3_5", "idefics3"])
def test_text_alone_trains_and_the_export_is_whole(case, files, sft, tmp_path):
    shutil.copytree(files / case, tmp_path / "model")
    run = runs.here(tmp_path / "run", *sft, f"model.path={tmp_path / 'model'}")
    before, after = load_file(files / case / "model.safetensors"), runs.weights(run)
    assert before.keys() == after.keys() and runs.summary(run)["fast_path"]
    assert {"vis" in key or "connector" in key for key in before if not torch.equal(before[key], after[key])} == {False}
    _, report = AutoModelForImageTextToText.from_pretrained(run / "final", output_loading_info=True)
    assert not report["missing_keys"]


def test_an_adapter_on_text_alone_loads_on_the_causal_lm_and_merges_into_the_whole_model(files, sft, tmp_path):
    words = [*sft, f"model.path={files / 'qwen3_5'}", LORA, "model.lora.merge=true", "optim.lr=0.1"]
    final = runs.here(tmp_path, *words) / "final"
    ids = torch.tensor([[5, 6, 7]])
    merged = AutoModelForImageTextToText.from_pretrained(final / "merged")(ids).logits
    assert load_file(final / "merged/model.safetensors").keys() == load_file(files / "qwen3_5/model.safetensors").keys()
    assert not torch.allclose(AutoModelForCausalLM.from_pretrained(files / "qwen3_5")(ids).logits, merged, atol=1e-2)
    for loader in (AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
        torch.testing.assert_close(loader.from_pretrained(final)(ids).logits, merged, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("case", "setting"),
    [("idefics3", "max_image_size.longest_edge=8"), ("gemma3", "do_resize=false"), ("qwen3_vl", "merge_size=1")],
)
def test_settings_that_the_tower_cannot_take_are_refused(case, setting, files):
    with pytest.raises(ConfigError, match=r"and the tower.* Check model\.image_processor"):
        opened(files, case, f"model.image_processor.{setting}")


def test_the_processor_s_settings_change_the_tokens_and_are_exported(files, tmp_path):
    words = words_for(files, "idefics3", "sft")
    whole = runs.here(tmp_path / "whole", *words, "model.image_processor.do_image_splitting=false")
    assert runs.metrics(whole)[0]["tokens"] < runs.metrics(runs.here(tmp_path / "tiles", *words))[0]["tokens"]
    assert not AutoImageProcessor.from_pretrained(whole / "final").do_image_splitting


@pytest.mark.parametrize(
    ("case", "more"),
    [
        ("qwen3_vl", [TRAINS_TOWER]),
        ("idefics3", ["model.image_processor.do_image_splitting=false"]),
        ("gemma3", [TRAINS_TOWER, LORA, "model.lora.merge=true"]),
    ],
    ids=["trained tower", "frozen tower", "LoRA"],
)
def test_a_checkpoint_is_exported_whole_and_with_its_processor(case, more, files, tmp_path):
    run = runs.here(tmp_path / "run", *words_for(files, case, "sft"), *more)
    merge = ["merge=true"] if LORA in more else []
    final = run / "final/merged" if merge else run / "final"
    reopened.here("export", run, f"to={tmp_path}/exact", *merge)
    reopened.assert_same_model(tmp_path / "exact", final)

    reopened.here("export", run, f"to={tmp_path}/half", "dtype=bf16", *merge)
    shipped, report = AutoModelForImageTextToText.from_pretrained(tmp_path / "half", output_loading_info=True)
    wanted = AutoModelForImageTextToText.from_pretrained(final, dtype=torch.bfloat16)
    assert not report["missing_keys"]
    torch.testing.assert_close(shipped.state_dict(), wanted.state_dict(), atol=0, rtol=0)
    inputs = seeing.stock_inputs(seeing.stock_processor(tmp_path / "half"), PROMPTS[0][0], [seeing.picture(0)])
    assert torch.equal(shipped(**inputs).logits, wanted(**inputs).logits)
