"""`python -m benchmarks.mistakes [REPEATS]`: the time from starting Python to the message for a mistake."""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import markdown
from trainers.config.errors import ConfigError

ROWS = "data=file data.train=rows.jsonl"
# Each command is given with a text that its message must have. `run` is the folder of a finished run.
MISTAKES = {
    "train.stpes=3": "train.steps",
    "train.steps=many": "train.steps",
    "optim.lr=-1": "optim.lr",
    "algo=orpo": "dapo",
    "algo.critic_warmup=3": "no effect",
    "--config-dir=. train.stpes=3": "train.steps",
    "-m seed=1,2 optim.lr=-1": "optim.lr",
    "data=file data.train=absent.jsonl": "absent",
    f"{ROWS} data.eval=absent.jsonl": "absent",
    "algo=pretrain data=megatron data.train=absent": "absent",
    "model.path=./absent": "absent",
    "model.lora.init=./absent": "absent",
    "reward=python reward.function=absent.py:score": "absent",
    "data.chat_template=absent.jinja": "absent",
    "preview data=file data.train=absent.jsonl": "absent",
    "preview reward=python reward.function=absent.py:score": "absent",
    "preview absent": "absent",
    "evaluate model.path=./absent": "absent",
    "evaluate absent": "absent",
    "evaluate run data.eval=absent.jsonl": "absent",
    "resume absent": "absent",
    "resume run train.stpes=3": "train.steps",
    "resume run data.eval=absent.jsonl": "absent",
    "export absent to=model": "absent",
    "export run to=model dtype=fp8": "dtype",
    "export run to=model model.tokenizer=./absent": "absent",
}


def main(repeats: int = 3) -> None:
    print(markdown.header("Command", "Wall seconds", "CPU seconds"))
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        train_one_step(folder)
        for words, expected in MISTAKES.items():
            walls, cpus = zip(*(measure(words, expected, folder) for _ in range(repeats)), strict=True)
            print(markdown.row(f"`{words}`", f"{statistics.median(walls):.2f}", f"{statistics.median(cpus):.2f}"))


def train_one_step(folder: Path) -> None:
    (folder / "rows.jsonl").write_text(json.dumps({"question": "What is 1 + 1?", "answer": "2"}) + "\n")
    result = command(f"algo=sft model=llama_tiny {ROWS} train.steps=1 train.batch_size=1 output_dir=run", folder)
    if result.returncode:
        sys.exit(result.stderr)


def measure(words: str, expected: str, folder: Path) -> tuple[float, float]:
    """Return the command's wall seconds, and the CPU seconds of it and of all that it starts."""
    cpu_before = cpu_seconds_of_children()
    start = time.perf_counter()
    result = command(words, folder)
    wall = time.perf_counter() - start
    if result.returncode != ConfigError.exit_status or expected not in result.stderr:
        sys.exit(f"`{words}` has not been answered as a mistake: {result.stderr}")
    return wall, cpu_seconds_of_children() - cpu_before


def command(words: str, folder: Path) -> subprocess.CompletedProcess[str]:
    argv = [sys.executable, "-m", "trainers", *words.split()]
    return subprocess.run(argv, cwd=folder, capture_output=True, text=True, check=False)


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
