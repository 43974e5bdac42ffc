"""What only a GPU can run: pytest -m gpu. A fallback fails these tests, though it would not fail a run."""

import copy

import numpy as np
import pytest
import torch

from tests.support import runs, tiny
from tests.support.packs import gradients, make_samples
from tests.support.sampling import STOPS, requests
from trainers import kernels
from trainers.config.schema import Config, TrainConfig
from trainers.devices import get_device
from trainers.devices.cuda import GraphRecorder
from trainers.models.fast_path import wrap_causal_lm
from trainers.rollout.base import Sampling
from trainers.rollout.builtin import BuiltinSampler

pytestmark = pytest.mark.gpu

GPU = get_device(torch.device("cuda", 0))
CASES = ["llama", "qwen3", "mistral_window", "gemma2_soft_caps"]


@pytest.fixture(autouse=True)
def has_gpu():
    assert torch.cuda.is_available(), "torch sees no GPU."  # a skip would pass for an acceptance


def passes(model, samples):
    """The log-probs of the targets, and the gradient of their weighted sum."""
    found = []
    for pack in model.split(samples, 4096):
        found.append(model(pack).log_probs)
        (found[-1] * pack.values("weight")).sum().backward()
    return torch.cat(found).detach().cpu(), torch.cat(
        [g.float().flatten().cpu() for g in gradients(model.hf_model).values()]
    )


@pytest.mark.parametrize("case", CASES)
def test_triton_in_bf16_is_as_close_to_the_cpus_fp32_as_the_portable_form(case):
    stock, samples = tiny.model(case, head_dim=64), make_samples((300, 3), (2, 140, 400))
    exact = passes(wrap_causal_lm(copy.deepcopy(stock), 1.0, 1024), samples)
    results = {}
    for mode in ("native", "portable"):
        kernels.start(mode, GPU.torch_device)
        model = wrap_causal_lm(copy.deepcopy(stock).to(GPU.torch_device), 1.0, 1024)
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16()
        found = passes(model, samples)
        results[kernels.describe(GPU.torch_device)] = found
    for due, got, other in zip(exact, results["triton"], results["portable"], strict=True):
        assert (got - due).norm() < 1.5 * (other - due).norm()


@pytest.mark.parametrize("case", CASES)
def test_graphs_give_the_stock_models_log_probs_in_one_rollout_after_another(case, caplog, monkeypatch):
    stock, asked = tiny.model(case), requests()
    model = wrap_causal_lm(copy.deepcopy(stock).to(GPU.torch_device), 1.0, 128)
    sampler, captures, others = BuiltinSampler(Config(train=TrainConfig(micro_tokens=4096)), GPU), [], []
    record = GraphRecorder.record
    monkeypatch.setattr(GraphRecorder, "record", lambda *given: captures.append(len(others)) or record(*given))
    for _ in range(2):
        with sampler.serve(model, lambda: None) as generate:
            groups = dict(generate(asked, Sampling(4, 40, STOPS, top_p=0.95)))
        others.append(
            [torch.full([2**14], torch.nan, device=GPU.torch_device) for _ in range(64)]
        )  # where the cache was
        for index, group in groups.items():
            for response in group:
                expected = tiny.stock_log_probs(stock, asked[index].prompt_ids, response.ids).detach()
                np.testing.assert_allclose(response.log_probs, expected, atol=1e-4)
    assert set(captures) == {0} and not caplog.text


@pytest.mark.launch
@pytest.mark.parametrize("engine", ["ddp", "zero3", "mesh"])
def test_all_gpus_train_what_one_cpu_does(engine, small, tmp_path):
    result = runs.command(*small, "hw=auto", "hw.kernels=native", f"engine={engine}", "output_dir=run", cwd=tmp_path)
    assert result.returncode == 0 and "without graphs" not in result.stdout, result.stderr
    runs.assert_same(tmp_path / "run", runs.here(tmp_path / "cpu", *small), tolerance=2e-4)


@pytest.mark.launch
@pytest.mark.parametrize(
    "words",
    [["model.lora.rank=2"], ["engine=zero3", "model.gradient_checkpointing=true"], ["engine=mesh"]],
    ids=" ".join,
)
def test_bf16_takes_every_fast_path_and_its_sampler_agrees_with_its_update(words, small, tmp_path):
    own = [f"model.path={tiny.save(tmp_path / 'model', head_dim=64)}", "train.precision=bf16", "algo=grpo", *words]
    result = runs.command(*small, *own, "hw=auto", "output_dir=run", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert not any(notice in result.stdout for notice in ("portable kernels", "without graphs"))
    assert all(row["rollout/logprob_gap"] < 0.05 and row["grad_norm"] > 0 for row in runs.metrics(tmp_path / "run"))
