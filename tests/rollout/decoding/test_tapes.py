"""Decoding from tapes gives the bits of the model's own code, and work that a tape cannot repeat is recognized."""

import gc
import weakref

import numpy as np
import pytest
import torch

from tests.support import runs, tiny
from tests.support.sampling import STOPS, requests, sample
from trainers import kernels
from trainers.config.schema import Config, TrainConfig
from trainers.kernels.c import tape
from trainers.models.fast_path import wrap_causal_lm
from trainers.rollout.base import Sampling
from trainers.rollout.builtin import BuiltinSampler
from trainers.rollout.decoding import tapes


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with each replay."""
    done, run_all = [], tape._run_all
    monkeypatch.setattr(tape, "_run_all", lambda calls: done.append(run_all(calls)))
    return done


def flat(groups):
    return [(response.ids.tolist(), response.log_probs.tolist()) for group in groups for response in group]


def eagerly(model, sampling, monkeypatch):
    """Return the samples without tapes, and from then on have a shape recorded at its second step."""
    monkeypatch.setattr(tapes, "EAGER_STEPS", np.inf)
    expected = flat(sample(model, requests(), sampling))
    monkeypatch.setattr(tapes, "EAGER_STEPS", 1)
    return expected


@pytest.mark.parametrize(
    ("case", "settings", "dtype"),
    [
        ("llama", {}, torch.float32),
        ("llama", {}, torch.bfloat16),
        ("llama", {}, torch.float16),
        ("qwen3", {"top_k": 9, "top_p": 0.9}, torch.float32),
        ("gpt2", {"temperature": 0.0}, torch.float32),
        ("gemma2_soft_caps", {}, torch.float32),
        ("mistral_window", {"temperature": 0.3}, torch.float32),
        ("qwen3_5", {}, torch.float32),
        ("lfm2", {}, torch.float32),
    ],
    ids=str,
)
def test_replayed_steps_give_the_same_bits_as_rows_come_and_go(case, settings, dtype, replays, monkeypatch, caplog):
    model, sampling = wrap_causal_lm(tiny.model(case), 1.0, 128).to(dtype), Sampling(4, 40, STOPS, **settings)
    expected = eagerly(model, sampling, monkeypatch)
    assert flat(sample(model, requests(), sampling)) == expected
    assert len(replays) >= 10 and not caplog.text


def test_the_log_probs_beside_banned_tokens_keep_their_bits(replays, monkeypatch):
    model, sampling = wrap_causal_lm(tiny.model(), 1.0, 128), Sampling(6, 40, frozenset())
    monkeypatch.setattr(model, "media_token_ids", (7, 8))
    expected = eagerly(model, sampling, monkeypatch)
    assert flat(sample(model, requests(), sampling)) == expected and replays


def test_tapes_follow_new_values_of_the_weights_and_their_moves(replays, monkeypatch):
    model, sampling = wrap_causal_lm(tiny.model("qwen3_5"), 1.0, 128), Sampling(1, 12, frozenset())
    sampler = BuiltinSampler(Config(train=TrainConfig(micro_tokens=4096)), runs.CPU)
    counts = []
    for moves in (False, False, True):
        for weight in model.parameters():
            weight.data = weight.data + 0.01 if moves else weight.data.add_(0.01)
        expected = eagerly(model, sampling, monkeypatch)
        replays.clear()
        with sampler.serve(model, lambda: None) as generate:
            assert flat(group for _, group in sorted(generate(requests(), sampling))) == expected
        counts.append(len(replays))
    assert counts == [10, 11, 9]  # Of 11 steps, two precede a tape, and the first tape is also tried once.


def test_a_tape_that_differs_from_the_models_code_is_dropped(monkeypatch, caplog):
    model, sampling = wrap_causal_lm(tiny.model(), 1.0, 128), Sampling(1, 12, frozenset())
    expected = eagerly(model, sampling, monkeypatch)
    monkeypatch.setattr(tape, "_run_all", lambda calls: None)
    assert flat(sample(model, requests(), sampling)) == expected
    assert caplog.text.count("without tapes") == 1


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[0].item(),
        lambda x: bool(x.sum() > 0),
        lambda x: x.tolist(),
        lambda x: np.asarray(x),
        lambda x: x[x > 0],
        lambda x: torch.where(x > 0),
        lambda x: x.repeat_interleave(x.long()),
        lambda x: x.tensor_split(x.long()),
        lambda x: torch.nn.functional.one_hot(x.long()),
    ],
)
@torch.inference_mode()
def test_work_that_depends_on_the_numbers_is_done_once_and_not_recorded(read):
    x = torch.ones(3)
    assert tape.Tapes([]).record(lambda: (read(x), x.add_(1))) is None
    assert x.tolist() == [2, 2, 2]


@torch.inference_mode()
def test_a_tape_shares_few_buffers_starts_from_its_constants_and_lets_the_weights_go():
    weight, x = torch.full([8], 2.0), torch.ones(2, 8)
    kernels.rms_norm(x, weight, 0.0)

    def work():
        total = torch.tensor([1.0]).add_(1)
        for _ in range(50):
            total = total + kernels.rms_norm(x * weight, weight, 0.0)
        x.copy_(-total.unsafe_chunk(1)[0] * x.unsafe_chunk(1)[0].abs())

    maker = tape.Tapes([weight])
    replay = maker.record(work)
    assert x.unique().tolist() == [-102]
    replay()
    assert x.unique().tolist() == [98 * 102]
    assert sum(map(len, maker._buffers.values())) <= 5
    maker.release()
    assert not any(any(buffer.tolist()) for buffers in maker._buffers.values() for buffer in buffers)

    memory = weakref.ref(weight.untyped_storage())
    weight.set_()
    gc.collect()
    assert memory() is None
