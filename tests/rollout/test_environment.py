"""Multi-turn rollouts."""

import numpy as np
import pytest
import torch

from tests.support import runs, tiny
from trainers.config.errors import RunError
from trainers.devices.cpu import Cpu
from trainers.rollout.builtin import BuiltinSampler

ENVIRONMENT = """
def echo(turns, n):
    return None if len(turns[-1]) > 12 else f"{n}+{len(turns)}abcde"

def broken(turns):
    return 7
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
    real, prefilled = BuiltinSampler._prefill, []

    def prefill(self, model, cache, batch, sampling):
        prefilled.extend(len(row.tokens) for row in batch.rows)
        return real(self, model, cache, batch, sampling)

    monkeypatch.setattr(BuiltinSampler, "_prefill", prefill)
    runs.assert_same(small, runs.here(tmp_path / "run", *words))
    assert prefilled == [0, 0, 0]


def test_replies_are_the_same_when_many_tokens_are_decoded_between_looks(words, tmp_path, monkeypatch):
    expected = runs.here(tmp_path / "one", *words)
    monkeypatch.setattr(Cpu, "lookahead", 5)
    runs.assert_same(runs.here(tmp_path / "many", *words), expected)


def test_an_environment_that_fails_stops_the_run_and_names_the_row(words, tmp_path):
    with pytest.raises(RunError, match=r"rows.jsonl, line \d \(TypeError: it returned 7"):
        runs.here(tmp_path / "run", *words, f"rollout.environment={tmp_path}/mine.py:broken")
