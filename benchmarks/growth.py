"""Time and memory at ten times the prompts, the samples or the response length, and as files of data grow."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks import markdown, reading, rewards, runs
from benchmarks.limit import Flops

VOCABULARY = 2048
PROMPTS = 160
PROMPT_TOKENS = 64
BASE_SIZES = {"train.batch_size": 8, "rollout.samples": 8, "rollout.max_new_tokens": 64}


def table() -> Iterator[str]:
    """Yield the table of steps, and then that of reading files."""
    yield markdown.header(
        "Ten times", "Seconds a step", "Growth of time", "Growth of arithmetic", "Peak GiB of the rank", "Estimate"
    )
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        _write_model_and_prompts(folder)
        flops = Flops.of(folder)
        results = {grown: _train(folder, grown) for grown in ("nothing", *BASE_SIZES)}
    base = results["nothing"]
    for grown, run in results.items():
        seconds = run.steps[-1]["timing/all"]
        time_growth = seconds / base.steps[-1]["timing/all"]
        flops_growth = flops.rl_step(run.rollouts[-1]) / flops.rl_step(base.rollouts[-1])
        peak_gib = run.steps[-1]["memory/peak_gib"]
        yield markdown.row(
            grown, f"{seconds:.1f}", f"{time_growth:.1f}x", f"{flops_growth:.1f}x", f"{peak_gib:.2f}", run.estimate_gib
        )
    yield ""
    yield from reading.table()


def _train(folder: Path, grown: str) -> runs.Run:
    """Take two steps, with ten times the base size for the key `grown`."""
    sizes = [f"{key}={10 * size if key == grown else size}" for key, size in BASE_SIZES.items()]
    return runs.train(
        grown,
        *runs.HARDWARE,
        f"model.path={folder}",
        "data=file",
        f"data.train={folder}/rows.jsonl",
        "algo=dr_grpo",
        "rollout.kv_tokens=32768",
        "train.micro_tokens=2048",
        "reward=python",
        f"reward.function={rewards.__file__}:distinct",
        "rollout.dump=true",
        "train.steps=2",
        *sizes,
    )


def _write_model_and_prompts(folder: Path) -> None:
    """Write random prompts and a random model. It has no EOS, so every response has the full length."""
    backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        eos_token_id=None,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    LlamaForCausalLM(config).save_pretrained(folder)

    with (folder / "rows.jsonl").open("w") as file:
        for ids in np.random.default_rng(0).integers(VOCABULARY, size=(PROMPTS, PROMPT_TOKENS)):
            prompt = " ".join(f"w{index}" for index in ids)
            print(json.dumps({"prompt": prompt}), file=file)
