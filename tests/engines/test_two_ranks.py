"""Other optimizers than AdamW, and a loss that fails, under each engine on two real ranks."""

import pytest

from tests.support import optimizers, runs, tiny

pytestmark = pytest.mark.launch

COUNTING = "algo._target_=tests.support.engines.Counting"
FAILING = "algo._target_=tests.support.engines.FailingLoss"
NO_EPS = "optim.eps=null"
OPTIMIZERS = {
    "Muon": ["optim=muon", "optim.weight_decay=0.1"],
    "Muon on experts": ["optim=muon", "MOE"],
    "Muon on LoRA": ["optim=muon", "model.lora.rank=2"],
    "SGD": ["optim._target_=torch.optim.SGD", "optim.options.momentum=0.9", "optim.weight_decay=0.1", NO_EPS],
    "Adagrad": ["optim._target_=torch.optim.Adagrad", "optim.options.initial_accumulator_value=0.01"],
    "Lion": [optimizers.target("Lion"), "optim.needs.whole_parameters=false", NO_EPS],
    "Kitchen": [optimizers.target("Kitchen"), NO_EPS],
}
ENGINES = {
    "ddp": ["engine=ddp"],
    "zero1": ["engine=zero1"],
    "zero2": ["engine=zero2"],
    "zero2, offloaded": ["engine=zero2", "engine.offload=true"],
    "zero3": ["engine=zero3"],
    "mesh": ["engine=mesh"],
    "tp": ["engine=mesh", "engine.tp=2"],
    "pp": ["engine=mesh", "engine.pp=2"],
}
# Each takes its first step in one process, its second on two ranks, and its third in one process again.
PAIRS = [
    ("Muon", "zero2, offloaded"),
    ("Muon", "tp"),
    ("Muon", "pp"),
    ("Muon on experts", "mesh"),
    ("Muon on LoRA", "zero3"),
    ("SGD", "zero3"),
    ("Adagrad", "zero1"),
    ("Lion", "mesh"),
    ("Kitchen", "ddp"),
]
FAILING_ENGINES = ["zero2", "zero3", "mesh", "pp"]


@pytest.fixture(scope="module")
def words(sft, tmp_path_factory):
    moe = tiny.save(tmp_path_factory.mktemp("moe"), "qwen3_moe")
    common = [*sft, "train.batch_size=8", "train.micro_tokens=24", COUNTING]
    return {
        name: [*common, *(word.replace("MOE", f"model.path={moe}") for word in own)] for name, own in OPTIMIZERS.items()
    }


@pytest.fixture(scope="module")
def expected(words, tmp_path_factory):
    return {name: runs.here(tmp_path_factory.mktemp("one"), *overrides) for name, overrides in words.items()}


@pytest.fixture(scope="module")
def on_two(words, tmp_path_factory):
    root = tmp_path_factory.mktemp("two")
    planned = {}
    for optimizer, engine in PAIRS:
        folder = runs.here(root / optimizer / engine, *words[optimizer], "train.steps=1")
        planned[folder] = [*words[optimizer], *ENGINES[engine], "train.steps=2"]
    for engine in FAILING_ENGINES:
        overrides = [*words["Muon"], *ENGINES[engine], FAILING]
        planned[root / "failing" / engine, "first"] = overrides
        planned[root / "failing" / engine] = overrides
    runs.on_ranks(2, planned)
    return root


@pytest.mark.parametrize(("optimizer", "engine"), PAIRS)
def test_an_optimizer_goes_from_one_rank_to_two_and_back(optimizer, engine, on_two, words, expected):
    folder = runs.here(on_two / optimizer / engine, *words[optimizer])
    assert [row["world_size"] for row in runs.metrics(folder)] == [1, 2, 1]
    runs.assert_same(folder, expected[optimizer])


@pytest.mark.parametrize("engine", FAILING_ENGINES)
def test_a_loss_that_fails_on_one_rank_saves_the_step_before(engine, on_two, expected):
    folder = on_two / "failing" / engine
    assert (folder / "error-1.txt").read_text() == "The loss has a bug."
    assert "The loss has a bug." in (folder / "error-0.txt").read_text()
    assert [row["timing/steps_of_this_start"] for row in runs.metrics(folder)] == [1, 2, 1]
    runs.assert_same(folder, expected["Muon"])
