"""rollout=vllm. What needs vLLM itself is opt-in: `pytest -m vllm`, with an interpreter that has it."""

import contextlib
import dataclasses
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests.support import callers, runs, tiny
from tests.support.callers import TOOLS
from trainers.config.errors import ConfigError
from trainers.distributed.peers import Stop
from trainers.rollout import vllm
from trainers.rollout.base import WeightStream
from trainers.rollout.builtin import BuiltinSampler

# On a CPU, a tensor-parallel group leaves shared memory behind under a fixed name, and the next then fails.
OWN_SHM = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "-"]
# Ranks on a CPU each take their share of the same memory, so two with the default would use all of it.
LIGHT = ["rollout.options.enforce_eager=true", "rollout.memory_share=0.1"]


class Shifted(BuiltinSampler):
    """Reports log-probs that are lower than the trainer's by 0.5."""

    @contextlib.contextmanager
    def serve(self, model, on_progress):
        def shifted(*arguments):
            for index, responses in generate(*arguments):
                yield index, [dataclasses.replace(one, log_probs=one.log_probs - 0.5) for one in responses]

        with super().serve(model, on_progress) as generate:
            yield shifted


class Receiving:
    """Keeps the weights that a sampler like vLLM would be given, and samples nothing."""

    keeps_own_weights = True

    def __init__(self, *_):
        pass

    def serve(self, model, on_progress):
        raise EOFError({name: tensor.clone() for name, tensor in model.weights()})


def test_importance_weights_are_the_ratio_up_to_the_cap(small, tmp_path, monkeypatch):
    monkeypatch.setattr("trainers.rollout.builtin.BuiltinSampler", Shifted)
    words = [*small, "train.steps=1"]
    plain, free, capped = (
        runs.metrics(runs.here(tmp_path / cap, *words, f"rollout.importance_cap={cap}"))[0]["grad_norm"]
        for cap in ("null", "2", "1.2")
    )
    assert (free / plain, capped / plain) == pytest.approx((1.648721, 1.2), rel=1e-4)


@pytest.mark.parametrize("case", ["llama", "qwen3_moe"])
def test_the_weights_that_are_pushed_are_those_of_the_merged_export(case, small, tmp_path, monkeypatch):
    words = [*small, f"model.path={tiny.save(tmp_path / 'model', case)}", "model.lora.rank=2", "model.lora.merge=true"]
    runs.here(tmp_path / "run", *words, "train.steps=1")
    monkeypatch.setattr("trainers.rollout.builtin.BuiltinSampler", Receiving)
    with pytest.raises(EOFError) as pushed:
        runs.here(tmp_path / "run", *words)
    exported = load_file(tmp_path / "run/final/merged/model.safetensors")
    exported.setdefault("lm_head.weight", exported["model.embed_tokens.weight"])
    torch.testing.assert_close(pushed.value.args[0], exported)


@pytest.fixture
def calls(monkeypatch):
    """What a stand-in for vLLM, and the device, are asked to do."""
    calls = mock.Mock()
    calls.device.is_cpu = False
    monkeypatch.setitem(sys.modules, "vllm", mock.Mock(LLM=lambda *_, **__: calls.llm))
    monkeypatch.setitem(sys.modules, "vllm.platforms", mock.Mock())
    monkeypatch.setattr(vllm, "find_spec", lambda _: True)
    monkeypatch.setattr(vllm.os, "environ", dict(vllm.os.environ))
    return calls


def test_a_build_of_vllm_for_other_hardware_is_refused(calls, tmp_path):
    sys.modules["vllm.platforms"].current_platform.device_type = ""
    sampler = vllm.VllmSampler(runs.job("rollout=vllm").config, calls.device)
    model = WeightStream(tmp_path, 16, lambda: "pushed", contextlib.nullcontext)
    with pytest.raises(ConfigError, match="finds no device"), sampler.serve(model, lambda: None):
        pass


