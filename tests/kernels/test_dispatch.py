"""hw.kernels: what runs, what gives way, and that the result is the same."""

import shutil

import pytest
import torch

from tests.support import runs, tiny
from trainers import kernels
from trainers.config.errors import ConfigError
from trainers.kernels import c, dispatch


def notices(caplog):
    return [message for message in caplog.messages if "portable kernels" in message]


@pytest.mark.parametrize(
    ("case", "lora"), [*((case, 0) for case in tiny.FAST), ("llama", 2), ("gpt2", 2), ("qwen3_moe", 2), ("lfm2", 0)]
)
def test_native_and_portable_kernels_give_the_same_samples_and_weights(case, lora, small, tmp_path):
    words = [*small, f"model.path={tiny.save(tmp_path / 'model', case)}", f"model.lora.rank={lora}", "train.steps=2"]
    native, portable = (runs.here(tmp_path / form, *words, f"hw.kernels={form}") for form in ("native", "portable"))
    runs.assert_same(native, portable)
    assert [runs.summary(folder)["kernels"] for folder in (native, portable)] == ["c", "portable"]


def test_a_resume_may_change_the_kernels(small, tmp_path):
    whole = runs.here(tmp_path / "whole", *small, "checkpoint.every=2")
    shutil.copytree(whole, tmp_path / "moved", ignore=shutil.ignore_patterns("step-3", "final"))
    moved = runs.here(tmp_path / "moved", *small, "checkpoint.every=2", "hw.kernels=portable")
    runs.assert_same(moved, whole)
    assert runs.metrics(moved)[:2] == runs.metrics(whole)[:2] and runs.summary(moved)["kernels"] == "portable"


@pytest.mark.parametrize(("compiler", "reason"), [("no-such-cc", "no C compiler"), ("cc -fno-such", "cannot build")])
def test_with_no_compiler_the_run_goes_on_with_one_notice(compiler, reason, small, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(c, "load_backend", c.load_backend.__wrapped__)
    folder = runs.here(tmp_path / "auto", *small, "train.precision=bf16", "train.steps=1")
    (notice,) = notices(caplog)
    assert reason in notice and runs.summary(folder)["kernels"] == "portable"
    with pytest.raises(ConfigError, match=f"{reason}.*hw.kernels=auto"):
        runs.here(tmp_path / "native", *small, "hw.kernels=native")


def test_a_cache_that_cannot_be_written_costs_only_the_native_kernels(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRAINERS_CACHE", str(tmp_path / "file"))
    monkeypatch.setattr(c, "load_backend", c.load_backend.__wrapped__)
    kernels.start("auto", runs.CPU.torch_device)
    assert kernels.backend_name(runs.CPU.torch_device) == "portable" and "Set TRAINERS_CACHE" in notices(caplog)[0]


class WrongGradient(c.CBackend):
    def gate_backward(self, grad, gate, up):
        return super().gate_backward(grad * 1.001, gate, up)


class Failing(c.CBackend):
    def gate_forward(self, gate, up):
        raise RuntimeError("illegal instruction")


@pytest.mark.parametrize(("kind", "reason"), [(WrongGradient, "differ by 0.001"), (Failing, "illegal instruction")])
def test_a_kernel_that_fails_its_trial_gives_way_alone(kind, reason, sft, tmp_path, monkeypatch, caplog, capsys):
    expected = runs.here(tmp_path / "expected", *sft)
    monkeypatch.setattr(c, "load_backend", lambda dtype: kind(c.build.load(dtype)))
    runs.assert_same(runs.here(tmp_path / "auto", *sft), expected)
    (notice,) = notices(caplog)
    assert "gated_silu" in notice and reason in notice
    assert "c, but portable for gated_silu" in capsys.readouterr().out
    with pytest.raises(ConfigError, match=f"gated_silu.*{reason}"):
        runs.here(tmp_path / "native", *sft, "hw.kernels=native")
    assert not (tmp_path / "native/metrics.jsonl").exists()


@pytest.mark.parametrize(("width", "count"), [(80, 0), (514, 2)])
def test_an_odd_head_is_right_or_takes_the_portable_form_with_a_notice(width, count, small, tmp_path, caplog):
    words = [*small, f"model.path={tiny.save(tmp_path / 'model', head_dim=width, vocab_size=1009)}", "train.steps=1"]
    runs.assert_same(runs.here(tmp_path / "auto", *words), runs.here(tmp_path / "plain", *words, "hw.kernels=portable"))
    assert len(notices(caplog)) == count


def test_a_device_with_no_native_form_needs_no_notice_and_refuses_native(monkeypatch, caplog):
    monkeypatch.setattr(dispatch, "native_backend", lambda *_: None)
    kernels.start("auto", runs.CPU.torch_device)
    assert kernels.describe(runs.CPU.torch_device) == "portable" and not caplog.text
    with pytest.raises(ConfigError, match="has only portable ones"):
        kernels.start("native", runs.CPU.torch_device)


def test_the_portable_form_gives_sdpa_no_bias(small, tmp_path, monkeypatch):
    """Ascend takes its fused kernel only for a boolean mask, or none."""
    real, masks = torch.nn.functional.scaled_dot_product_attention, set()

    def noting(query, key, value, mask=None, **options):
        masks.add(None if mask is None else mask.dtype)
        return real(query, key, value, mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    runs.here(tmp_path, *small, "hw.kernels=portable", "train.steps=1")
    assert torch.bool in masks and masks <= {torch.bool, None}
