"""Whole runs with tools and environments in TRL's form."""

import json
import re

import numpy as np
import pytest

from tests.support import callers, runs, tiny
from tests.support.callers import TOOLS
from trainers.commands import preview
from trainers.config.errors import CannotLearn, ConfigError
from trainers.devices.cpu import Cpu

WITH_TOOLS = [f"rollout.tools=[{TOOLS}:add,{TOOLS}:other]", "reward=python", f"reward.function={TOOLS}:results"]
WITH_TALLY = [f"rollout.environment={TOOLS}:Tally"]


@pytest.fixture(scope="module")
def run(calling, tmp_path_factory):
    return runs.here(tmp_path_factory.mktemp("run"), *calling, *WITH_TOOLS, *callers.PLAIN_SGD)


def of_role(sample, role):
    return [message for message in sample["messages"] if message["role"] == role]


def test_the_gradient_is_that_of_the_stock_model_on_the_dumped_ids_and_mask(run):
    (samples,) = runs.rollouts(run)
    assert any(len(of_role(sample, "tool")) == 2 and sample["advantage"] for sample in samples)
    callers.assert_stepped_by(callers.stock_gradient(samples), callers.model().state_dict(), runs.weights(run))


def test_only_the_models_own_turns_carry_loss_and_the_rest_is_what_the_template_writes(run):
    (samples,), tokenizer = runs.rollouts(run), callers.tokenizer()
    for sample in samples:
        ids, mask = np.array(sample["response_ids"]), np.array(sample["loss_mask"], dtype=bool)
        assert set(tokenizer.convert_ids_to_tokens(ids[mask].tolist())) <= set(callers.WORDS)
        turns = [f"<|im_start|>{one['role']}\n{one['content']}<|im_end|>\n" for one in of_role(sample, "tool")]
        assert re.sub("\n?<.im_start.>assistant\n", "", tokenizer.decode(ids[~mask])).replace("\n", "") == "".join(
            turns
        ).replace("\n", "")
        assert '"name": "add", "description": "Add."' in tokenizer.decode(sample["prompt_ids"])


def test_each_kind_of_failure_is_a_message_and_is_counted(run):
    (samples,), (row,) = runs.rollouts(run), runs.metrics(run)
    results = [message["content"] for sample in samples for message in of_role(sample, "tool")]
    errors = [json.loads(result)["error"] for result in results if result not in ("3", "34")]
    assert {error[:8] for error in errors} == {"'no page", "The call"} and len(errors) < len(results)
    assert not any(sample["truncated"] or sample["failure"] for sample in samples)
    assert (row["tools/calls"], row["tools/failures"]) == (len(results), len(errors))
    assert row["rollout/turns"] == np.mean([len(of_role(sample, "assistant")) for sample in samples])
    assert 0 < row["timing/tools"] <= row["timing/rollout"] and row["rollout/logprob_gap"] < 1e-5


def test_the_reward_tells_the_models_words_from_the_tools(run):
    (samples,) = runs.rollouts(run)
    for sample in samples:
        right = sum(message["content"] in ("3", "34") for message in of_role(sample, "tool"))
        digits = sum(map(str.isdigit, "".join(message["content"] for message in of_role(sample, "assistant"))))
        assert sample["score"] == pytest.approx(right + digits / 10)


def test_the_report_shows_the_calls(run):
    page = (run / "report.html").read_text()
    assert re.search(r'<dt>call<dd class="text call">add\(a=\d+, b=\d\)</dd>', page) and "<dt>add<dd" in page


def test_budgets_and_lookahead_change_nothing(run, calling, tmp_path, monkeypatch):
    monkeypatch.setattr(Cpu, "lookahead", 5)
    budgets = ["rollout.kv_tokens=1", "rollout.max_sequences=5", "train.micro_tokens=64"]
    runs.assert_same(runs.here(tmp_path, *calling, *WITH_TOOLS, *callers.PLAIN_SGD, *budgets), run)


def test_an_environment_has_its_own_state_prompt_and_reward_in_each_episode(calling, tmp_path, capsys):
    (samples,) = runs.rollouts(runs.here(tmp_path, *calling, *WITH_TALLY, "train.batch_size=4"))
    for sample in samples:
        calls = [call["function"] for one in of_role(sample, "assistant") for call in one.get("tool_calls", ())]
        sums = [sum(call["arguments"].values()) for call in calls if call["name"] == "add"]
        totals = [int(one["content"][6:]) for one in of_role(sample, "tool") if one["name"] == "add"]
        assert totals == np.cumsum(sums)[: len(totals)].tolist()
        assert sample["truncated"] or sample["score"] == (totals or [0])[-1] / 100
        prompt = callers.tokenizer().decode(sample["prompt_ids"])
        assert ("? Reach " in prompt) == (sample["group"] % 2 == 1) and "_hidden" not in prompt
    assert any("Tool other not found" in json.dumps(sample["messages"]) for sample in samples)
    assert re.search(r"reward +Tally\n", capsys.readouterr().out)


