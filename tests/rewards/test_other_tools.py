"""verl's and OpenRLHF's functions, and an OpenRLHF server on loopback."""

import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support import runs, tiny
from trainers.rewards.base import Attempts
from trainers.rewards.math import is_correct
from trainers.rewards.process import RewardProcess

# A folder with verl/aime-2024.parquet and gsm8k/test.jsonl.
REAL_DATA = Path(os.environ.get("REAL_DATA", "/absent"))
ATTEMPTS = Attempts("1+1?", ["2", "33"], [[1], [2]], {"answer": "2"}, "<user>1+1?<assistant>", ["2<eos>", "33"])
FUNCTIONS = """
import numpy as np

def verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": len(solution_str) + extra_info["index"], "right": solution_str == ground_truth, "by": data_source}

async def short(solution_str, ground_truth, **_):
    return float(solution_str == ground_truth)

def fussy(solution_str):
    return 1 / (len(solution_str) - 1)

def annealed(completions, trainer_state):
    return [trainer_state.global_step / trainer_state.max_steps] * len(completions)

def is_labelled(completions, answer):
    return [float(one == "the label") for one in answer]

def openrlhf(queries, prompts, labels, **_):
    right = [query.removeprefix(prompt) == label + "<eos>" for query, prompt, label in zip(queries, prompts, labels)]
    return {"rewards": np.array(right, dtype=float), "scores": right, "extra_logs": {"size": [1, 2]}}
"""


@pytest.fixture
def functions(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return tmp_path / "mine.py"


def score(*words):
    process = RewardProcess(runs.job(*words).config, [])
    try:
        return process.score(ATTEMPTS)
    finally:
        process.close()


def test_a_function_is_told_by_its_signature(functions):
    assert score("reward=python", f"reward.function={functions}:short") == [1, 0]
    assert score("reward=python", f"reward.function={functions}:fussy") == [
        "raised ZeroDivisionError: division by zero (at mine.py:11)",
        1,
    ]
    scores = score("reward=python", f"reward.function={functions}:openrlhf")
    assert scores == [1, 0] and [one.parts for one in scores] == [{"size": 1}, {"size": 2}]


def test_verl_rows_train_with_a_verl_reward_and_each_part_of_a_mix_is_logged(common, functions, tmp_path):
    row = {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": "1+1?"}],
        "reward_model": {"ground_truth": "2"},
    }
    words = [
        f"data.train={tiny.write_rows(tmp_path / 'a.jsonl', [row | {'extra_info': {'index': 100}}])}",
        "reward=mix",
    ]
    words += [
        f"reward.parts.mine.function={functions}:verl",
        "reward.parts.math.weight=0.5",
        "rollout.max_new_tokens=6",
    ]
    last = runs.metrics(runs.here(tmp_path / "run", *common, *words, "algo=grpo"))[-1]
    assert 100 < last["reward/parts/mine"] <= 106 and 0 <= last["reward/parts/mine/right"] < 1 and last["grad_norm"] > 0
    assert last["reward/mean"] == pytest.approx(last["reward/parts/mine"] + 0.5 * last["reward/parts/math"])


def test_a_function_can_follow_the_steps(small, functions, tmp_path):
    rows = runs.metrics(runs.here(tmp_path / "run", *small, "algo=grpo", f"reward.function={functions}:annealed"))
    assert [row["reward/mean"] for row in rows] == pytest.approx([0, 1 / 3, 2 / 3])


def test_the_named_column_is_the_answer_and_math_warns_of_words(common, functions, tmp_path, caplog):
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": "Well?", "response": "a draft", "label": "the label"}])
    words = [f"data.train={rows}", "data.answer_key=label", "reward=mix", "reward.parts.math.weight=1", "algo=grpo"]
    words += [f"reward.parts.mine.function={functions}:is_labelled", "rollout.max_new_tokens=2", "train.steps=1"]
    assert runs.metrics(runs.here(tmp_path / "run", *common, *words))[-1]["reward/parts/mine"] == 1
    assert "such as 'the label' only after ####" in caplog.text


@pytest.mark.parametrize("response", ["\\boxed{3 million}", "#### 3 or maybe 4"])
def test_math_gives_nothing_for_a_scaled_or_hedged_answer(response):
    assert not is_correct(response, "3")


@pytest.fixture
def server():
    """It behaves as the next item of `plan` says, and then well."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.seen.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            behaviour = server.plan.pop(0) if server.plan else None
            if behaviour == "slow":
                return time.sleep(1)
            self.send_response(503 if behaviour == "down" else 200)
            self.end_headers()
            rewards = [1.0] if behaviour == "short" else [1.0, -1.0]
            self.wfile.write(b"<html>" if behaviour == "garbled" else json.dumps({"rewards": rewards}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.words = [], ["reward=http", f"reward.url=http://127.0.0.1:{server.server_port}/get_reward"]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_server_that_is_slow_fails_and_answers_short_is_asked_again(server):
    server.plan = ["slow", "down", "short", "garbled"]
    assert score(*server.words, "reward.timeout_seconds=0.5") == [1, -1] and len(server.seen) == 5
    prompt = ATTEMPTS.rendered
    assert server.seen[0] == {"query": [f"{prompt}2<eos>", f"{prompt}33"], "prompts": [prompt] * 2, "labels": ["2"] * 2}
    server.plan = ["short"] * 5
    assert all("failed 5 times; last, it answers [1.0] to 2 queries" in failure for failure in score(*server.words))


@pytest.mark.skipif(not REAL_DATA.exists(), reason="REAL_DATA names no folder")
def test_real_data(common, functions, tmp_path):
    for row in runs.lines(REAL_DATA / "gsm8k/test.jsonl"):
        number = int(row["answer"].rpartition("####")[2].replace(",", ""))
        spellings = [f"{number:,}", f"${number:,}.00".replace("$-", "-$"), f"\\boxed{{{number}}}"]
        assert all(is_correct(f"So it is {one}.", row["answer"]) for one in spellings), row
        assert not is_correct(f"So it is {number + 1}.", row["answer"])
    words = [f"data.train={REAL_DATA}/verl/aime-2024.parquet", "reward=python", f"reward.function={functions}:verl"]
    last = runs.metrics(runs.here(tmp_path / "run", *common, *words, "rollout.max_new_tokens=6", "train.steps=1"))[-1]
    assert last["grad_norm"] > 0 and last["reward/failures"] == 0
