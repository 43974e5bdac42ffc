"""All of decoding from graphs but the capture itself, with a recorder that replays operations."""

import dataclasses

import pytest
import torch

from tests.support import runs, tiny
from tests.support.recorder import Recorder
from tests.support.sampling import STOPS, requests, sample, tokens
from trainers import kernels
from trainers.config.schema import Config, TrainConfig
from trainers.devices.cpu import Cpu
from trainers.models.fast_path import wrap_causal_lm
from trainers.rollout.base import Sampling
from trainers.rollout.builtin import BuiltinSampler
from trainers.rollout.decoding.graphs import DecodeGraphs
from trainers.rollout.decoding.kv_cache import KVCache

SAMPLING = Sampling(4, 40, STOPS)


def as_an_accelerator(recorder, monkeypatch):
    monkeypatch.setattr(Cpu, "recorder", lambda _: recorder)
    monkeypatch.setattr(Cpu, "lookahead", 8)
    monkeypatch.setattr("trainers.rollout.builtin.DecodeTapes", lambda: DecodeGraphs(runs.CPU))


def recorded(stock, recorder, monkeypatch, sampling=SAMPLING):
    """The samples with the recorder, and without."""
    model = wrap_causal_lm(stock, 1.0, 128)
    expected = sample(model, requests(), sampling)
    as_an_accelerator(recorder, monkeypatch)
    return sample(model, requests(), sampling), expected


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama", {}),
        ("qwen3", {"top_k": 9, "top_p": 0.9}),
        ("gpt2", {"temperature": 0.0}),
        ("gemma2_soft_caps", {}),
        ("mistral_window", {"temperature": 0.7}),
        ("qwen3_5", {}),
        ("lfm2", {}),
    ],
    ids=str,
)
def test_replayed_steps_draw_the_same_tokens_as_rows_come_and_go(case, settings, monkeypatch, caplog):
    recorder = Recorder()
    groups, expected = recorded(tiny.model(case), recorder, monkeypatch, dataclasses.replace(SAMPLING, **settings))
    assert tokens(groups) == tokens(expected) and recorder.replays >= 39 and not caplog.text
    assert groups[0][0].log_probs == pytest.approx(expected[0][0].log_probs, abs=1e-5)


def test_graphs_serve_a_new_cache_and_new_values_until_the_weights_move(monkeypatch):
    model, recorder, sampling = wrap_causal_lm(tiny.model(), 1.0, 128), Recorder(), Sampling(4, 12, frozenset())
    head = model.hf_model.get_output_embeddings().weight
    original, changed = head.data.clone(), head.data.flip(0)
    expected = []
    for value in (changed, original):
        head.data.copy_(value)
        expected.append(tokens(sample(model, requests(), sampling)))
    assert expected[0] != expected[1]

    as_an_accelerator(recorder, monkeypatch)
    spoiled = []  # They are kept, so that the next cache lies elsewhere.

    @torch.inference_mode()
    def release(cache):
        spoiled.extend(store.fill_(torch.nan) for layer in cache.layers for store in (layer.keys, layer.values))

    monkeypatch.setattr(KVCache, "release", release)
    sampler = BuiltinSampler(Config(train=TrainConfig(micro_tokens=4096)), runs.CPU)

    def rollout():
        with sampler.serve(model, lambda: None) as generate:
            return tokens([group for _, group in sorted(generate(requests(), sampling), key=lambda pair: pair[0])])

    assert rollout() == expected[1] and recorder.recordings == 1
    head.data.copy_(changed)
    assert rollout() == expected[0] and recorder.recordings == 1
    head.data = original
    assert rollout() == expected[1] and recorder.recordings == 2


def test_a_recording_that_runs_out_of_memory_takes_the_earlier_graphs_with_it(monkeypatch):
    class Tight(Recorder):
        def record(self, work):
            if self.recordings == 1:
                self.recordings += 1
                raise torch.OutOfMemoryError
            replay, result = super().record(work)
            is_early = self.recordings == 1

            def checked():
                assert not (is_early and self.recordings > 1)
                replay()

            return checked, result

    groups, expected = recorded(tiny.model(), recorder := Tight(), monkeypatch)
    assert tokens(groups) == tokens(expected) and recorder.recordings > 2


def test_portable_attention_is_never_recorded(monkeypatch, caplog):
    kernels.start("portable", runs.CPU.torch_device)
    groups, expected = recorded(tiny.model(), recorder := Recorder(), monkeypatch)
    assert tokens(groups) == tokens(expected) and not recorder.recordings and not caplog.text


def test_a_model_that_waits_for_the_device_goes_without_graphs(monkeypatch, caplog):
    stock = tiny.model()
    stock.model.norm.register_forward_hook(lambda _, __, hidden: hidden if hidden.isfinite().all() else None)
    groups, expected = recorded(stock, Recorder(), monkeypatch)
    assert tokens(groups) == tokens(expected) and caplog.text.count("without graphs") == 1
    assert "synchronizing" in caplog.text


def test_a_recording_that_gives_other_results_is_not_used(monkeypatch, caplog):
    class Stale(Recorder):
        def record(self, work):
            return lambda: None, work()

    groups, expected = recorded(tiny.model(), Stale(), monkeypatch)
    assert tokens(groups) == tokens(expected) and "their results differ" in caplog.text
