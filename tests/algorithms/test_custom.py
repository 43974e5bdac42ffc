import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import modules, runs
from trainers.config.errors import CannotLearn, ConfigError
from trainers.models.hf.state_dict import LazyStateDict, meta_parameters
from trainers.models.user_module import UserModule

POINTS = [*modules.SETTINGS, f"data.dataset._target_={runs.module('Points')}"]
FLOWING = [*modules.SETTINGS, f"data.dataset._target_={runs.module('Flowing')}"]


@pytest.mark.parametrize(
    "overrides",
    [
        [*POINTS, "data.shuffle=false"],
        [*POINTS, "data.shuffle=false", "data.workers=2"],
        [*FLOWING, "data.dataset.noisy=false"],
    ],
    ids=["map-style", "with workers", "iterable"],
)
def test_it_equals_plain_torch_on_whole_batches(overrides, tmp_path):
    collator = [f"data.collator._target_={runs.module('collate')}", "data.collator.scale=2"]
    held_out = [f"data.eval_dataset._target_={runs.module('Points')}", "eval.max_rows=9"]
    runs.here(tmp_path, *overrides, *collator, *held_out, "model.module.dropout=0")
    model, points, rows = modules.Line(), modules.Points(), runs.metrics(tmp_path)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, eps=1e-3, weight_decay=0)
    for step, row in enumerate(rows[1:]):
        loss, count, metrics = model(modules.collate([points[i % 10] for i in range(7 * step, 7 * step + 7)], 2))
        optimizer.zero_grad()
        (loss / count).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        expected = [loss.item() / count, metrics["error"].item() / count, norm.item(), count]
        assert [row[key] for key in ("loss", "error", "grad_norm", "tokens")] == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(runs.weights(tmp_path), model.state_dict())
    loss, count, _ = model(modules.collate([points[i] for i in range(9)], 2))
    assert rows[-1]["eval/loss"] == pytest.approx(loss.item() / count, rel=1e-4)


@pytest.mark.parametrize("overrides", [POINTS, FLOWING], ids=["map-style", "iterable"])
def test_it_resumes_with_its_random_numbers_and_running_statistics(overrides, tmp_path):
    norm = ["model.module.norm._target_=torch.nn.BatchNorm1d", "model.module.norm.num_features=2"]
    runs.assert_resumes(tmp_path, *overrides, *norm, "train.batch_size=6")
    assert runs.weights(tmp_path / "broken")["norm.num_batches_tracked"] == 15


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_follow_fp32(precision, tmp_path):
    half, full = (runs.metrics(runs.here(tmp_path / p, *POINTS, f"train.precision={p}")) for p in (precision, "fp32"))
    assert half[-1]["loss"] == pytest.approx(full[-1]["loss"], rel=0.05) and half[-1]["loss"] != full[-1]["loss"]


def test_a_module_from_a_file_trains_as_plain_torch_does_after_loading_it(tmp_path):
    stack = modules.save_stack(tmp_path / "start.safetensors")
    folder = runs.here(tmp_path / "run", *POINTS, *stack, "train.batch_size=10", "optim.max_grad_norm=0")
    model, points = modules.Stack(), modules.Points()
    model.load_state_dict(load_file(tmp_path / "start.safetensors"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, eps=1e-3, weight_decay=0)
    for _ in range(4):
        optimizer.zero_grad()
        (model((points.inputs, points.targets))[0] / 10).backward()
        optimizer.step()
    torch.testing.assert_close(runs.weights(folder), model.state_dict())


def test_a_module_from_a_file_takes_the_room_of_one_tensor_until_an_engine_fills_it(tmp_path):
    modules.save_stack(tmp_path / "start.safetensors", width=64, depth=9)
    with meta_parameters():
        module = modules.Stack(width=64, depth=9)
    assert all(parameter.is_meta for parameter in module.parameters())
    model = UserModule(module, runs.CPU.torch_device, LazyStateDict(str(tmp_path)))
    storages = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in model.parameters()}
    assert sum(storages.values()) == 4 * 64 * 64


def test_a_module_from_a_file_keeps_its_recurrent_layers_its_frozen_types_and_its_marks(tmp_path):
    def build():
        module = torch.nn.ModuleDict({"gru": torch.nn.GRU(2, 3), "frozen": torch.nn.Linear(2, 2, dtype=torch.bfloat16)})
        module.frozen.requires_grad_(False).weight.mark = "mine"
        return module

    whole, inputs = build(), torch.randn(5, 2)
    save_file(whole.state_dict(), tmp_path / "start.safetensors")
    with meta_parameters():
        module = build()
    UserModule(module, runs.CPU.torch_device, LazyStateDict(str(tmp_path))).load()
    torch.testing.assert_close([module.state_dict(), module.gru(inputs)], [whole.state_dict(), whole.gru(inputs)])
    assert module.frozen.weight.mark == "mine"


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("model.module.width=7", r"gain is \[6\], and model.module's is \[7\]"),
        ("model.module.depth=4", "lacks blocks.3.weight"),
        ("model.module.depth=2", "has blocks.2.bias, which model.module lacks"),
        ("model.weights=absent", "has no tensors"),
        ("model.blocks=[Blok] engine=mesh", "names Blok"),
    ],
)
def test_a_file_that_does_not_fit_the_module(word, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        runs.here(tmp_path / "run", *POINTS, *modules.save_stack(tmp_path / "start.safetensors"), *word.split())


def test_a_batch_that_counts_nothing_makes_no_update(tmp_path):
    with pytest.raises(CannotLearn, match="No step had a gradient"):
        runs.here(tmp_path, *POINTS, "data.dataset.shift=-100", "optim.weight_decay=1")
    assert {row["updates"] for row in runs.metrics(tmp_path)} == {0}
    torch.testing.assert_close(runs.weights(tmp_path), modules.Line().state_dict())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*POINTS, "model.module.frozen=true"], "nothing to train"),
        ([*POINTS, "model.module.returns=detached"], "has no gradient"),
        ([*POINTS, "model.module.returns=mean"], r"must return \(loss_sum, count\)"),
        ([*POINTS, "model.module.wdith=3"], "Cannot build model.module.*wdith"),
        ([*POINTS, "model.module._target_=absent.py:Line"], "there is no file"),
        ([*POINTS, "data.dataset.size=0"], "has no rows"),
        ([*FLOWING, "train.steps=null"], "Set train.steps"),
        ([*FLOWING, "data.workers=2"], "one reader"),
    ],
)
def test_mistakes(overrides, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        runs.here(tmp_path, *overrides)
