"""One run of TRL's GRPOTrainer. It writes metrics.jsonl with our names, so that one reader serves both."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl

from benchmarks import rewards
from benchmarks.workloads import MODEL, SAMPLES, Workload


class Recorder(transformers.TrainerCallback):
    def __init__(self, path: Path) -> None:
        self._path, self._tokens, self._start = path, 0, 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._seconds = time.perf_counter() - self._start

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "reward" in logs:
            tokens, self._tokens = logs["num_tokens"] - self._tokens, logs["num_tokens"]
            with self._path.open("a") as file:
                row = {"timing/all": self._seconds, "tokens": tokens, "reward/mean": logs["reward"]}
                print(json.dumps(row), file=file)


def train(work: Workload, data: Path, folder: Path, precision: str, micro_batch: int) -> None:
    rows = datasets.Dataset.from_json(str(data / work.file), cache_dir=str(folder))
    rows = rows.map(lambda row: {"prompt": [{"role": "user", "content": row["question"]}]})
    settings = trl.GRPOConfig(
        str(folder),
        max_steps=work.steps,
        num_generations=SAMPLES,
        max_completion_length=work.new_tokens,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=work.prompts * SAMPLES // micro_batch,
        shuffle_dataset=False,
        loss_type="dapo",
        beta=0.0,
        epsilon_high=0.28,
        learning_rate=work.lr,
        lr_scheduler_type="constant",
        use_cpu=True,
        model_init_kwargs={"dtype": "bfloat16" if precision == "bf16" else "float32"},
        bf16=precision == "autocast",
        gradient_checkpointing=False,  # on by default, and slower
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    recorder = Recorder(folder / "metrics.jsonl")
    trl.GRPOTrainer(MODEL, getattr(rewards, work.reward), settings, rows, callbacks=[recorder]).train()


if __name__ == "__main__":
    fields, data, folder, precision, micro_batch = sys.argv[1:]
    train(Workload(**json.loads(fields)), Path(data), Path(folder), precision, int(micro_batch))