def test_vllm_sleeps_after_a_stop_and_wakes_its_cache_once_torch_has_made_room(calls, tmp_path):
    sampler = vllm.VllmSampler(runs.job("rollout=vllm").config, calls.device)
    model = WeightStream(tmp_path, 16, lambda: "pushed", contextlib.nullcontext)
    with sampler.serve(model, lambda: None):
        pass
    calls.reset_mock()
    with pytest.raises(Stop), sampler.serve(model, lambda: None):
        raise Stop
    assert calls.mock_calls == [
        mock.call.device.empty_cache(),
        mock.call.llm.wake_up(tags=["weights"]),
        mock.call.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": "pushed"}),
        mock.call.device.empty_cache(),
        mock.call.llm.wake_up(tags=["kv_cache"]),
        mock.call.llm.reset_prefix_cache(),
        mock.call.llm.sleep(level=2),
    ]


@pytest.mark.vllm
@pytest.mark.parametrize(
    "more", [["hw.devices=1", "model.lora.rank=4"], ["hw.devices=2", "rollout.tp=2", "engine=mesh"]], ids=" ".join
)
def test_vllm_follows_the_trainer_as_its_weights_move(more, small, tmp_path):
    model = tiny.save(tmp_path / "model", hidden_size=256, intermediate_size=256, initializer_range=0.05)
    (tmp_path / "mine.py").write_text("def reply(turns):\n    return 'ab' if len(turns) < 2 else None\n")
    words = [
        *small,
        f"model.path={model}",
        "rollout=vllm",
        *LIGHT,
        "rollout.temperature=0.7",
    ]
    words += ["rollout.environment=mine.py:reply", "rollout.max_new_tokens=24", "algo=grpo", "output_dir=run"]
    result = runs.command(*words, *more, cwd=tmp_path, under=OWN_SHM)
    assert result.returncode == 0, result.stderr
    rows = runs.metrics(tmp_path / "run")
    assert all(row["rollout/logprob_gap"] < 1e-3 for row in rows) and rows[-1]["actor/kl_loss"] > 0.01
    assert any("loss_mask" in sample for sample in runs.rollouts(tmp_path / "run")[0])


@pytest.mark.vllm
@pytest.mark.parametrize(
    "more",
    [
        ["hw.devices=1", f"rollout.tools=[{TOOLS}:add,{TOOLS}:other]", "rollout.step_tokens=90", "optim.lr=0"],
        ["hw.devices=2", "rollout.tp=2", f"rollout.agent={TOOLS}:agent", "optim.lr=1e-4"],
    ],
    ids=["tools, partial", "agent, tp 2"],
)
def test_episodes_run_beside_vllm(more, small, tmp_path):
    model = callers.save(tmp_path / "model", callers.wide_llama)
    words = [*small, f"model.path={model}", "rollout=vllm", *LIGHT, "rollout.max_new_tokens=400", "algo=dr_grpo"]
    words += [f"reward.function={TOOLS}:results", "output_dir=run"]
    result = runs.command(*words, *more, cwd=tmp_path, under=OWN_SHM)
    assert result.returncode == 0, result.stderr
    last = runs.metrics(tmp_path / "run")[-1]
    assert last["tools/calls"] > last["tools/failures"] and last["rollout/turns"] > 1.5
    assert last["rollout/logprob_gap"] < 1e-3 < last["grad_norm"]


@pytest.mark.vllm
@pytest.mark.parametrize("name", ["ppo_qwen25_32b_ascend", "dapo_qwen25_32b"])
def test_a_recipe_trains_once_it_is_scaled_down(name, rows_file, tmp_path):
    model = tiny.save(tmp_path / "model", hidden_size=256, intermediate_size=256, initializer_range=0.05)
    words = [
        f"experiment={name}",
        "hw=cpu2",
        "launcher=local",
        f"model.path={model}",
        "data=file",
        f"data.train={rows_file}",
    ]
    words += ["rollout.tp=2", *LIGHT, "rollout.max_new_tokens=12", "logger=[]"]
    words += [
        "train.steps=2",
        "train.batch_size=4",
        "train.mini_batch_size=2",
        "train.precision=fp32",
        "output_dir=run",
    ]
    result = runs.command(*words, cwd=tmp_path, under=OWN_SHM)
    assert result.returncode == 0, result.stderr
    rows = runs.metrics(tmp_path / "run")
    assert len(rows) == 2 and all(row["grad_norm"] > 0 and row["rollout/logprob_gap"] < 1e-3 for row in rows)
