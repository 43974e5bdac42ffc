"""Whole RL steps at an 8B's shape on the `meta` device, which takes the branches of a GPU and computes nothing."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import meta, runs, tiny
from trainers import devices, kernels
from trainers.algorithms.context import Context
from trainers.commands.build import build_engine, open_algorithm
from trainers.distributed.peers import Peers
from trainers.engines.replicated import ReplicatedModel
from trainers.kernels import dispatch
from trainers.kernels.portable import recurrence
from trainers.models import attention, fused
from trainers.models.causal_lm import PackedLM
from trainers.models.recurrent import mixers
from trainers.models.source import ModelSource
from trainers.rollout.decoding.kv_cache import KVCache
from trainers.rollout.decoding.runner import ModelRunner
from trainers.step import StepRunner

pytest.importorskip("triton")

LAYERS = 36
QWEN3_8B = {
    "num_hidden_layers": LAYERS,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
}
PROMPTS, SAMPLES, NEW_TOKENS = 16, 4, 1 + 4 * 16
PHASES = {
    "prefill": (ModelRunner, "_prefill"),
    "decode": (ModelRunner, "_decode"),
    "copy": (KVCache, "copy"),
    "pass": (ReplicatedModel, "_pass"),
    "optimizer": (ReplicatedModel, "step"),
}


@pytest.fixture(scope="module")
def steps(small, tmp_path_factory):
    return counted_steps(small, tmp_path_factory.mktemp("meta"), "qwen3", **QWEN3_8B)


def counted_steps(small, folder, family, **shape):
    """The counts of the first step and of the second, by phase."""

    def policy(*_):
        with torch.device("meta"):
            stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape))
        stock.set_attn_implementation(attention.NAME)
        mixers.redirect(stock)
        fused.fuse(stock)
        return PackedLM(stock)

    counter = meta.Counter()
    rows = tiny.write_rows(folder / "rows.jsonl", [{"question": f"{n}+" * 70} for n in range(10, 10 + PROMPTS)])
    sizes = [f"train.batch_size={PROMPTS}", f"rollout.samples={SAMPLES}", f"rollout.max_new_tokens={NEW_TOKENS}"]
    words = [f"data.train={rows}", "train.precision=bf16", "train.micro_tokens=8192", "algo.dynamic_sampling=false"]
    config = runs.prepare(folder / "run", [*small, *sizes, *words, "engine=ddp", "hw.kernels=native"]).config

    def in_phase(name, method):
        @functools.wraps(method)
        def counted(*arguments, **options):
            with counter.phase(name):
                return method(*arguments, **options)

        return counted

    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(devices._KINDS, "meta", meta.gpu(counter))
        patch.setattr(ModelSource, "policy", policy)
        patch.setattr(dispatch, "_failure_reason", lambda *_: None)  # There are no values to compare.
        patch.setattr("trainers.kernels.triton.TritonBackend.launch", lambda *_, **__: counter.add("launches"))
        for operation in ("convolve", "scan"):  # Their kernels are in packages that need a GPU.
            patch.setattr(f"trainers.kernels.triton.families.{operation}", getattr(recurrence, operation))
        # A GPU has one kernel for this each way, as for a layer norm. `meta` would take it apart.
        patch.setattr(F, "rms_norm", lambda hidden, shape, weight, eps: F.layer_norm(hidden, shape, weight, eps=eps))
        for name, (owner, method) in PHASES.items():
            patch.setattr(owner, method, in_phase(name, getattr(owner, method)))
        context = Context(config, devices.get_device(torch.device("meta")), Peers())
        with open_algorithm(context) as algorithm:
            runner = StepRunner(context, algorithm, build_engine(context, algorithm.roles()))
            for step in (1, 2):
                with counter:
                    assert runner.run(step, 2)["updates"] == 1
                found.append({phase: dict(counts) for phase, counts in counter.counts.items()})
                counter.counts.clear()
    print(*found, sep="\n")
    return found


def test_a_decode_step_is_one_graph_that_the_next_rollout_keeps(steps):
    first, second = steps
    assert first["graph"]["calls"] == 1 and "graph" not in second
    assert first["graph"].keys() == {"calls", "launches"} and first["graph"]["launches"] < 19 * LAYERS + 30


def test_the_host_waits_once_for_sixteen_tokens(steps):
    decode = steps[1]["decode"]
    assert (decode["replays"], decode["waits"]) == (NEW_TOKENS - 1, 4)
    assert decode["uploads"] == 2 * 4 and "launches" not in decode
    copy = steps[1]["copy"]  # A group's samples copy their prompt's last block, once.
    assert (copy["uploads"], copy["launches"]) == (1, 4 * LAYERS)


def test_a_hybrid_with_experts_decodes_without_the_host(small, tmp_path):
    with mock.patch.object(kernels, "grouped_product", wraps=kernels.grouped_product) as product:
        first, second = counted_steps(small, tmp_path, "qwen3_next", num_hidden_layers=4)
    assert product.call_count >= 2 * 4 * first["graph"]["calls"]  # Torch's own would wait on many GPUs.
    assert first["graph"].keys() == {"calls", "launches"} and "graph" not in second
    assert (second["decode"]["replays"], second["decode"]["waits"]) == (NEW_TOKENS - 1, 4)


def test_a_prefill_costs_a_few_launches_a_layer(steps):
    prefill = steps[1]["prefill"]
    assert prefill["calls"] == 1 and prefill["launches"] < 23 * LAYERS + 30 and prefill["waits"] == 2


def test_the_update_waits_for_nothing_within_its_layers(steps):
    passes, optimizer = steps[1]["pass"], steps[1]["optimizer"]
    assert passes["waits"] == passes["calls"] and passes["uploads"] < 20 * passes["calls"]
    assert passes["launches"] < 70 * LAYERS * passes["calls"]
    assert optimizer["waits"] == 4 and optimizer["launches"] < 25 * LAYERS
    assert steps[1]["other"]["waits"] < 20
