import numpy as np
import pytest
import torch

from tests.support import runs, tiny
from trainers.checkpoint.tensor_files import TensorReader
from trainers.config.errors import RunError
from trainers.config.schema import OptimConfig
from trainers.data.sample import Sample
from trainers.distributed.peers import Peers
from trainers.engines import reducer
from trainers.engines.base import ACTOR, Role, Update
from trainers.engines.ddp import DDPEngine
from trainers.models.fast_path import wrap_causal_lm
from trainers.optim.adamw import AdamW
from trainers.optim.schedule import learning_rate

SAMPLES = [Sample(np.arange(5, 9), np.arange(9, 12), np.ones(3, dtype=bool))]
OTHER = [Sample(np.arange(6, 9), np.arange(9, 12), np.ones(3, dtype=bool))]


def engine_for(*overrides):
    role = Role(lambda: wrap_causal_lm(tiny.model(), 1.0, 64), trainable=True)
    return DDPEngine(runs.job(*overrides).config, runs.CPU, Peers(), {ACTOR: role})


def weights(engine):
    return {name: tensor.clone() for kind, name, tensor in engine.state(ACTOR) if kind == "weight"}


def test_bf16_keeps_updates_that_are_too_small_for_it():
    engine = engine_for("train.precision=bf16")
    for _ in range(100):
        engine.update(Update(SAMPLES, lambda scores, _: (-scores.log_probs.sum(), {})), lr=1e-6)
    moved = (weights(engine)["model.norm.weight"] - 1).abs()
    assert moved.median().item() == pytest.approx(1e-4, rel=0.05)
    with engine.whole_model(ACTOR) as model:
        assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("bucket_bytes", [1, 20_000])
def test_gradients_are_summed_during_the_last_backward_pass_and_only_once_they_are_complete(bucket_bytes, monkeypatch):
    monkeypatch.setattr(reducer, "BUCKET_BYTES", bucket_bytes)
    engine, events = engine_for("train.precision=fp32", "train.micro_tokens=1"), []
    layer = engine.structure(ACTOR).layers()[0]
    layer.register_full_backward_pre_hook(lambda *_: events.append("first layer"))
    monkeypatch.setattr(
        Peers, "all_reduce_async", lambda _, tensor: events.append((tensor, tensor.clone())) or (lambda: None)
    )
    monkeypatch.setattr(AdamW, "step", lambda *_: None)
    engine.update(Update(SAMPLES * 2 + OTHER, lambda scores, _: (-scores.log_probs.sum(), {})), lr=0.1)
    marks = [index for index, event in enumerate(events) if event == "first layer"]
    sums = [event for event in events if event != "first layer"]
    assert marks[:-1] == list(range(len(marks) - 1)) and all(torch.equal(*pair) and pair[0].any() for pair in sums)
    early_sums = marks[-1] - len(marks) + 1
    if bucket_bytes == 1:
        assert early_sums == 10 and len(sums) == len(weights(engine))  # the second layer, the norm
    else:
        assert 0 < early_sums < len(sums) < len(weights(engine)) / 2
    assert sum(buffer.numel() for buffer, _ in sums) == sum(weight.numel() for weight in weights(engine).values())


def test_buckets_hold_gradients_of_any_layout_even_after_an_optimizer_has_replaced_their_memory():
    masters = [torch.ones(3).double(), torch.ones(2, 3, 2, 2).to(memory_format=torch.channels_last), torch.ones(())]
    buckets = reducer.GradientBuckets(masters)
    buckets.gradients[1].data = buckets.gradients[1] + 5
    buckets.zero()
    for gradient, master in zip(buckets.gradients, masters, strict=True):
        assert (gradient.dtype, gradient.stride()) == (master.dtype, master.stride())
        gradient.add_(master)
    assert [buffer.sum() for buffer in buckets.buffers] == [25, 3]


