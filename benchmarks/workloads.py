"""The work that both trainers do. In RL: the DAPO loss, no dynamic sampling, no KL, one update a step."""

from dataclasses import dataclass

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
HYBRID = "<hybrid>"  # other_models.py makes it.
SAMPLES = 8


@dataclass(frozen=True)
class Workload:
    """The data and sizes of one comparison."""

    file: str  # in the data folder; rows of `question` and `answer`
    rows: int  # in a step
    sizes: tuple[int, ...]  # that the peer may use, the likeliest first: of a micro-batch, or in SFT of a pack
    pilot_rows: int  # of the short runs that choose among them
    new_tokens: int = 0  # with none, it is SFT or DPO
    reward: str = "distinct"  # a function in rewards.py
    lora_rank: int = 0
    steps: int = 3  # the first is warm-up
    lr: float = 1e-6
    must_learn: bool = False  # then every step is timed, and the peer keeps fp32 weights
    compare_memory: bool = False  # with the peer on fp32 weights, even if that takes another run
    model: str = MODEL
    tool: str = ""  # a function in library.py
    is_dpo: bool = False  # on pairs that pairs.py makes of the file
    has_images: bool = False  # one in each row, as a single tile, before a frozen tower
    compare_plain: bool = False  # with our own plain path too


WORKLOADS = {
    "gsm8k": Workload("gsm8k/train.jsonl", 4, (4, 2, 8), 1, 128, compare_memory=True),
    "four-shot": Workload("gsm8k/four_shot.jsonl", 2, (2, 1, 4), 1, 64, steps=2),
    "learn": Workload("arithmetic.jsonl", 8, (16, 8, 32), 4, 32, "correct", steps=20, lr=2e-5, must_learn=True),
    "sft": Workload("gsm8k/train.jsonl", 16, (512, 384, 1024), 11),
    "sft-lora": Workload("gsm8k/train.jsonl", 16, (512, 384, 1024), 11, lora_rank=16),
    "dpo": Workload("gsm8k/train.jsonl", 4, (1, 2), 2, is_dpo=True),
    "hybrid": Workload("gsm8k/train.jsonl", 4, (4, 2, 8), 1, 128, model=HYBRID, compare_plain=True),
    "images": Workload("", 2, (4, 2, 8), 1, 32, steps=2, model=VISION_MODEL, has_images=True),
}
