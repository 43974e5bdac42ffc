"""Each key that docs/migrating.md lists for another trainer is answered with ours."""

import re

import pytest

from tests.support import runs
from trainers import launch
from trainers.config.errors import ConfigError
from trainers.config.groups import groups
from trainers.config.loading import other_trainers
from trainers.config.schema import KEYS


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)


def listed():
    """Return, for each of their keys as one types it, what the page's rows with that key say of ours."""
    trainers, scripts = re.findall(r"^\|---.*\n((?:\|.*\n)+)", (runs.ROOT / "docs/migrating.md").read_text(), re.M)
    found = {}
    for line in trainers.splitlines():
        _, ours, trl, verl, _ = line.split("|")
        theirs = [name for name in quoted(trl) + quoted(verl) if re.fullmatch(r"[a-z_.]+", name)]  # no classes
        under_prefix = [name for name in theirs if name.startswith(("actor.", "rollout.", "model."))]
        for name in theirs + [f"actor_rollout_ref.{name}" for name in under_prefix]:
            found.setdefault(name, []).extend(quoted(ours))
    for line in scripts.splitlines():
        _, theirs, ours, _ = line.split("|")
        for flag in re.findall(r"--[\w-]+", theirs):
            found.setdefault(flag, []).extend(quoted(ours))
    return {name: ours for name, ours in found.items() if name not in KEYS}


def message(*words):
    with pytest.raises(ConfigError) as caught:
        typed = launch.parse(words)
        with launch.explaining_errors(typed):
            launch.compose_job(typed)
    return str(caught.value)


def test_each_listed_key_is_answered_with_one_of_its_row():
    assert len(listed()) > 90
    for name, ours in listed().items():
        answer = message(f"{name}=1").partition(f"{name.lstrip('-')} is ")[2]
        assert any(one.partition("=")[0] in answer for one in ours), name


def test_each_answer_is_on_the_page_and_names_keys_that_exist():
    on_page = {name.lstrip("-").removeprefix("actor_rollout_ref.").replace("-", "_") for name in listed()}
    assert on_page == set(other_trainers.ANSWERS)
    for answer in other_trainers.ANSWERS.values():
        assert set(re.findall(r"[a-z]+(?:\.[a-z_]+)+", answer)) <= set(KEYS), answer
        assert all(option in groups()[group] for group, option in re.findall(r"\b([a-z]+)=([a-z]\w+)", answer))


def test_a_pasted_script_gets_all_answers_at_once_and_no_value_is_quoted():
    words = ["--learning_rate", "1e-5", "--use_vllm", "+actor_rollout_ref.rollout.n=8", "--hub_model_id=me/private"]
    assert message(*words) == (
        "The command has another trainer's keys. Here, learning_rate is optim.lr; use_vllm is rollout=vllm; "
        "actor_rollout_ref.rollout.n is rollout.samples; hub_model_id is `export RUN to=FOLDER hub=NAME`."
    )


def test_names_that_are_ours_too_lead_to_the_right_key():
    assert "model.path=Qwen/Qwen3-8B" in message("model=Qwen/Qwen3-8B")
    assert "adamw_8bit" in message("optim=paged_adamw_8bit")
    assert "rollout=vllm" in message("rollout.name=vllm")
    assert "Did you mean train.steps?" in message("train.max_steps=3")
