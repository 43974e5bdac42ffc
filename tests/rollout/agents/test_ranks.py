"""Episodes and partial rollouts on two real ranks, and across a resume."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support import runs
from tests.support.callers import TOOLS

pytestmark = pytest.mark.launch

TOOL_WORDS = [f"rollout.tools=[{TOOLS}:add,{TOOLS}:other]", "reward=python", f"reward.function={TOOLS}:results"]
CASES = {
    "tools, partial": [*TOOL_WORDS, "rollout.step_tokens=90", "algo=dapo", "algo.overlong_buffer=0"],
    "environment, LoRA": [f"rollout.environment={TOOLS}:Tally", "model.lora.rank=2"],
    "agent": [f"rollout.agent={TOOLS}:agent", "reward=python", f"reward.function={TOOLS}:results"],
}
ENGINES = {"tools, partial": "zero3", "environment, LoRA": "ddp", "agent": "mesh"}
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
    runs.on_ranks(2, on_two)
    return root


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_resume_to_what_one_process_trains(name, folders):
    runs.assert_same(folders / name / "two", folders / name / "one")
    rows = runs.metrics(folders / name / "two")
    assert [row["world_size"] for row in rows] == [1, 2, 2] and all(row["tools/calls"] for row in rows)
    assert "partial" not in name or rows[1]["rollout/staleness"] > 0


def test_a_checkpoint_has_the_unfinished_groups_of_all_ranks(folders):
    paths = [folders / "tools, partial" / run / "checkpoints/step-2/algorithm.safetensors" for run in ("two", "one")]
    torch.testing.assert_close(*map(load_file, paths), atol=1e-4, rtol=0)
