"""The tools, rewards and data of the examples, without a model."""

import asyncio
import json
import re
from types import SimpleNamespace

import pytest
from openai.types.chat import ChatCompletionMessage

from examples.calculator import tool as calculator
from examples.retrieval import atlas
from trainers.rollout.agents.hosted.tools import ToolHandler


def said(text, role="assistant"):
    return {"role": role, "content": text}


def subject(row):
    """Return the numbers or the town that a row asks about."""
    text = (row.get("prompt") or row["messages"])[0]["content"]
    return frozenset(re.findall(r"\d+|(?<= )[A-Z]\w+", text))


def test_the_calculator_multiplies_numbers_and_runs_no_text():
    assert calculator.multiply(737, 150) == 110550
    assert calculator.multiply("12", 3) == 36
    with pytest.raises(ValueError):
        calculator.multiply("1 + 1", 3)


def test_the_calculator_s_reward_reads_only_the_model_s_final_answer():
    right = [[said("It is 1,200.")], [said(""), said("7", "tool"), said("30 * 40 = 1200")]]
    wrong = [[said("1200 or 1300")], [said("It is 11200.")], [said("")], [said(""), said("1200", "tool")]]
    assert calculator.score(right + wrong, ["1200"] * 6) == [1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("arguments", "result", "final", "reward"),
    [('{"a": 30, "b": 40}', "1200", "It is 1200.", 1), ('{"a": 30}', "missing 1 required", "It is 30.", 0)],
)
def test_the_agent_answers_calls_and_scores_the_last_turn(arguments, result, final, reward):
    call = {"id": "1", "type": "function", "function": {"name": "multiply", "arguments": arguments}}

    async def create(messages, **_):
        if len(messages) == 1:
            message = ChatCompletionMessage(role="assistant", tool_calls=[call])
        else:
            assert result in messages[-1]["content"]
            message = ChatCompletionMessage(role="assistant", content=final)
        return SimpleNamespace(choices=[SimpleNamespace(message=message)])

    client = SimpleNamespace(chat=SimpleNamespace(completions=SimpleNamespace(create=create)))
    assert asyncio.run(calculator.agent(client, **calculator.question(30, 40))) == reward


def test_a_search_shows_the_best_entry_that_the_episode_has_not_seen(monkeypatch):
    towns = [{"name": "Ab", "year": "1200", "goods": "tea"}, {"name": "Cd", "year": "1300", "goods": "tea"}]
    monkeypatch.setattr(atlas, "TOWNS", towns)
    environment = atlas.Atlas()
    environment.reset()
    assert environment.search("Ef") == "Nothing found."
    assert environment.search("When was cd founded?") == "Cd, founded in 1300, exports tea."
    assert environment.search("Cd tea") == "Ab, founded in 1200, exports tea."
    assert environment.search("tea") == "Nothing found."
    environment.reset()
    assert environment.search("1300") == "Cd, founded in 1300, exports tea."


def test_the_atlas_s_reward_reads_only_the_model_s_last_word():
    right = [[said("It is Tea.")], [said(""), said("Nothing found.", "tool"), said("tea")]]
    wrong = [[said("tea or salt")], [said("")], [said(""), said("Ab exports tea.", "tool")]]
    assert atlas.score(right + wrong, ["tea"] * 5) == [1, 1, 0, 0, 0]


def test_one_search_finds_each_held_out_answer():
    environment = atlas.Atlas()
    for row in atlas.make_rows()["held_out"]:
        environment.reset(**row)
        assert row["answer"] in atlas.words(environment.search(*subject(row)))


def test_demonstrations_show_the_schemas_that_rl_shows():
    tools = asyncio.run(ToolHandler([calculator.multiply], {}).describe()).tools
    methods = asyncio.run(ToolHandler([], {None: atlas.Atlas}).describe()).environments[None]
    assert json.dumps(calculator.make_rows()["sft"][0]["tools"]) == json.dumps(tools)
    assert json.dumps(atlas.make_rows()["sft"][0]["tools"]) == json.dumps(methods)


@pytest.mark.parametrize("example", [calculator, atlas])
def test_nothing_is_asked_about_twice_and_a_third_of_the_demonstrations_call(example):
    files = example.make_rows()
    subjects = [subject(row) for rows in files.values() for row in rows]
    assert len(set(subjects)) == len(subjects)
    calling = [row for row in files["sft"] if "tool_calls" in row["messages"][1]]
    assert 3 * len(calling) == len(files["sft"])
