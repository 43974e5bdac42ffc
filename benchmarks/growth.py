"""Time and memory at ten times the prompts, the samples or the response length, and as files of data grow."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks import reading, rewards, runs
from benchmarks.limit import Flops

WORDS = 2048
BASE = {"train.batch_size": 8, "rollout.samples": 8, "rollout.max_new_tokens": 64}
BUDGETS = ["rollout.kv_tokens=32768", "train.micro_tokens=2048"]


def make(folder: Path) -> None:
    """A random model that has no EOS, and prompts of 64 tokens."""
    core = Tokenizer(models.WordLevel({f"w{index}": index for index in range(WORDS)}, unk_token="w0"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=WORDS, eos_token_id=None, num_key_value_heads=2, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    prompts = (
        " ".join(f"w{index}" for index in row) for row in np.random.default_rng(0).integers(WORDS, size=(160, 64))
    )
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def table() -> Iterator[str]:
    yield "| Ten times | Seconds a step | Growth of time | Growth of arithmetic | Peak GiB of the rank | Estimate |"
    yield "|---|---|---|---|---|---|"
    with tempfile.TemporaryDirectory() as folder:
        make(Path(folder))
        common = [f"model.path={folder}", "data=file", f"data.train={folder}/rows.jsonl", "algo=dr_grpo", *BUDGETS]
        common += [
            "reward=python",
            f"reward.function={rewards.__file__}:distinct",
            "rollout.dump=true",
            "train.steps=2",
        ]
        flops, base = Flops.of(folder), None
        for grown in ("nothing", *BASE):
            sizes = (f"{key}={value * 10 if key == grown else value}" for key, value in BASE.items())
            run = runs.train(grown, *runs.HARDWARE, *common, *sizes)
            seconds, work = run.steps[-1]["timing/all"], flops.rl_step(run.rollouts[-1])
            base = base or (seconds, work)
            memory = f"{run.steps[-1]['memory/peak_gib']:.2f} | {run.estimate_gib}"
            yield f"| {grown} | {seconds:.1f} | {seconds / base[0]:.1f}x | {work / base[1]:.1f}x | {memory} |"
    yield ""
    yield from reading.table()