def test_weight_decay_spares_norms():
    engine = engine_for("optim.weight_decay=0.5", "train.precision=fp32")
    before = weights(engine)
    engine.update(Update(SAMPLES, lambda scores, _: (0 * scores.log_probs.sum(), {})), lr=0.1)
    torch.testing.assert_close(weights(engine), {k: v if "norm" in k else 0.95 * v for k, v in before.items()})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"warmup": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"warmup": 0.3, "schedule": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"warmup": 2, "schedule": "cosine", "min_lr": 0.2}, [0.5, 1, 1, 0.882843, 0.6, 0.317157]),
        ({"warmup": 2, "schedule": "wsd", "decay": 2, "min_lr": 0.2}, [0.5, 1, 1, 1, 1, 0.6]),
        ({"schedule": "wsd", "decay": 0.6}, [1, 1, 1, 0.75, 0.5, 0.25]),
    ],
)
def test_schedules(settings, expected):
    rates = [learning_rate(OptimConfig(lr=1.0, **settings), step, 6) for step in range(1, 7)]
    assert rates == pytest.approx(expected, abs=1e-6)


def test_each_step_is_taken_at_its_own_rate(sft, tmp_path, monkeypatch):
    rates = []
    monkeypatch.setattr(AdamW, "step", lambda _, lr, *rest: rates.append(lr))
    runs.here(tmp_path, *sft, "train.steps=4", "optim.warmup=2", "optim.schedule=linear")
    assert rates == [row["lr"] for row in runs.metrics(tmp_path)] == pytest.approx([0.005, 0.01, 0.01, 0.005])


def test_fp16_follows_fp32_where_its_gradients_would_vanish_or_overflow():
    for size in (1e-9, 1e4):
        norms = []
        for precision in ("fp32", "fp16"):
            update = Update(SAMPLES, lambda scores, _, size=size: (-size * scores.log_probs.sum(), {}))
            norms.append(engine_for(f"train.precision={precision}").update(update, lr=1e-3)["grad_norm"])
        assert norms[1] == pytest.approx(norms[0], rel=0.02, abs=0)


def test_fp16_gives_up_on_a_gradient_that_no_scale_mends():
    with pytest.raises(RunError, match="gradient is not finite"):
        engine_for("train.precision=fp16", "train.max_skipped=1").update(
            Update(SAMPLES, lambda s, _: ((0 * s.log_probs.sum()).sqrt(), {})), 0.1
        )


def test_8bit_moments_follow_adamw_and_resume_exactly(sft, tmp_path):
    overrides = [*sft, f"model.path={tiny.save(tmp_path / 'wide', hidden_size=64, intermediate_size=128)}"]
    runs.assert_resumes(tmp_path, *overrides, "optim=adamw_8bit")
    exact = runs.here(tmp_path / "exact", *overrides, "train.steps=5", "optim.schedule=cosine")
    losses = [[row["loss"] for row in runs.metrics(folder)] for folder in (tmp_path / "whole", exact)]
    assert losses[0] == pytest.approx(losses[1], rel=0.05) and losses[0] != losses[1]
    read = TensorReader(tmp_path / "whole/checkpoints/step-5/actor")
    assert read("model.layers.0.mlp.up_proj.weight")["state1"].dtype == torch.uint8


def test_a_gradient_that_is_not_finite_is_skipped_and_stops_the_run_if_it_persists():
    engine = engine_for("train.max_skipped=2")
    bad, good = (Update(SAMPLES, lambda scores, _, k=k: (k * scores.log_probs.sum(), {})) for k in (torch.inf, 1.0))
    before = weights(engine)
    assert engine.update(bad, lr=0.1) == {} and engine.take_skipped() == 1
    torch.testing.assert_close(weights(engine), before, atol=0, rtol=0)
    assert engine.update(good, lr=0.1) and engine.update(bad, lr=0.1) == {}
    with pytest.raises(RunError, match="2 updates in a row were skipped: the loss is not finite"):
        engine.update(bad, lr=0.1)
