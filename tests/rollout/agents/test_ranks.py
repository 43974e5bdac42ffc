"""Episodes and partial rollouts on two real ranks, and across a resume."""

import shutil

import pytest
import torch
from safetensors.numpy import load_file

from tests.support import runs
from tests.support.callers import TOOLS
from trainers.algorithms.rl import unfinished

pytestmark = pytest.mark.launch

TOOL_WORDS = [f"rollout.tools=[{TOOLS}:add,{TOOLS}:other]", "reward=python", f"reward.function={TOOLS}:results"]
CASES = {
    "tools, partial": [*TOOL_WORDS, "rollout.step_tokens=90", "algo=dapo", "algo.overlong_buffer=0"],
    "environment, LoRA": [f"rollout.environment={TOOLS}:Tally", "model.lora.rank=2"],
    "agent": [f"rollout.agent={TOOLS}:agent", "reward=python", f"reward.function={TOOLS}:results"],
}
ENGINES = {"tools, partial": "zero3", "environment, LoRA": "ddp", "agent": "mesh"}
FROM_THE_START = {"shared": [], "unshared": ["algo._target_=tests.support.saving.RLWithoutSharedFolder"]}
SHORT = "rollout.step_tokens=40"  # Every group is unfinished after the first step.
STEPS = ["train.steps=3", "checkpoint.every=1", "checkpoint.keep=3", "optim.lr=1e-2", "optim.eps=1e-3"]


@pytest.fixture(scope="module")
def folders(calling, tmp_path_factory):
    """For each case, a run in one process, and one whose first step was that run's and the others on two ranks."""
    root = tmp_path_factory.mktemp("ranks")
    on_two = {}
    for name, words in CASES.items():
        alone = runs.here(root / name / "one", *calling, *words, *STEPS)
        shutil.copytree(alone, root / name / "two", ignore=shutil.ignore_patterns("step-[23]*", "final"))
        on_two[root / name / "two"] = [*calling, *words, *STEPS, f"engine={ENGINES[name]}"]
    for name, words in FROM_THE_START.items():
        on_two[root / name, 1] = [*calling, *CASES["tools, partial"], *STEPS, SHORT, *words, "train.steps=1"]
        on_two[root / name, 2] = [*calling, *CASES["tools, partial"], *STEPS, SHORT, *words]
    runs.here(root / "alone", *calling, *CASES["tools, partial"], *STEPS, SHORT)
    runs.on_ranks(2, on_two)
    return root


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_resume_to_what_one_process_trains(name, folders):
    runs.assert_same(folders / name / "two", folders / name / "one")
    rows = runs.metrics(folders / name / "two")
    assert [row["world_size"] for row in rows] == [1, 2, 2] and all(row["tools/calls"] for row in rows)
    assert "partial" not in name or rows[1]["rollout/staleness"] > 0


@pytest.mark.parametrize("name", FROM_THE_START)
def test_each_rank_s_unfinished_groups_outlive_a_resume(name, folders):
    assert runs.metrics(folders / name)[0]["rollout/unfinished"] > 1
    torch.testing.assert_close(runs.weights(folders / name), runs.weights(folders / "alone"), atol=5e-5, rtol=0)


def test_a_checkpoint_has_the_unfinished_groups_of_all_ranks(folders):
    def groups(run):
        files = (folders / "tools, partial" / run / "checkpoints/step-2").glob("algorithm-*.safetensors")
        stored = [item for file in files for item in unfinished.from_arrays(load_file(file)).items()]
        return sorted((position, [one.last.response.ids.tolist() for one in group]) for position, group in stored)

    assert groups("two") == groups("one") != []
