"""verl's and OpenRLHF's functions, and an OpenRLHF server on loopback."""

import contextlib
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from tests.support import runs, tiny
from tests.support.grading import outcomes, reward_input
from trainers.config.errors import CannotLearn, ConfigError
from trainers.rewards import openrlhf
from trainers.rewards.math import is_correct
from trainers.rewards.process import RewardProcess
from trainers.user_code import caller

# A folder with verl/aime-2024.parquet and gsm8k/test.jsonl.
REAL_DATA = Path(os.environ.get("REAL_DATA", "/absent"))
INPUTS = reward_input(["2", "33"], {"answer": "2"})
FUNCTIONS = """
import numpy as np

def verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": len(solution_str) + extra_info["index"], "right": solution_str == ground_truth, "by": data_source}

async def short(solution_str, ground_truth, **_):
    return float(solution_str == ground_truth)

def fussy(solution_str):
    return 1 / (len(solution_str) - 1)

def annealed(completions, trainer_state):
    return [trainer_state.global_step / trainer_state.max_steps + offset for offset in (-1, 1, -1, 1)]

def is_labelled(completions, answer):
    return [(one == "the label") * 2 * (place % 2) for place, one in enumerate(answer)]

def openrlhf(queries, prompts, labels, **_):
    right = [query.removeprefix(prompt) == label + "<eos>" for query, prompt, label in zip(queries, prompts, labels)]
    return {"rewards": np.array(right, dtype=float), "scores": right, "extra_logs": {"size": [1, 2]}}

def logging(completions, log_metric, log_extra):
    log_metric("length", np.mean([len(text) for text in completions]))
    log_extra("reversed", [text[::-1] for text in completions])
    return [text.count("<user>") for text in completions]
"""


