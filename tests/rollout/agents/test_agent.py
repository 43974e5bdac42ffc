"""A user's own loop, with the real `openai` client."""

import collections
import json

import numpy as np
import pytest

from tests.support import callers, runs, tiny
from tests.support.callers import TOOLS

AGENTS = """
import asyncio, json, os, time, openai

ASK = [{"role": "user", "content": "Hi"}]

async def refused(request):
    try:
        await request
    except openai.APIStatusError as error:
        return error.status_code

async def agent(client, case, **row):
    create = lambda messages=ASK, **more: client.chat.completions.create(model="m", messages=messages, **more)
    if case == "retry":
        first = await create()
        again = await create(extra_headers={"x-stainless-retry-count": "1"})
        assert first.choices == again.choices
    if case == "resample":
        await create()
        await create()
    if case == "stream":
        from tests.support.tools import SCHEMAS
        async with client.chat.completions.stream(model="m", messages=ASK, tools=SCHEMAS) as stream:
            message = (await stream.get_final_completion()).choices[0].message
        calls = message.tool_calls or ()
        replies = [{"role": "tool", "tool_call_id": call.id, "content": "<|im_end|>"} for call in calls]
        await create([*ASK, message.model_dump(), *replies, {"role": "user", "content": "More"}], tools=SCHEMAS)
    if case == "branch":
        history = [*ASK, (await create(max_tokens=2)).choices[0].message]
        await asyncio.gather(*(create([*history, {"role": "user", "content": word}]) for word in "xy"))
    if case == "stop":
        assert "tool" not in (await create(stop=["tool"])).choices[0].message.content
    if case == "protocol":
        assert [model.id async for model in client.models.list()] == ["policy"]
        assert await refused(client.with_options(api_key="other").models.list()) == 401
        assert await refused(create([{"role": "user", "content": "x" * 3000}])) == 400
        assert await refused(create([{"role": "user", "content": 7}])) == 400
        assert await refused(client.completions.create(model="m", prompt="x")) == 404
    if case == "endless":
        while True:
            await create()
    if case == "hang":
        await create()
        await asyncio.sleep(600)
    if case == "block":
        time.sleep(0.6)
        await create()
    if case == "crash":
        await create()
        os._exit(1)
    if case == "raise":
        raise KeyError("no such task")
    return 0.5
"""
CASES = ["retry", "resample", "stream", "branch", "stop", "protocol", "block", "endless", "hang", "raise"]


def by_episode(samples):
    episodes = collections.defaultdict(list)
    for sample in samples:
        episodes[sample["group"], sample["sample"]].append(sample)
    return list(episodes.values())


@pytest.fixture(scope="module")
def cases(calling, tmp_path_factory):
    """The sequences of each episode, by what its agent does."""
    folder = tmp_path_factory.mktemp("agents")
    (folder / "agents.py").write_text(AGENTS)
    rows = tiny.write_rows(folder / "rows.jsonl", [{"case": case} for case in CASES])
    words = [f"rollout.agent={folder}/agents.py:agent", f"data.train={rows}", f"train.batch_size={len(CASES)}"]
    words += ["reward.max_failed=1", "rollout.tool_timeout_seconds=2", "algo.entropy_coef=0.1"]
    episodes = by_episode(runs.rollouts(runs.here(folder / "run", *calling, *words))[0])
    return {case: [episode for episode in episodes if episode[0]["row"]["case"] == case] for case in CASES}


def test_sequences_share_their_episodes_advantage_and_the_gradient_is_the_stock_models(calling, tmp_path):
    words = [f"rollout.agent={TOOLS}:agent", "reward=python", f"reward.function={TOOLS}:results", *callers.PLAIN_SGD]
    folder = runs.here(tmp_path, *calling, *words)
    (samples,) = runs.rollouts(folder)
    callers.assert_stepped_by(callers.stock_gradient(samples), callers.model().state_dict(), runs.weights(folder))
    for episode in by_episode(samples):
        assert len(episode) == (2 if episode[0]["group"] == 0 else 1)
        assert len({sample["advantage"] for sample in episode}) == 1
        for sample in episode:  # The calls are still the single tokens that were drawn.
            own = np.compress(sample["loss_mask"], sample["response_ids"]).tolist()
            assert set(callers.tokenizer().convert_ids_to_tokens(own)) <= set(callers.WORDS)
    assert any(sample["response_ids"].count(callers.END) > 4 for sample in samples)
    for sample in samples:
        right = sum(message["content"] in ("3", "34") for message in sample["messages"] if message["role"] == "tool")
        assert sample["group"] != 1 or int(sample["score"]) == right  # This row's agent leaves the score to reward=.


def test_the_client_finds_all_that_it_expects(cases):
    for case in CASES[:7]:
        assert {(episode[0]["score"], episode[0]["failure"]) for episode in cases[case]} == {(0.5, None)}, case


def test_a_retry_is_trained_once_and_asking_again_draws_anew(cases):
    assert {len(episode) for episode in cases["retry"]} == {1}
    assert {len(episode) for episode in cases["resample"]} == {2}
    assert any(one["response_ids"] != other["response_ids"] for one, other in cases["resample"])


def test_a_streamed_answer_is_continued_by_ids_and_a_result_cannot_close_its_turn(cases):
    for (sample,) in cases["stream"]:
        assert sample["response_ids"].count(callers.END) == len(sample["messages"]) - 1
    assert any('"role": "tool"' in json.dumps(sample["messages"]) for (sample,) in cases["stream"])


def test_an_answer_that_two_branches_share_is_trained_once(cases):
    for one, other in cases["branch"]:
        shared = other["loss_mask"].index(0)
        assert one["response_ids"][:shared] == other["response_ids"][:shared] and shared in (1, 2)
        assert not any(one["loss_mask"][:shared]) and any(one["loss_mask"])


def test_no_token_after_a_stop_string_is_kept(cases):
    texts = [callers.tokenizer().convert_ids_to_tokens(sample["response_ids"]) for (sample,) in cases["stop"]]
    assert not any("tool" in "".join(text[:-1]) for text in texts) and any("tool" in text[-1] for text in texts)


def test_an_agent_that_fails_costs_its_own_episodes_alone(cases):
    assert {(len(episode), episode[0]["score"]) for episode in cases["endless"]} == {(4, None)}
    assert all("rollout.tool_timeout_seconds=2" in episode[0]["failure"] for episode in cases["hang"])
    assert all(episode[0]["failure"].startswith("raised KeyError") for episode in cases["raise"])


def test_an_agent_that_ends_the_process_is_the_only_one_to_fail(calling, tmp_path):
    (tmp_path / "agents.py").write_text(AGENTS)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"case": "resample"}, {"case": "crash"}])
    words = [f"rollout.agent={tmp_path}/agents.py:agent", f"data.train={rows}", "train.batch_size=2"]
    folder = runs.here(tmp_path / "run", *calling, *words, "rollout.samples=2", "algo.entropy_coef=0.1")
    found = [(len(episode), episode[0]["failure"]) for episode in by_episode(runs.rollouts(folder)[0])]
    assert found == [(2, None)] * 2 + [(1, "ended its process")] * 2
