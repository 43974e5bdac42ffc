"""rollout.stop, against responses that were drawn without it and are cut by hand."""

import json

import pytest

from tests.support import runs, tiny

STOPS = [f"{first}{second}" for first in "123456" for second in "?+"] + ["a b"]
WORD = f"rollout.stop={json.dumps(STOPS)}"


@pytest.fixture(scope="module")
def words(small, tmp_path_factory):
    """The model rarely stops by itself."""
    folder = tiny.save(tmp_path_factory.mktemp("model"), initializer_range=0.02)
    return [*small, f"model.path={folder}", "algo=grpo", "rollout.max_new_tokens=50", "rollout.samples=16"]


def cut(ids):
    ends = (end for end in range(1, len(ids) + 1) if any(stop in tiny.tokenizer().decode(ids[:end]) for stop in STOPS))
    return ids[: next(ends, None)]


@pytest.mark.parametrize("partial", [[], ["rollout.step_tokens=1", "train.epochs=0.3", "train.steps=null"]], ids=str)
def test_a_response_ends_with_the_token_that_completes_a_string(partial, words, tmp_path):
    (free,) = runs.rollouts(runs.here(tmp_path / "free", *words, "train.steps=1"))
    run = runs.here(tmp_path / "stopped", *words, WORD, *(partial or ["train.steps=1"]))
    stopped = [one for path in (run / "rollouts").iterdir() for one in runs.lines(path)]
    assert [one["response_ids"] for one in stopped] == [cut(one["response_ids"]) for one in free]
    ended = [one for one in stopped if one["response"].endswith(tuple(STOPS))]
    assert len(ended) > 5 and not any(one["truncated"] for one in ended)
