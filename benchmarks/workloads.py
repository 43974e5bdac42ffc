"""The work that both trainers do: the DAPO loss, no dynamic sampling, no KL, one update a step."""

from dataclasses import dataclass

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = 8


@dataclass(frozen=True)
class Workload:
    file: str  # in the data folder; rows of `question` and `answer`
    prompts: int
    new_tokens: int
    reward: str  # a function in rewards.py
    micro_batches: tuple[int, ...]  # that the peer may use, the likeliest first
    pilot_prompts: int  # of the short runs that choose among them
    steps: int = 3  # the first is warm-up
    lr: float = 1e-6
    must_learn: bool = False  # then every step is timed, and the peer keeps fp32 weights
    compare_memory: bool = False


WORKLOADS = {
    "gsm8k": Workload("gsm8k/train.jsonl", 4, 128, "distinct", (4, 2, 8), 1, compare_memory=True),
    "four-shot": Workload("gsm8k/four_shot.jsonl", 2, 64, "distinct", (2, 1, 4), 1),
    "learn": Workload("arithmetic.jsonl", 8, 32, "correct", (16, 8, 32), 4, steps=20, lr=2e-5, must_learn=True),
}