def test_a_reward_gets_the_instances_and_is_added_to_theirs(calling, tmp_path):
    folder = runs.here(tmp_path, *calling, *WITH_TALLY, "reward=python", f"reward.function={TOOLS}:targets")
    (samples,) = runs.rollouts(folder)
    shown = [sample for sample in samples if sample["group"] == 1]
    for sample in shown:
        target = int(re.search(r"Reach (\d+)", sample["prompt"][-1]["content"])[1])
        assert sample["score"] == target + sample["parts"]["Tally"]
    assert len({sample["score"] for sample in shown}) > 1


@pytest.mark.parametrize(("name", "most"), [("Forgetful", 1), ("Serving", 2)])
def test_only_instances_that_hold_something_are_reused(name, most, calling, tmp_path):
    steps = runs.rollouts(runs.here(tmp_path, *calling, f"rollout.environment={TOOLS}:{name}", "train.steps=2"))
    assert [{int(sample["score"]) for sample in samples} for samples in steps] == [{1}, {most}]


def test_a_named_reward_counts_and_does_not_time_out_while_it_waits_for_its_place(calling, tmp_path):
    words = ["reward.name=python", f"reward.function={TOOLS}:judge", "reward.concurrency=1", "reward.timeout_seconds=1"]
    (samples,) = runs.rollouts(runs.here(tmp_path, *calling, *WITH_TALLY, *words, "train.batch_size=6"))
    assert all(sample["score"] >= 100 for sample in samples)


def test_a_row_picks_its_environment_and_may_leave_the_prompt_to_it(calling, tmp_path, capsys):
    rows = [{"environment": "tally", "prompt": "Go.", "n": 0}, {"environment": "quiet", "n": 0}]
    words = [f"data.train={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}", f"rollout.environment={TOOLS}:BOTH"]
    runs.call(preview, tmp_path / "run", *calling, *words, "reward=python", f"reward.function={TOOLS}:results")
    first, second = capsys.readouterr().out.split("line 2")
    assert '"add"' in first and '"other"' not in first and "user\nGo.<" in first
    assert '"add"' not in second and '"other"' in second and "user\nSay something.<" in second


def test_a_call_that_ends_the_process_costs_no_other_episode_its_state(calling, tmp_path):
    words = [f"rollout.environment={TOOLS}:Fragile", "reward.max_failed=1", "train.batch_size=4"]
    words += ["reward=python", f"reward.function={TOOLS}:results"]
    (samples,) = runs.rollouts(runs.here(tmp_path, *calling, *words))
    failures = [sample["failure"] for sample in samples if sample["failure"]]
    assert set(failures) == {"ended its process in `other`, and its state is lost"} and len(failures) < 4
    for sample in samples:
        totals = [int(one["content"][6:]) for one in of_role(sample, "tool") if one["name"] == "add"]
        assert sample["failure"] or sample["truncated"] or sample["parts"]["Fragile"] == (totals or [0])[-1] / 100


def test_the_run_stops_if_every_call_fails(calling, tmp_path):
    with pytest.raises(CannotLearn, match=r"All of the last \d+ calls of tools have failed. On .*rows.jsonl, line 1"):
        runs.here(tmp_path, *calling, *WITH_TOOLS, f"rollout.tools=[{TOOLS}:other]")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([f"rollout.tools=[{TOOLS}:results]"], "`results` cannot be described to the model"),
        ([f"rollout.tools=[{TOOLS}:add]", *WITH_TALLY], "Two tools have the name `add`"),
        ([f"rollout.tools=[{TOOLS}:add]", "data.chat_template='{{ messages }}'"], "data.chat_template=chatml_tools"),
        ([f"rollout.environment={TOOLS}:BOTH"], r"line 1 has None in its column `environment`"),
        (
            [f"rollout.environment={TOOLS}:Quiet", "data=arithmetic", "data.train=test", "data.eval=null"],
            "its own, and",
        ),
        ([f"rollout.tools=[{TOOLS}:Tally]"], "give it as rollout.environment"),
        ([*WITH_TALLY, "rollout.step_tokens=9"], "lives in one process"),
        ([f"rollout.agent={TOOLS}:agent", "rollout.step_tokens=9"], "is a running function"),
        ([f"rollout.agent={TOOLS}:add"], "async def f"),
    ],
)
def test_a_mistake_is_refused_at_the_start(words, message, calling, tmp_path):
    with pytest.raises(ConfigError, match=message):
        runs.here(tmp_path, *calling, *words)
