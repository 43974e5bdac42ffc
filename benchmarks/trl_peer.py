"""One run of TRL's trainer for GRPO, SFT or DPO. It writes metrics.jsonl with our names, so one reader serves both."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets
import peft
import psutil
import torch
import transformers
import trl

from benchmarks import library, pairs, rewards
from benchmarks.workloads import MODEL, SAMPLES, Workload

HAS_GPU = torch.cuda.is_available()


class Recorder(transformers.TrainerCallback):
    """Times each step, and appends its metrics to a file."""

    def __init__(self, path: Path, episodes: int) -> None:
        """A step has that many `episodes`."""
        self._path = path
        self._episodes = episodes
        self._tokens_so_far = 0
        self._start = 0.0
        self._seconds = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if HAS_GPU:
            torch.cuda.synchronize()
        self._seconds = time.perf_counter() - self._start

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "grad_norm" not in logs:  # This is the summary at the end.
            return
        metrics = {
            "timing/all": self._seconds,
            "tokens": logs["num_tokens"] - self._tokens_so_far,
            "reward/mean": logs.get("reward"),
            "tools/calls": logs.get("tools/call_frequency", 0) * self._episodes,
            "memory/peak_gib": torch.cuda.max_memory_allocated() / 2**30 if HAS_GPU else None,
        }
        self._tokens_so_far = logs["num_tokens"]
        with self._path.open("a") as file:
            print(json.dumps(metrics), file=file)


def grpo(work: Workload, rows: Any, micro_batch: int, **common: Any) -> Any:
    settings = trl.GRPOConfig(
        num_generations=SAMPLES,
        max_completion_length=work.new_tokens,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=work.rows * SAMPLES // micro_batch,
        shuffle_dataset=False,
        loss_type="dapo",
        beta=0.0,
        epsilon_high=0.28,
        max_tool_calling_iterations=library.CALLS,
        **common,
    )
    tools = [getattr(library, work.tool)] if work.tool else None
    reward = getattr(rewards, work.reward)
    if not work.has_images:
        return trl.GRPOTrainer(work.model, reward, settings, rows, tools=tools)

    folder = Path(work.file).parent
    rows = rows.map(lambda row: {"image": str(folder / row["image"])}).cast_column("image", datasets.Image())
    processor = transformers.AutoProcessor.from_pretrained(work.model, do_image_splitting=False, padding_side="left")
    trainer = trl.GRPOTrainer(work.model, reward, settings, rows, processing_class=processor)
    for tower in (trainer.model.model.vision_model, trainer.model.model.connector):
        tower.requires_grad_(False)
    return trainer


def sft(work: Workload, rows: Any, length: int, **common: Any) -> Any:
    """Return a trainer that packs without padding, and has about as many tokens in a step as ours."""
    rows = rows.map(lambda row: {"completion": [{"role": "assistant", "content": row["answer"]}]})
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chats = [row["prompt"] + row["completion"] for row in rows.select(range(work.rows))]
    mean_tokens = fmean(len(tokenizer.apply_chat_template(chat)["input_ids"]) for chat in chats)
    settings = trl.SFTConfig(
        packing=True,
        max_length=length,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=max(1, round(work.rows * mean_tokens / length)),
        **common,
    )
    rank = work.lora_rank
    adapter = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return trl.SFTTrainer(MODEL, settings, train_dataset=rows, peft_config=adapter if rank else None)


def dpo(work: Workload, rows: Any, micro_batch: int, **common: Any) -> Any:
    """Return a trainer that takes the pairs in our order, and cuts none."""
    settings = trl.DPOConfig(
        max_length=None,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=work.rows // micro_batch,
        train_sampling_strategy="sequential",
        **common,
    )
    return trl.DPOTrainer(work.model, args=settings, train_dataset=rows)


def train(work: Workload, data: Path, folder: Path, precision: str, size: int) -> None:
    if work.is_dpo:
        rows = datasets.Dataset.from_list(pairs.read(data / work.file))
        make_trainer: Callable[..., Any] = dpo
    else:
        rows = datasets.Dataset.from_json(str(data / work.file), cache_dir=str(folder))
        rows = rows.map(lambda row: {"prompt": [{"role": "user", "content": row["question"]}]})
        make_trainer = grpo if work.new_tokens else sft
    trainer = make_trainer(
        work,
        rows,
        size,
        output_dir=str(folder),
        max_steps=work.steps,
        learning_rate=work.lr,
        lr_scheduler_type="constant",
        use_cpu=not HAS_GPU,
        model_init_kwargs={"dtype": "bfloat16" if precision == "bf16" else "float32"},
        bf16=precision == "autocast",
        gradient_checkpointing=False,  # It is on by default, and slower.
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer.add_callback(Recorder(folder / "metrics.jsonl", work.rows * SAMPLES))
    if work.steps == 1 and "MALLOC_TRIM_THRESHOLD_" in os.environ:
        # In place of a step of warm-up: the heap keeps these pages, so the step need not fault them in.
        gibibytes = min(6, psutil.virtual_memory().available // 2**31)
        tensors = [torch.ones(2**28) for _ in range(gibibytes)]
        del tensors
    trainer.train()


if __name__ == "__main__":
    fields, data, folder, precision, size = sys.argv[1:]
    train(Workload(**json.loads(fields)), Path(data), Path(folder), precision, int(size))