@pytest.fixture
def functions(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return tmp_path / "mine.py"


def open_reward(*words, rows=()):
    return contextlib.closing(RewardProcess(runs.job(*words).config, rows))


def score(*words):
    with open_reward(*words) as reward:
        return outcomes(reward.submit(INPUTS))


def test_a_function_is_told_by_its_signature(functions):
    assert score("reward=python", f"reward.function={functions}:short") == [1, 0]
    assert score("reward=python", f"reward.function={functions}:fussy") == [
        "raised ZeroDivisionError: division by zero (at mine.py:11)",
        1,
    ]
    with open_reward("reward=python", f"reward.function={functions}:openrlhf") as reward:
        grades = reward.submit(INPUTS)(lambda: None)
    assert [(one.score, one.parts) for one in grades] == [(1, {"size": 1}), (0, {"size": 2})]


def test_openrlhfs_single_numbers_are_read():
    grades = openrlhf.grades({"rewards": [1, 2], "extra_logs": {"mean": np.array(1.5), "odd": [1, 2, 3]}}, 2)
    assert [one.parts for one in grades] == [{"mean": 1.5}] * 2
    assert [openrlhf.grades(one, 1)[0].score for one in (3, {"rewards": 3}, {"rewards": np.array(3)})] == [3] * 3
    assert openrlhf.grades({"rewards": 3}, 2)[0].failure


def test_labels_that_would_not_be_sent_are_refused(functions, server):
    for words in (server.words, ["reward=python", f"reward.function={functions}:openrlhf"]):
        with pytest.raises(ConfigError, match=r"row 2 has `label` .* Set data.answer_key=label"):
            open_reward(*words, rows=[("row 1", {"prompt": "a"}), ("row 2", {"prompt": "a", "label": "b"})])


def test_a_run_tells_what_each_part_made_of_each_response(small, functions, tmp_path):
    words = ["reward=mix", "reward.function=null", "algo=grpo", "train.steps=1", "data.shuffle=false"]
    words += [f"reward.parts.tags.function={functions}:logging", f"reward.parts.more.function={functions}:short"]
    folder = runs.here(tmp_path / "run", *small, *words)
    (row,), (samples,) = runs.metrics(folder), runs.rollouts(folder)
    for sample in samples:
        text = tiny.tokenizer().decode(sample["response_ids"]).removesuffix("<eos>").removesuffix("<stop>")
        assert sample["response"] == text == sample["extras"]["tags/reversed"][::-1]
        assert sample["parts"]["tags"] == sample["response_ids"].count(tiny.SPECIAL.index("<user>"))
        assert sample["truncated"] == (sample["response_ids"][-1] not in (tiny.EOS, tiny.STOP))
        assert sample["row"]["n"] == sample["group"]
    rewards = np.reshape([sample["reward"] for sample in samples], (3, 4))
    assert row["reward/std"] == pytest.approx(rewards.std()) and rewards.any()
    assert row["reward/zero_std_fraction"] == pytest.approx(np.mean(rewards.std(axis=1) == 0))
    assert row["reward/parts/tags/length"] == pytest.approx(np.mean([len(sample["response"]) for sample in samples]))
    assert row["reward/failures/tags"] == 0 and 0 < row["timing/reward/tags"] < row["timing/all"]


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
    assert (
        100 < last["reward/parts/mine"] <= 100 + 6 * len("<assistant>")
        and 0 <= last["reward/parts/mine/right"] < 1
        and last["grad_norm"] > 0
    )
    assert last["reward/mean"] == pytest.approx(last["reward/parts/mine"] + 0.5 * last["reward/parts/math"])


def test_a_function_can_follow_the_steps(small, functions, tmp_path):
    rows = runs.metrics(runs.here(tmp_path / "run", *small, "algo=grpo", f"reward.function={functions}:annealed"))
    assert [row["reward/mean"] for row in rows] == pytest.approx([0, 1 / 3, 2 / 3])


def test_the_named_column_is_the_answer(common, functions, tmp_path):
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": "Well?", "response": "a draft", "label": "the label"}])
    words = [f"data.train={rows}", "data.answer_key=label", "reward=mix", "reward.parts.math.weight=1", "algo=grpo"]
    words += [f"reward.parts.mine.function={functions}:is_labelled", "rollout.max_new_tokens=2", "train.steps=1"]
    assert runs.metrics(runs.here(tmp_path / "run", *common, *words))[-1]["reward/parts/mine"] == 1


@pytest.fixture
def server(monkeypatch):
    """It behaves as the next item of `plan` says, and then as `behave` says of the request."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append(request)
            behaviour = server.plan.pop(0) if server.plan else server.behave(request)
            if behaviour == "slow":
                return time.sleep(1)
            self.send_response({"down": 503, "busy": 429}.get(behaviour, 200))
            self.end_headers()
            rewards = [1.0] if behaviour == "short" else [1.0, -1.0]
            self.wfile.write(b"<html>" if behaviour == "garbled" else json.dumps({"rewards": rewards}).encode())

    monkeypatch.setattr(caller, "FIRST_PAUSE", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.words = [], ["reward=http", f"reward.url=http://127.0.0.1:{server.server_port}/get_reward"]
        server.plan, server.behave = [], lambda request: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_server_that_is_slow_fails_and_answers_short_is_asked_again(server):
    server.plan = ["slow", "down", "short", "garbled"]
    assert score(*server.words, "reward.timeout_seconds=0.5") == [1, -1] and len(server.seen) == 5
    prompt = INPUTS.rendered
    assert server.seen[0] == {"query": [f"{prompt}2<eos>", f"{prompt}33"], "prompts": [prompt] * 2, "labels": ["2"] * 2}
    server.plan = ["short"] * 2
    assert all("answers [1.0] to 2 queries" in failure for failure in score(*server.words, "reward.retries=1"))


def test_requests_are_in_flight_together_and_those_refused_are_made_again_alone(server):
    together, in_flight = threading.Barrier(4), []

    def behave(request):
        if len(server.seen) <= 4:
            together.wait(timeout=30)
            return "busy"
        in_flight.append(len(server.seen))
        time.sleep(0.02)
        return None if in_flight[-1] == len(server.seen) else "busy"

    server.behave = behave
    with open_reward(*server.words, "reward.concurrency=4", "reward.retries=1") as reward:
        assert list(map(outcomes, [reward.submit(INPUTS) for _ in range(4)])) == [[1, -1]] * 4
    assert in_flight == [5, 6, 7, 8]


def test_a_sync_judges_calls_are_in_flight_together_from_the_first(server, tmp_path):
    together = threading.Barrier(8)
    server.behave = lambda request: together.wait(timeout=30)
    (tmp_path / "judge.py").write_text(
        "import json, urllib.request\n"
        "def f(solution_str):\n"
        f"    with urllib.request.urlopen('http://127.0.0.1:{server.server_port}', b'[]') as response:\n"
        "        return json.load(response)['rewards'][0] * len(solution_str)\n"
    )
    with open_reward("reward=python", f"reward.function={tmp_path}/judge.py:f") as reward:
        assert list(map(outcomes, [reward.submit(INPUTS) for _ in range(4)])) == [[1, 2]] * 4


def test_a_part_that_goes_on_refusing_half_the_prompts_stops_the_run_saved(small, server, tmp_path):
    server.behave = lambda request: "busy" if request["labels"][0] in "57" else None
    words = ["reward=mix", "reward.function=null", "algo=grpo", "data.shuffle=false", "rollout.samples=2"]
    words += ["train.batch_size=4", server.words[1].replace("reward.", "reward.parts.judge."), "reward.retries=2"]
    with pytest.raises(CannotLearn, match=r"4 of the last 16 .*max_failed=0.05.* 429.*part judge.* saved at step 1"):
        runs.here(tmp_path, *small, *words)
    assert len(server.seen) == 8 + 2 * 2


@pytest.mark.skipif(not REAL_DATA.exists(), reason="REAL_DATA names no folder")
def test_real_data(common, functions, tmp_path):
    for row in runs.lines(REAL_DATA / "gsm8k/test.jsonl"):
        number = int(row["answer"].rpartition("####")[2].replace(",", ""))
        spellings = [f"{number:,}", f"${number:,}.00".replace("$-", "-$"), f"\\boxed{{{number}}}"]
        assert all(is_correct([f"So it is {one}."], row["answer"]) for one in spellings), row
        assert not is_correct([f"So it is {number + 1}."], row["answer"])
    words = [f"data.train={REAL_DATA}/verl/aime-2024.parquet", "reward=python", f"reward.function={functions}:verl"]
    last = runs.metrics(runs.here(tmp_path / "run", *common, *words, "rollout.max_new_tokens=6", "train.steps=1"))[-1]
    assert last["grad_norm"] > 0 and last["reward/failures"] == 0
