import contextlib
import copy

import pytest

from tests.rollout.test_sampler import STOPS, requests, sample, tokens
from tests.support import tiny
from tests.support.recorder import Recorder
from trainers.devices import Device
from trainers.models.paths import choose_path
from trainers.rollout import builtin
from trainers.rollout.base import Sampling

SAMPLING = Sampling(4, 40, STOPS)


def recorded(stock, recorder, monkeypatch):
    """The samples with the recorder, and without."""
    model = choose_path(copy.deepcopy(stock), 1.0, 128)
    monkeypatch.setattr(builtin, "prepacked", lambda _: contextlib.nullcontext())  # as on a GPU
    expected = sample(model, requests(), SAMPLING)
    monkeypatch.setattr(Device, "recorder", lambda _: recorder)
    return sample(model, requests(), SAMPLING), expected


@pytest.mark.parametrize("case", ["llama", "qwen3", "gpt2", "gemma2_soft_caps", "mistral_window"])
def test_replayed_pieces_draw_the_same_tokens_as_rows_come_and_go(case, monkeypatch, caplog):
    groups, expected = recorded(tiny.model(case), recorder := Recorder(), monkeypatch)
    assert tokens(groups) == tokens(expected) and recorder.replays > 60 and not caplog.text
    assert groups[0][0].log_probs == pytest.approx(expected[0][0].log_probs, abs=1e-5)


def test_a_model_that_waits_for_the_device_goes_without_graphs(monkeypatch, caplog):
    stock = tiny.model()
    stock.model.norm.register_forward_hook(lambda _, __, hidden: hidden if hidden.isfinite().all() else None)
    groups, expected = recorded(stock, Recorder(), monkeypatch)
    assert tokens(groups) == tokens(expected) and caplog.text.count("without graphs") == 1
    assert "synchronizing" in caplog.text


def test_a_recording_that_gives_other_results_is_not_used(monkeypatch, caplog):
    class Stale(Recorder):
        def end(self):
            super().end()
            return lambda: None

    groups, expected = recorded(tiny.model(), Stale(), monkeypatch)
    assert tokens(groups) == tokens(expected) and "their results differ" in caplog.text
