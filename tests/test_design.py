"""Rules of the architecture that import-linter cannot see."""

import ast

import pytest

from tests.support import runs
from trainers.config.groups import groups

PACKAGE = runs.ROOT / "trainers"


def nodes_outside(*folders):
    """config/, planning/ and run/ check and estimate every option, before torch is imported."""
    for path in PACKAGE.rglob("*.py"):
        if path.relative_to(PACKAGE).parts[0] not in ("config", "planning", "run", *folders):
            yield from (
                (f"{path}:{node.lineno}", node)
                for node in ast.walk(ast.parse(path.read_text()))
                if hasattr(node, "lineno")
            )


@pytest.mark.parametrize(("words", "folders"), [("cuda npu hip", "devices"), ("distributed", "distributed engines")])
def test_vendors_and_collectives_stay_in_their_folders(words, folders):
    for place, node in nodes_outside(*folders.split()):
        names = [getattr(node, field, None) for field in ("attr", "module", "name", "value")]
        names = [name.removeprefix("trainers.distributed") for name in names if isinstance(name, str)]  # It is ours.
        parts = {part for name in names for part in name.split(".")}
        assert "vllm" in parts or not parts & set(words.split()), place  # vLLM has groups of its own


@pytest.mark.parametrize(
    ("group", "folder"), [("algo", "algorithms"), ("engine", "engines"), ("rollout", "rollout"), ("reward", "rewards")]
)
def test_only_its_own_folder_asks_which_option_was_chosen(group, folder):
    options = set(groups()[group]) - {"auto", "model"}  # also a precision, and a line of the plan
    for place, node in nodes_outside(folder):
        if isinstance(node, ast.Compare | ast.Match | ast.Subscript):
            assert not options & {one.value for one in ast.walk(node) if isinstance(one, ast.Constant)}, place
