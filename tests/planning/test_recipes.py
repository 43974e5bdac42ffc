"""The estimate of memory against the bytes that a step has live on fake tensors."""

import itertools

import pytest
import torch

from benchmarks import recipes
from benchmarks.fake.ledger import Ledger
from benchmarks.fake.tensors import FakeTensors
from tests.support import tiny

SFT = "hw=cuda8 algo=sft data=gsm8k train.batch_size=64"
QWEN = f"{SFT} model=qwen3_8b model.config.num_hidden_layers=8"
EXPERTS = (
    f"{SFT} model=llama_7b model.config.num_hidden_layers=16 model.config.model_type=qwen3_moe "
    "model.config.num_experts=32 model.config.num_experts_per_tok=4 model.config.moe_intermediate_size=1536"
)


def assert_agrees(words):
    """The update's estimate is never below the count. The sampler's may be, since its cache takes what is free."""
    _, counted, estimated = recipes.compare(words.split())
    assert 1 <= estimated.update / counted.update <= 1.15
    assert estimated.sampling == pytest.approx(counted.sampling, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("name", recipes.RECIPES)
def test_each_recipe_takes_what_is_estimated(name):
    assert_agrees(f"experiment={name}")


@pytest.mark.parametrize(
    "words",
    [f"{QWEN} engine=mesh engine.tp=4", f"{QWEN} algo=dapo engine=zero3"],
)
def test_a_model_of_few_layers_takes_what_is_estimated(words):
    assert_agrees(words)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        f"{QWEN} engine=ddp",
        f"{QWEN} engine=mesh engine.cp=4",
        f"{QWEN} engine=mesh engine.tp=2 model.lora.rank=16 model.lora.train_embeddings=true",
        f"{QWEN} engine=zero3 model.lora.rank=16 model.quantize=nf4",
        f"{EXPERTS} engine=mesh",
        f"{EXPERTS} engine=mesh engine.ep=4",
        "experiment=grpo_qwen25_7b_ascend model.config.num_hidden_layers=12 model.gradient_checkpointing=false",
    ],
)
def test_other_layouts_take_what_is_estimated(words):
    assert_agrees(words)


def test_the_count_on_fake_tensors_is_the_allocators_own_on_real_ones():
    def build_and_train():
        model = tiny.model(hidden_size=256, intermediate_size=1024)
        ids = torch.zeros(4, 256, dtype=torch.int64)
        model(input_ids=ids, labels=ids).loss.backward()

    with torch.profiler.profile(profile_memory=True) as profile:
        build_and_train()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    allocators_peak = max(itertools.accumulate(event.nbytes() for event in events))

    ledger = Ledger()
    with FakeTensors(ledger):
        build_and_train()
    assert ledger.peak == pytest.approx(allocators_peak, rel=0.02)
