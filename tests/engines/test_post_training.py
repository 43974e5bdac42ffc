"""DPO, KTO, reward models and distillation give the weights of one process, under every engine and rank count."""

import pytest

from tests.support import runs, tiny
from trainers.algorithms.context import Context
from trainers.commands.build import build_engine, open_algorithm
from trainers.distributed.peers import Peers
from trainers.planning import memory
from trainers.planning.run_setup import RunSetup
from trainers.planning.shape import Shape

CASES = ["dpo", "kto", "reward_model", "distill"]
VARIANTS = ["dpo with LoRA", "kto with LoRA", "reward_model with LoRA", "distill with LoRA and a reward"]
ODD = ["dpo on the plain path", "dpo of one pair", "dpo with a reference of its own"]
ENGINES = {
    "ddp": ["engine=ddp"],
    "zero1": ["engine=zero1"],
    "zero2": ["engine=zero2"],
    "zero3": ["engine=zero3"],
    "mesh": ["engine=mesh"],
    "tp": ["engine=mesh", "engine.tp=2", "engine.sp=true"],
    "pp": ["engine=mesh", "engine.pp=2"],
}
# By the number of ranks, which cases run under which engines.
TRIALS = {
    2: [
        *((case, engine) for case in CASES for engine in ("ddp", "zero1", "zero2", "zero3", "mesh")),
        *((case, engine) for case in ("dpo", "kto") for engine in ("tp", "pp")),
        ("dpo with LoRA", "pp"),
    ],
    3: [
        *((case, "ddp") for case in CASES),
        *((case, engine) for case in VARIANTS + ODD for engine in ("zero3", "mesh")),
    ],
}


@pytest.fixture(scope="module")
def cases(on_preferences, common, other_model, tmp_path_factory):
    distill = [*common, "algo=distill", f"algo.teacher={other_model}", "rollout.samples=2", "rollout.max_new_tokens=8"]
    found = on_preferences | {"distill": [*distill, "rollout.dump=true", runs.HELD_OUT]}
    found |= {f"{algo} with LoRA": [*words, "model.lora.rank=2"] for algo, words in found.items()}
    found[VARIANTS[-1]] = [*found["distill with LoRA"], "reward=python", runs.reward("digits")]
    extras = [f"model.path={tiny.save(tmp_path_factory.mktemp('plain'), 'bloom_alibi')}", "train.batch_size=1"]
    extras.append(f"algo.reference_path={other_model}")
    return found | {case: [*found["dpo"], word] for case, word in zip(ODD, extras, strict=True)}


@pytest.fixture(scope="module")
def folders(cases, tmp_path_factory):
    root = tmp_path_factory.mktemp("post_training")
    for number, case in enumerate(CASES + VARIANTS + ODD):
        runs.here(root / str(number), *cases[case])
    for ranks, trials in TRIALS.items():
        words = {
            root / f"{ranks}-{number}": [*cases[case], *ENGINES[engine], "train.micro_tokens=24"]
            for number, (case, engine) in enumerate(trials)
        }
        runs.on_ranks(ranks, words)
    return root


@pytest.mark.launch
@pytest.mark.parametrize(("ranks", "case", "engine"), [(ranks, *one) for ranks in TRIALS for one in TRIALS[ranks]])
def test_every_layout_trains_what_one_process_does(ranks, case, engine, folders):
    actual = folders / f"{ranks}-{TRIALS[ranks].index((case, engine))}"
    runs.assert_same(actual, folders / str((CASES + VARIANTS + ODD).index(case)))


def test_under_lora_the_reference_holds_no_weight_of_its_own(cases, tmp_path):
    context = Context(runs.prepare(tmp_path, [*cases["dpo with LoRA"], "engine=ddp"]).config, runs.CPU, Peers())
    with open_algorithm(context) as algorithm:
        engine = build_engine(context, algorithm.roles())
    actor, reference = ({weight.data_ptr() for weight in engine.structure(role).parameters()} for role in engine.roles)
    assert reference < actor


def weights_by_estimate(words, engine, devices=1, **other_shapes):
    config = runs.job(*words, f"engine={engine}").config
    shape = Shape.of(tiny.model().config.to_dict())
    setup = RunSetup(config, shape, 64, devices, "fp32", 2**34, other_shapes=other_shapes)
    return memory.estimate(setup, config.engine).weights / (4 * shape.parameters)


def test_the_estimate_counts_each_model_at_its_own_size(cases):
    large = Shape.of(tiny.model(num_hidden_layers=20).config.to_dict())
    ratio = large.parameters / Shape.of(tiny.model().config.to_dict()).parameters
    assert weights_by_estimate(cases["dpo"], "ddp") == pytest.approx(2, rel=0.02)
    assert weights_by_estimate([*cases["dpo"], "algo.preference_loss=simpo"], "ddp") == pytest.approx(1, rel=0.02)
    assert weights_by_estimate(cases["distill"], "ddp", teacher=large) == pytest.approx(1 + ratio, rel=0.02)
    assert weights_by_estimate(cases["distill"], "zero3", 4, teacher=large) == pytest.approx((1 + ratio) / 4, rel=0.02)
    assert weights_by_estimate(cases["dpo with LoRA"], "zero3") < 1.2
