"""Multi-turn rollouts."""

import re

import numpy as np
import pytest
import torch

from tests.support import runs, tiny
from trainers.config.errors import CannotLearn
from trainers.devices.cpu import Cpu
from trainers.rollout.decoding.runner import ModelRunner

ENVIRONMENT = """
import os, signal, time

sessions = {}

def remembering(turns, n):
    assert len(turns) == 1 or (n, *turns[:-1]) in sessions
    sessions[(n, *turns)] = True
    return "ab"

def echo(turns, n):
    return None if len(turns[-1]) > 12 else f"{n}+{len(turns)}abcde"

def broken(turns):
    return 7

async def telling(turns, answer):
    return f"{answer} "

def flaky(turns, n):
    if n == 1:
        raise KeyError("no page")
    return "ab"

def hanging(turns, n):
    if n == 3:
        if os.environ.get("INTERRUPT"):
            os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)
"""


@pytest.fixture
def words(small, tmp_path):
    (tmp_path / "mine.py").write_text(ENVIRONMENT)
    settings = [f"rollout.environment={tmp_path}/mine.py:echo", "rollout.max_reply_tokens=4", "rollout.max_turns=3"]
    return [*small, *settings, "rollout.max_new_tokens=40", "algo=dr_grpo", "data.shuffle=false", "train.steps=1"]


def test_replies_are_capped_framed_and_carry_no_loss(words, tmp_path):
    folder, tokenizer, stock = runs.here(tmp_path / "run", *words), tiny.tokenizer(), tiny.model()
    (samples,), (row,), loss, replies = runs.rollouts(folder), runs.metrics(folder), 0, []
    for sample in samples:
        ids = np.array(sample["response_ids"])
        mask = np.array(sample.get("loss_mask", [1] * len(ids)), dtype=bool)
        added = tokenizer.decode(ids[~mask]).removeprefix("<eos>").replace("<assistant><eos>", "<assistant>")
        replies.append(added.count("<user>"))
        assert added == "".join(f"<user>{sample['group']}+{turn + 1}a<eos><assistant>" for turn in range(replies[-1]))
        log_probs = tiny.stock_log_probs(stock, sample["prompt_ids"], ids)
        loss = loss - sample["advantage"] * log_probs[torch.from_numpy(mask)].sum() / (len(samples) * 40)
    loss.backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in stock.parameters()]).norm().item()
    assert set(replies) == {0, 1, 2} and row["grad_norm"] == pytest.approx(norm, rel=1e-4)
    assert row["rollout/logprob_gap"] < 1e-5


def test_the_cache_is_kept_across_turns_and_budgets_change_nothing(words, tmp_path, monkeypatch):
    small = runs.here(
        tmp_path / "small", *words, "rollout.kv_tokens=1", "rollout.max_sequences=3", "train.micro_tokens=1"
    )
    real, prefilled = ModelRunner._prefill, []

    def prefill(self, batch):
        prefilled.extend(row.num_cached for row in batch.sequences)
        return real(self, batch)

    monkeypatch.setattr(ModelRunner, "_prefill", prefill)
    runs.assert_same(small, runs.here(tmp_path / "run", *words))
    assert prefilled.count(0) == 3 < len(prefilled)


def test_replies_are_the_same_when_many_tokens_are_decoded_between_looks(words, tmp_path, monkeypatch):
    expected = runs.here(tmp_path / "one", *words)
    monkeypatch.setattr(Cpu, "lookahead", 5)
    runs.assert_same(runs.here(tmp_path / "many", *words), expected)


def test_an_environment_that_always_fails_stops_the_run_and_names_the_row(words, tmp_path):
    with pytest.raises(
        CannotLearn, match=r"of the environment.*rows.jsonl, line \d, it raised TypeError: it returned 7"
    ):
        runs.here(tmp_path / "run", *words, f"rollout.environment={tmp_path}/mine.py:broken")


def test_an_environment_keeps_its_state_between_turns(words, tmp_path):
    folder = runs.here(tmp_path / "run", *words, f"rollout.environment={tmp_path}/mine.py:remembering")
    (row,), (samples,) = runs.metrics(folder), runs.rollouts(folder)
    assert row["tools/failures"] == 0 and any(sample["response"].count("ab") >= 2 for sample in samples)


def test_a_model_on_the_plain_path_gets_its_replies_in_rounds(words, tmp_path):
    words += [f"rollout.environment={tmp_path}/mine.py:remembering", f"model.path={tiny.save(tmp_path / 'm', 'mamba')}"]
    folder = runs.here(tmp_path / "run", *words)
    (row,) = runs.metrics(folder)
    assert row["rollout/turns"] > 1 and row["rollout/logprob_gap"] < 1e-4 < row["grad_norm"]


def test_the_default_reward_reads_the_models_own_turns_alone(words, tmp_path):
    words += [f"rollout.environment={tmp_path}/mine.py:telling", "reward=math", "reward.function=null"]
    (samples,) = runs.rollouts(runs.here(tmp_path / "run", *words, "rollout.samples=16", "rollout.max_turns=2"))
    told = 0
    for sample in (sample for sample in samples if "loss_mask" in sample):
        own = np.array(sample["response_ids"])[np.array(sample["loss_mask"], dtype=bool)]
        answer = sample["row"]["answer"]
        if answer not in tiny.tokenizer().decode(own):
            assert sample["score"] == 0
            told += re.findall(r"\d+", sample["response"])[-1] == answer
    assert told  # Some responses have the environment's answer as their last number.


def test_an_episode_whose_call_fails_is_dropped_and_counted(words, tmp_path):
    folder = runs.here(tmp_path / "run", *words, f"rollout.environment={tmp_path}/mine.py:flaky")
    (row,), (samples,) = runs.metrics(folder), runs.rollouts(folder)
    ended = [sample["response_ids"][-1] in (tiny.EOS, tiny.STOP) for sample in samples]
    dropped = [has_ended and sample["group"] == 1 for has_ended, sample in zip(ended, samples, strict=True)]
    assert [sample["reward"] is None for sample in samples] == dropped
    assert [sample["failure"] is not None for sample in samples] == dropped
    assert row["tools/failures"] == sum(dropped) > 0 == row["reward/failures"] and row["grad_norm"] > 0
    calls = 0
    for sample in samples:
        own = np.compress(sample.get("loss_mask", [1] * len(sample["response_ids"])), sample["response_ids"])
        calls += min(np.isin(own, [tiny.EOS, tiny.STOP]).sum(), 2)  # The last of three turns gets no reply.
    assert row["tools/calls"] == calls


def test_a_call_that_hangs_is_timed_out(words, tmp_path, caplog):
    words += [f"rollout.environment={tmp_path}/mine.py:hanging", "train.batch_size=4", "rollout.samples=2"]
    (row,) = runs.metrics(runs.here(tmp_path / "run", *words, "rollout.tool_timeout_seconds=0.5"))
    assert row["tools/failures"] > 0 and "line 4, it did not return within rollout.tool_timeout_seconds" in caplog.text


def test_ctrl_c_is_heard_while_a_call_hangs_and_the_last_whole_step_is_saved(words, tmp_path, monkeypatch):
    monkeypatch.setenv("INTERRUPT", "1")
    words += [f"rollout.environment={tmp_path}/mine.py:hanging", "train.steps=3", "rollout.tool_timeout_seconds=1e4"]
    folder = runs.here(tmp_path / "run", *words)
    assert runs.summary(folder)["status"] == "interrupted" and (folder / "checkpoints/step-1/state.json").exists()
