"""One run of a sampler alone: ours, `generate` or vLLM. Only new tokens count."""

import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.runs import DEVICE
from benchmarks.workloads import MODEL, SAMPLES, WORKLOADS
from trainers.config.schema import Config, TrainConfig

Ids = list[int]
SampleFunction = Callable[[list[Ids], int], list[Ids]]  # from prompts and a limit to each one's responses in turn

WARM_UP_TOKENS = 8  # in the first step
DTYPE = DEVICE.dtype_for("auto")


def ours(eos: int) -> SampleFunction:
    from trainers.models.fast_path import wrap_causal_lm
    from trainers.rollout.base import Request, Sampling
    from trainers.rollout.builtin import BuiltinSampler

    hf_model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE.torch_device)
    model = wrap_causal_lm(hf_model, 1.0, 1024)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(DTYPE)
    sampler = BuiltinSampler(Config(train=TrainConfig(micro_tokens=2048)), DEVICE)

    def sample(prompts: list[Ids], limit: int) -> list[Ids]:
        requests = [Request(np.array(ids, dtype=np.int32), (index,)) for index, ids in enumerate(prompts)]
        with sampler.serve(model, lambda: None) as generate:
            groups = dict(generate(requests, Sampling(SAMPLES, limit, frozenset([eos]))))
        return [response.ids.tolist() for index in sorted(groups) for response in groups[index]]

    return sample


def generate(eos: int) -> SampleFunction:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPE).to(DEVICE.torch_device)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")

    def sample(prompts: list[Ids], limit: int) -> list[Ids]:
        batch = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(DEVICE.torch_device)
        output = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=limit, num_return_sequences=SAMPLES)
        rows = output[:, batch["input_ids"].shape[1] :].tolist()
        return [row[: row.index(eos) + 1] if eos in row else row for row in rows]

    return sample


def vllm(eos: int, is_eager: bool) -> SampleFunction:
    from vllm import LLM, SamplingParams

    engine = LLM(MODEL, dtype=DTYPE, max_model_len=1024, enforce_eager=is_eager, generation_config="vllm")

    def sample(prompts: list[Ids], limit: int) -> list[Ids]:
        settings = SamplingParams(n=SAMPLES, max_tokens=limit, logprobs=0, detokenize=False, stop_token_ids=[eos])
        results = engine.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)
        return [list(output.token_ids) for result in results for output in result.outputs]

    return sample


def main(name: str, data: Path, folder: Path) -> None:
    """Sample the gsm8k workload, and write its metrics and rollouts into `folder` as a run would."""
    work = WORKLOADS["gsm8k"]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    samplers: dict[str, Callable[[int], SampleFunction]] = {
        "ours": ours,
        "generate": generate,
        "vllm-eager": functools.partial(vllm, is_eager=True),
        "vllm-compiled": functools.partial(vllm, is_eager=False),
    }
    sample = samplers[name](tokenizer.eos_token_id)
    lines = (data / work.file).read_text().splitlines()
    (folder / "rollouts").mkdir()
    for step in range(work.steps):
        questions = [json.loads(line)["question"] for line in lines[step * work.rows : (step + 1) * work.rows]]
        chats = [[{"role": "user", "content": question}] for question in questions]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

        start = time.perf_counter()
        responses = sample(prompts, work.new_tokens if step > 0 else WARM_UP_TOKENS)
        metrics = {
            "timing/all": time.perf_counter() - start,
            "tokens": sum(map(len, responses)),
            "memory/peak_gib": DEVICE.peak_bytes() / 2**30,
        }

        with (folder / "metrics.jsonl").open("a") as file:
            print(json.dumps(metrics), file=file)
        with (folder / "rollouts" / f"step-{step + 1}.jsonl").open("w") as file:
            for index, ids in enumerate(responses):
                print(json.dumps({"prompt_ids": prompts[index // SAMPLES], "response_ids": ids}), file=file)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
